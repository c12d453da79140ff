//! What `check` finds out about RabbitMQ.
//!
//! The broker checks permission before arguments. So a request with a bad argument shows whether
//! it would be allowed, and can change nothing.

use lapin::options::{
    BasicConsumeOptions, BasicPublishOptions, ExchangeDeclareOptions, QueueDeclareOptions,
};
use lapin::types::{FieldTable, ShortString};
use lapin::{BasicProperties, ExchangeKind};

use super::error::{ACCESS_REFUSED, NOT_FOUND, in_time};
use super::message::{table_of, text_value};
use super::{Broker, Connection, Error, Queue};
use crate::finding::Finding;
use crate::text::counted;

impl Broker {
    pub async fn diagnose(&self) -> Vec<Finding> {
        let mut findings = Vec::from_iter(self.diagnose_names());
        let examined = async {
            let connection = Connection::open(self, "check").await?;
            connection.examine(&mut findings).await?;
            connection.close().await;
            Ok(())
        };
        match examined.await {
            Ok(()) => {}
            Err(error @ Error::Credentials(_)) => {
                let remedy = "fix amqp.url, or give the user access to the vhost";
                findings.push(Finding::fail("rabbitmq login", error, remedy));
            }
            Err(error @ Error::NoLeader(_)) => {
                let remedy = "bring back a majority of the queue's nodes";
                findings.push(Finding::fail("queue leader", error, remedy));
            }
            Err(error @ Error::Name(_)) => {
                let remedy = "choose another name, or upgrade to RabbitMQ 4.1 or later";
                findings.push(Finding::fail("names", error, remedy));
            }
            Err(Error::Unusable(fault)) => {
                let (detail, remedy) = fault.split_once("; ").unwrap_or((&fault, "reissue it"));
                findings.push(Finding::fail("rabbitmq certificate", detail, remedy));
            }
            Err(error) => {
                let remedy = "start RabbitMQ, or fix amqp.url or the user's permissions";
                findings.push(Finding::fail("rabbitmq", error, remedy));
            }
        }
        findings
    }
}

fn bad_argument(name: &str) -> FieldTable {
    table_of(name, text_value("not a number"))
}

fn is_refused<T>(outcome: Result<T, Error>) -> bool {
    outcome.is_err_and(|error| error.is(ACCESS_REFUSED))
}

impl Connection {
    async fn examine(&self, findings: &mut Vec<Finding>) -> Result<(), Error> {
        findings.push(Finding::ok("rabbitmq", "reached and logged in"));
        let version = self.inflow.broker_version();
        findings.push(Finding::of_version(
            "rabbitmq version",
            &version,
            [3, 10],
            4,
        ));

        if !self.broker.has_management() {
            let detail = "not checked, because amqp.management_url is not set";
            findings.push(Finding::ok("rabbitmq policies", detail));
        }

        let mut lacking = Vec::new();
        for (check, queue) in [("queue", Queue::Work), ("dead queue", Queue::Dead)] {
            let name = self.broker.queue_name(queue);
            let Some(state) = self.count(queue).await? else {
                let options = QueueDeclareOptions::durable();
                let declare = self.declare(queue, options, bad_argument("x-message-ttl"));
                if is_refused(declare.await) {
                    lacking.push(format!("configure on {name}"));
                }
                let detail = format!("{name} is missing");
                findings.push(Finding::warn(check, detail, "`run` declares it"));
                continue;
            };
            findings.extend(self.describe(queue).await.diagnose());
            let count = state.ready.into();
            findings.push(if queue == Queue::Dead && count > 0 {
                let detail = format!("{name} holds {}", counted(count, "dead letter"));
                Finding::warn(check, detail, "see them with `company-worker dead list`")
            } else {
                Finding::ok(check, format!("{name} holds {}", counted(count, "message")))
            });
        }
        let lock = self.declare(
            Queue::Lock,
            QueueDeclareOptions::durable(),
            bad_argument("x-message-ttl"),
        );
        if is_refused(lock.await) {
            findings.push(self.broker.forbidden_lock());
        }
        if is_refused(self.try_consuming().await) {
            lacking.push(format!("read on {}", self.broker.queue));
        }
        match self.publishing_hindrance().await {
            Some(Error::Blocked) => {
                let remedy = "free memory or disk";
                findings.push(Finding::warn("rabbitmq alarm", Error::Blocked, remedy));
            }
            Some(_) => lacking.push("write on amq.default".into()),
            None => {}
        }
        findings.push(if lacking.is_empty() {
            Finding::ok("rabbitmq permissions", "sufficient")
        } else {
            let detail = format!("the user lacks {}", lacking.join(", "));
            let remedy = "grant it with `rabbitmqctl set_permissions`";
            Finding::fail("rabbitmq permissions", detail, remedy)
        });

        if let Some((exchange, _)) = &self.broker.binding {
            findings.push(self.examine_exchange(exchange).await?);
        }
        Ok(())
    }

    async fn examine_exchange(&self, exchange: &ShortString) -> Result<Finding, Error> {
        let passive = ExchangeDeclareOptions {
            passive: true,
            ..Default::default()
        };
        let (channel, kind) = (self.channel().await?, ExchangeKind::Direct);
        let declare =
            channel.exchange_declare(exchange.clone(), kind, passive, FieldTable::default());
        Ok(match in_time(declare).await {
            Ok(()) => Finding::ok("exchange", format_args!("{exchange} exists")),
            Err(error) if error.is(NOT_FOUND) => Finding::fail(
                "exchange",
                format_args!("{exchange} is missing"),
                "declare it, or fix its name in the settings",
            ),
            // RabbitMQ 4.2.6 and 4.3.0 ask for more than a binding needs.
            Err(error) if error.is(ACCESS_REFUSED) => Finding::warn(
                "exchange",
                format_args!("could not check that {exchange} exists: {error}"),
                "grant read on it; RabbitMQ 4.2.6 and 4.3.0 need configure for this check",
            ),
            Err(error) => return Err(self.explain(error, exchange)),
        })
    }

    async fn try_consuming(&self) -> Result<(), Error> {
        let (channel, queue) = (self.channel().await?, self.broker.queue.clone());
        let (options, arguments) = (BasicConsumeOptions::default(), bad_argument("x-priority"));
        let consume = channel.basic_consume(queue, "".into(), options, arguments);
        in_time(consume).await.map(drop)
    }

    /// What would stop a publish: an alarm, or a missing permission. Publishes nothing.
    pub(super) async fn publishing_hindrance(&self) -> Option<Error> {
        // Uses a separate connection, because an alarm blocks any connection that publishes.
        let attempt = async {
            let connection = Self::open(&self.broker, "check").await?;
            connection.try_publishing().await
        };
        match attempt.await.err()? {
            Error::Unanswered => Some(Error::Blocked),
            error => error.is(ACCESS_REFUSED).then_some(error),
        }
    }

    async fn try_publishing(&self) -> Result<(), Error> {
        let channel = self.confirming_channel().await?;
        let properties = BasicProperties::default().with_expiration("not a number".into());
        let options = BasicPublishOptions::default();
        let publish = channel.basic_publish("".into(), "".into(), options, b"", properties);
        in_time(in_time(publish).await?).await.map(drop)
    }
}
