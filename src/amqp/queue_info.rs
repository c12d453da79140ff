//! Learns how a queue was declared, and what that means for the messages in it.

use lapin::options::QueueDeclareOptions;
use lapin::types::{AMQPValue, FieldTable};
use serde_json::Value;

use super::error::PRECONDITION_FAILED;
use super::message::{text_of, text_value, to_json};
use super::{Connection, Error, Queue};
use crate::finding::Finding;

const DELIVERY_LIMIT: &str = "delivery-limit";
/// A delivery limit this high is never reached by crashes and outages.
const SAFE_DELIVERY_LIMIT: i64 = 1_000_000;
/// What RabbitMQ 4 gives a quorum queue that has no limit of its own.
const DEFAULT_DELIVERY_LIMIT: i64 = 20;
/// The most returns after which a message is put back as a fresh copy.
const RENEW_AFTER: i64 = DEFAULT_DELIVERY_LIMIT / 2;
/// The policy key of each limit that deletes messages, what it does, and its unit.
const DELETING_LIMITS: [(&str, &str, &str); 4] = [
    ("message-ttl", "deletes a message that has waited", "ms"),
    (
        "expires",
        "is deleted with its messages once it is unused for",
        "ms",
    ),
    (
        "max-length",
        "deletes its oldest messages beyond",
        "waiting",
    ),
    (
        "max-length-bytes",
        "deletes its oldest messages beyond",
        "bytes",
    ),
];

/// What could be learnt about an existing queue.
#[derive(Default)]
pub struct QueueInfo {
    pub(super) name: String,
    pub(super) is_dead_queue: bool,
    pub(super) is_version_4: bool,
    pub(super) queue_type: Option<String>,
    pub(super) is_transient: bool,
    pub(super) is_auto_delete: bool,
    pub(super) arguments: Value,
    /// What its policies set, which is unknown without the management API.
    pub(super) policy: Option<Value>,
    /// The error that stopped probing, if the other fields are incomplete.
    pub(super) probe_error: Option<Error>,
    pub(super) management_error: Option<Error>,
}

impl QueueInfo {
    pub(super) fn is(&self, queue_type: &str) -> bool {
        self.queue_type.as_deref() == Some(queue_type)
    }

    /// `key` is the name that a policy uses; the argument has `x-` before it.
    fn argument(&self, key: &str) -> Option<&Value> {
        self.arguments.get(format!("x-{key}"))
    }

    fn policy(&self, key: &str) -> Option<&Value> {
        self.policy.as_ref()?.get(key)
    }

    /// The broker lets one consumer at a time have its messages, to keep their order.
    pub fn is_single_active(&self) -> bool {
        self.argument("single-active-consumer") == Some(&true.into())
    }

    /// Whether cancelling a consumer can change the order. A standby for a single active consumer
    /// would start before the held messages are stored. And a quorum queue requeues the deliveries
    /// that are under way, which puts them at its end if it has no delivery limit.
    pub fn cancel_may_reorder(&self) -> bool {
        self.is_single_active() || self.is("quorum") && self.effective_limit().is_none()
    }

    /// The lower of the delivery limits in the argument and the policy. A negative value means no
    /// limit only from RabbitMQ 4.0.
    fn effective_limit(&self) -> Option<i64> {
        let set = [self.argument(DELIVERY_LIMIT), self.policy(DELIVERY_LIMIT)];
        let limits = set.into_iter().flatten().filter_map(Value::as_i64);
        if !self.is_version_4 {
            limits.min()
        } else if set == [None, None] {
            Some(DEFAULT_DELIVERY_LIMIT)
        } else {
            limits.filter(|limit| *limit >= 0).min()
        }
    }

    fn reachable_limit(&self) -> Option<i64> {
        let limit = self.effective_limit()?;
        (self.is("quorum") && limit < SAFE_DELIVERY_LIMIT).then_some(limit)
    }

