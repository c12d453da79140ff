//! Learns how a queue was declared, and says what that means for the messages in it.

use lapin::options::QueueDeclareOptions;
use lapin::types::{AMQPValue, FieldTable};

use crate::amqp::error::PRECONDITION_FAILED;
use crate::amqp::{Connection, Error, Queue};
use crate::finding::Finding;

/// A delivery limit this high is never reached by crashes and outages.
const SAFE_DELIVERY_LIMIT: i64 = 1_000_000;
/// What RabbitMQ 4 gives a quorum queue that has no limit of its own.
const DEFAULT_DELIVERY_LIMIT: i64 = 20;
/// Each probe finds one argument, and no queue has this many.
const MAX_PROBES: usize = 16;

/// What could be learnt about an existing queue.
#[derive(Default)]
pub struct QueueInfo {
    name: String,
    is_version_4: bool,
    pub(super) queue_type: Option<String>,
    pub(super) is_transient: bool,
    pub(super) is_auto_delete: bool,
    /// The broker lets one consumer at a time have its messages, to keep their order.
    pub is_single_active: bool,
    pub(super) limit_argument: Option<i64>,
    /// `None` without the management API, and `Some(None)` if no policy sets a limit.
    pub(super) limit_policy: Option<Option<i64>>,
    /// The error that stopped probing, if the other fields are incomplete.
    gap: Option<Error>,
    management_error: Option<Error>,
}

impl Connection {
    pub async fn describe(&self, queue: Queue) -> QueueInfo {
        let mut info = QueueInfo {
            name: self.broker.queue_name(queue).to_string(),
            is_version_4: !self.inflow.broker_version().starts_with("3."),
            ..QueueInfo::default()
        };
        match self.broker.ask_management(queue).await {
            Some(Ok(managed)) => return managed.describe(info),
            unanswered => info.management_error = unanswered.and_then(Result::err),
        }
        info.gap = self.probe(queue, &mut info).await.err();
        info
    }

    /// Finds a queue's arguments, which AMQP cannot query. A declare that differs is refused with
    /// the name and real value of one argument, so each try reveals one. No try changes the queue.
    async fn probe(&self, queue: Queue, info: &mut QueueInfo) -> Result<(), Error> {
        let mut arguments = self.arguments(queue).inner().clone();
        // With no type, a declare would match whatever the vhost's default type is.
        (arguments.entry("x-queue-type".into())).or_insert(AMQPValue::LongString("classic".into()));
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
                (name, Some(value)) => _ = arguments.insert(name.into(), value),
                (name, None) => _ = arguments.remove(name),
            }
        }
        let queue_type = arguments
            .get("x-queue-type")
            .and_then(AMQPValue::as_long_string);
        let queue_type = queue_type.map_or("classic".into(), ToString::to_string);
        // Until a declare has matched, only what differs from our own guess is known.
        info.queue_type = Some(queue_type).filter(|name| outcome.is_ok() || name == "stream");
        info.is_single_active = arguments.get("x-single-active-consumer") == Some(&true.into());
        info.limit_argument = match arguments.get("x-delivery-limit") {
            Some(AMQPValue::LongLongInt(limit)) => Some(*limit),
            other => other.and_then(AMQPValue::as_long_int).map(i64::from),
        };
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
    let (name, rest) = message
        .split_once("inequivalent arg '")?
        .1
        .split_once('\'')?;
    let current = rest.rsplit_once(" but current is ")?.1;
    if current == "none" {
        return Some((name, None));
    }
    let (quoted, kind) = current.rsplit_once(" of type ").unwrap_or((current, ""));
    let text = quoted.split_once('\'')?.1.strip_suffix('\'')?;
    let value = match (text.parse(), text.parse()) {
        (Ok(number), _) if kind != "'longstr'" => AMQPValue::LongLongInt(number),
        (_, Ok(flag)) if kind != "'longstr'" => AMQPValue::Boolean(flag),
        _ => AMQPValue::LongString(text.into()),
    };
    Some((name, Some(value)))
}

