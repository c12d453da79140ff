//! Learns how a queue was declared.

use lapin::options::QueueDeclareOptions;
use lapin::types::{AMQPValue, FieldTable};

use super::queue_info::QueueInfo;
use crate::amqp::consuming::origin::to_json;
use crate::amqp::error::PRECONDITION_FAILED;
use crate::amqp::{Connection, Error, Queue};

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