    /// `false` only if the queue is known to keep a message however often it is requeued.
    pub fn may_have_delivery_limit(&self) -> bool {
        // A high argument proves nothing, because a policy's lower limit wins over it.
        let may_have_policy = self.is("quorum") && self.policy.is_none();
        self.queue_type.is_none() || may_have_policy || self.reachable_limit().is_some()
    }

    /// After how many returns a message is put back as a fresh copy, if a limit may be within reach.
    pub fn renew_after(&self) -> Option<i64> {
        let half = self.reachable_limit().unwrap_or(DEFAULT_DELIVERY_LIMIT) / 2;
        self.may_have_delivery_limit()
            .then_some(half.clamp(1, RENEW_AFTER))
    }

    /// The warnings and failures for this queue. A check that passes gives no finding.
    pub fn diagnose(&self) -> Vec<Finding> {
        let (name, mut findings) = (&self.name, Vec::new());
        if self.is("stream") {
            let detail = format!(
                "{name} is a stream, where an ack removes nothing and a new consumer skips what came before it"
            );
            let remedy = "use a classic or a quorum queue";
            findings.push(Finding::fail("queue type", detail, remedy));
        }
        if self.is_auto_delete {
            let detail = format!(
                "{name} is auto-delete, so it is deleted with its messages when its last consumer stops"
            );
            findings.push(if self.is_dead_queue {
                Finding::warn("queue durability", detail, REDECLARE)
            } else {
                Finding::fail("queue durability", detail, REDECLARE)
            });
        }
        if self.is_transient {
            let detail = format!(
                "{name} is not durable, so a restart of the broker deletes it with its messages"
            );
            findings.push(Finding::warn("queue durability", detail, REDECLARE));
        }
        findings.extend(self.delivery_limit());
        if let Some(why) = &self.probe_error {
            let detail =
                format!("could not check the type, durability and limits of {name}: {why}");
            let remedy = "grant configure on the queue, or set amqp.management_url";
            findings.push(Finding::warn("queue arguments", detail, remedy));
        }
        if let Some(why) = &self.management_error {
            let detail = format!("could not check the policies of {name}: {why}");
            let remedy = "fix amqp.management_url, or give its user the tag `management`";
            findings.push(Finding::warn("management api", detail, remedy));
        }
        findings.extend(self.deletions());
        findings
    }

    /// Renewal keeps a message from any limit, unless it has too few tries or no room for the copy.
    fn delivery_limit(&self) -> Option<Finding> {
        // A dead queue's limit is harmless: `dead` commands republish before it is reached.
        let limit = self.reachable_limit().filter(|_| !self.is_dead_queue)?;
        let is_set = |key: &&str| self.argument(key).or(self.policy(key)).is_some();
        let has_length = ["max-length", "max-length-bytes"].iter().any(is_set);
        let why = if limit < RENEW_AFTER {
            "a few crashes can use that up before the worker renews it"
        } else if has_length && self.rejects_when_full() {
            "while it is full it refuses the copy that would renew it"
        } else {
            return None;
        };
        let detail = format!(
            "{} deletes a message that comes back over {} times, and {why}",
            self.name,
            limit.max(0)
        );
        let remedy = if self.argument(DELIVERY_LIMIT) == Some(&limit.into()) {
            "no policy can raise its x-delivery-limit, so empty and delete the queue, and let \
             the worker declare it with amqp.queue_type = \"quorum\""
                .into()
        } else if self.policy(DELIVERY_LIMIT).is_some() {
            format!("raise delivery-limit to 2147483647 in {ITS_POLICY}")
        } else {
            // A policy with this key no longer applies to any classic queue.
            format!(
                "set \"delivery-limit\": 2147483647 in a new policy with `--apply-to quorum_queues`, \
                 which needs the keys of {ITS_POLICY}, and a higher priority"
            )
        };
        Some(Finding::warn("delivery limit", detail, remedy))
    }