impl QueueInfo {
    fn is(&self, queue_type: &str) -> bool {
        self.queue_type.as_deref() == Some(queue_type)
    }

    /// The effective delivery limit, if it is low enough to be reached: the lower of the argument
    /// and the policy. A negative value means no limit only from RabbitMQ 4.0.
    fn reachable_limit(&self) -> Option<i64> {
        let set = [self.limit_argument, self.limit_policy.flatten()];
        let unlimited_if_negative = |limit: i64| {
            if limit < 0 && self.is_version_4 {
                i64::MAX
            } else {
                limit
            }
        };
        let limit = set.into_iter().flatten().map(unlimited_if_negative).min();
        let limit = limit.or(self.is_version_4.then_some(DEFAULT_DELIVERY_LIMIT));
        limit.filter(|limit| self.is("quorum") && *limit < SAFE_DELIVERY_LIMIT)
    }

    /// `false` only if the queue is known to keep a message however often it is requeued.
    pub fn may_have_delivery_limit(&self) -> bool {
        let may_have_policy =
            self.is("quorum") && self.limit_policy.is_none() && self.limit_argument.is_none();
        self.queue_type.is_none() || may_have_policy || self.reachable_limit().is_some()
    }

    /// The warnings and failures for this queue. A check that passes gives no finding.
    pub fn diagnose(&self) -> Vec<Finding> {
        let checks = [
            Self::stream,
            Self::auto_delete,
            Self::transient,
            Self::delivery_limit,
            Self::unchecked,
            Self::management,
        ];
        checks.into_iter().filter_map(|check| check(self)).collect()
    }

    fn stream(&self) -> Option<Finding> {
        let detail = format!(
            "{} is a stream, where an ack removes nothing and a new consumer skips what came before it",
            self.name
        );
        (self.is("stream"))
            .then(|| Finding::fail("queue type", detail, "use a classic or a quorum queue"))
    }

    fn auto_delete(&self) -> Option<Finding> {
        let detail = format!(
            "{} is auto-delete, so it is deleted with its messages when the last worker stops",
            self.name
        );
        (self.is_auto_delete).then(|| Finding::warn("queue durability", detail, REDECLARE))
    }

    fn transient(&self) -> Option<Finding> {
        let detail = format!(
            "{} is not durable, so a restart of the broker deletes it with its messages",
            self.name
        );
        (self.is_transient).then(|| Finding::warn("queue durability", detail, REDECLARE))
    }

    fn delivery_limit(&self) -> Option<Finding> {
        let (limit, name) = (self.reachable_limit()?, &self.name);
        let mut detail = format!(
            "{name} deletes a message that comes back over {} times, as after crashes",
            limit.max(0)
        );
        if self.limit_argument.is_none() && self.limit_policy.is_none() {
            detail += ", unless a policy raises that; set amqp.management_url to have this checked";
        }
        let remedy = match self.limit_argument == Some(limit) {
            true => {
                "no policy can raise its x-delivery-limit, so empty and delete the queue, and let the \
                     worker declare it with amqp.queue_type = \"quorum\""
            }
            false => {
                "add \"delivery-limit\": 2147483647 to the policy that `rabbitmqctl list_queues name \
                      policy operator_policy` shows for it, or to a new one if it has none"
            }
        };
        Some(Finding::warn("delivery limit", detail, remedy))
    }

    fn unchecked(&self) -> Option<Finding> {
        let (name, why) = (&self.name, self.gap.as_ref()?);
        let detail =
            format!("could not check the type, durability and delivery limit of {name}: {why}");
        let remedy = "grant configure on the queue, or set amqp.management_url";
        Some(Finding::warn("queue arguments", detail, remedy))
    }

    fn management(&self) -> Option<Finding> {
        let detail = format!(
            "could not check the policies of {}: {}",
            self.name,
            self.management_error.as_ref()?
        );
        let remedy = "fix amqp.management_url, or give its user the tag `management`";
        Some(Finding::warn("management api", detail, remedy))
    }
}

const REDECLARE: &str =
    "have its producers declare it durable and not auto-delete, then empty and delete it";