    /// Whether a full queue refuses new messages, which their publisher then still has.
    fn rejects_when_full(&self) -> bool {
        let (argument, policy) = (self.argument("overflow"), self.policy("overflow"));
        // A quorum queue lets the policy win, and takes `reject-publish-dlx` for `drop-head`.
        if self.is("quorum") {
            policy.or(argument).is_some_and(|v| v == "reject-publish")
        } else {
            argument.or(policy).is_some_and(|v| v != "drop-head")
        }
    }

    /// A warning for each argument and each policy key by which the broker deletes messages.
    fn deletions(&self) -> Vec<Finding> {
        let mut findings = Vec::new();
        for (key, effect, unit) in DELETING_LIMITS {
            let is_length = key.starts_with("max-length");
            if self.is("stream") || is_length && self.rejects_when_full() {
                continue;
            }
            let by_argument = self.argument(key).map(|value| {
                let remedy = format!("have it declared without x-{key}, then empty and delete it");
                (value, format!("its argument x-{key}"), remedy)
            });
            let by_policy = self.policy(key).map(|value| {
                let remedy = format!("remove {key} from {ITS_POLICY}");
                (value, format!("{key} in its policy"), remedy)
            });
            for (value, origin, mut remedy) in by_argument.into_iter().chain(by_policy) {
                if is_length {
                    remedy += ", or set its overflow to reject-publish";
                }
                let detail = format!("{} {effect} {value} {unit}, because of {origin}", self.name);
                findings.push(Finding::warn("queue limits", detail, remedy));
            }
        }
        findings
    }
}

const REDECLARE: &str =
    "have its producers declare it durable and not auto-delete, then empty and delete it";
const ITS_POLICY: &str =
    "the policy that `rabbitmqctl list_queues name policy operator_policy` shows for it";

/// Each probe finds one argument, and no queue has this many.
const MAX_PROBES: usize = 16;

impl Connection {
    pub async fn describe(&self, queue: Queue) -> QueueInfo {
        let mut info = QueueInfo {
            name: self.broker.queue_name(queue).to_string(),
            is_dead_queue: queue == Queue::Dead,
            is_version_4: !self.inflow.broker_version().starts_with("3."),
            ..QueueInfo::default()
        };
        match self.broker.ask_management(queue).await {
            Some(Ok(managed)) => return managed.describe(info),
            unanswered => info.management_error = unanswered.and_then(Result::err),
        }
        info.probe_error = self.probe(queue, &mut info).await.err();
        info
    }

    /// Finds a queue's arguments, which AMQP cannot query. A declare that differs is refused with
    /// the name and real value of one argument, so each try reveals one. No try changes the queue.
    async fn probe(&self, queue: Queue, info: &mut QueueInfo) -> Result<(), Error> {
        let mut arguments = self.arguments(queue).inner().clone();
        // With no type, a declare would match whatever the vhost's default type is. And with relaxed
        // checks on redeclaration, a quorum queue would accept one as classic.
        arguments.insert("x-queue-type".into(), text_value("quorum"));
        let mut outcome = Ok(());
        for _ in 0..MAX_PROBES {
            let options = QueueDeclareOptions {
                durable: !info.is_transient,
                auto_delete: info.is_auto_delete,
                ..QueueDeclareOptions::default()
            };
            let declared = self.declare(queue, options, FieldTable::from(arguments.clone()));
            outcome = declared.await.map(drop);
            let Some((name, value)) = outcome.as_ref().err().and_then(mismatch) else {
                break;
            };
            match (name, value) {
                ("durable", _) => info.is_transient = true,
                ("auto_delete", _) => info.is_auto_delete = true,
                ("x-queue-type", None) => {
                    arguments.insert(name.into(), text_value("classic"));
                }
                (name, Some(value)) => {
                    arguments.insert(name.into(), value);
                }
                (name, None) => {
                    arguments.remove(name);
                }
            }
        }
        let queue_type = arguments.get("x-queue-type").and_then(text_of);
        let queue_type = queue_type.unwrap_or("classic".into());
        // Until a declare has matched, only what differs from our own guess is known.
        info.queue_type = Some(queue_type).filter(|name| outcome.is_ok() || name == "stream");
        info.arguments = to_json(&FieldTable::from(arguments).into());
        outcome
    }
}

/// Reads "inequivalent arg 'NAME' for …: received … but current is VALUE".
fn mismatch(error: &Error) -> Option<(&str, Option<AMQPValue>)> {
    let Error::Broker {
        code: PRECONDITION_FAILED,
        message,
    } = error
    else {
        return None;
    };
    let (_, rest) = message.split_once("inequivalent arg '")?;
    let (name, rest) = rest.split_once('\'')?;
    let current = rest.rsplit_once(" but current is ")?.1;
    if current == "none" {
        return Some((name, None));
    }
    let (quoted, kind) = current.rsplit_once(" of type ").unwrap_or((current, ""));
    let text = quoted.split_once('\'')?.1.strip_suffix('\'')?;
    let value = match (text.parse(), text.parse()) {
        (Ok(number), _) if kind != "'longstr'" => AMQPValue::LongLongInt(number),
        (_, Ok(flag)) if kind != "'longstr'" => AMQPValue::Boolean(flag),
        _ => text_value(text),
    };
    Some((name, Some(value)))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_cancel_may_reorder_a_quorum_queue_with_no_delivery_limit() {
        for (is_version_4, queue_type, arguments, expected) in [
            (false, "quorum", json!({}), true),
            (
                false,
                "quorum",
                json!({"x-delivery-limit": i32::MAX}),
                false,
            ),
            (false, "classic", json!({}), false),
            (true, "quorum", json!({}), false),
            (true, "quorum", json!({"x-delivery-limit": -1}), true),
            (
                true,
                "classic",
                json!({"x-single-active-consumer": true}),
                true,
            ),
        ] {
            let info = QueueInfo {
                is_version_4,
                queue_type: Some(queue_type.into()),
                arguments: arguments.clone(),
                ..QueueInfo::default()
            };
            assert_eq!(
                info.cancel_may_reorder(),
                expected,
                "{queue_type} {arguments}"
            );
        }
    }

    #[test]
    fn a_delivery_limit_draws_a_warning_only_where_renewal_may_fail() {
        let full = json!({"max-length": 9, "overflow": "reject-publish"});
        for (policy, remedy) in [
            (json!({}), None),
            (json!({"delivery-limit": 10}), None),
            (json!({"overflow": "reject-publish"}), None),
            (json!({"delivery-limit": 9}), Some("raise delivery-limit")),
            (full, Some("--apply-to quorum_queues")),
        ] {
            let info = QueueInfo {
                is_version_4: true,
                queue_type: Some("quorum".into()),
                policy: Some(policy.clone()),
                ..QueueInfo::default()
            };
            match (info.delivery_limit().and_then(|found| found.remedy), remedy) {
                (Some(given), Some(wanted)) => assert!(given.contains(wanted), "{given}"),
                (given, wanted) => assert_eq!(given.as_deref(), wanted, "{policy}"),
            }
        }
    }

    #[test]
    fn only_known_policies_rule_out_a_delivery_limit() {
        let (high, low) = (
            json!({"x-delivery-limit": i32::MAX}),
            json!({"delivery-limit": 2}),
        );
        for (queue_type, arguments, policy, may_have_limit) in [
            ("quorum", &high, None, true),
            ("quorum", &high, Some(low), true),
            ("quorum", &high, Some(json!({})), false),
            ("quorum", &json!({}), Some(json!({})), true),
            ("classic", &json!({}), None, false),
        ] {
            let info = QueueInfo {
                is_version_4: true,
                queue_type: Some(queue_type.into()),
                arguments: arguments.clone(),
                policy,
                ..QueueInfo::default()
            };
            let case = format!("{queue_type} {arguments} {:?}", info.policy);
            assert_eq!(info.may_have_delivery_limit(), may_have_limit, "{case}");
        }
    }
}
