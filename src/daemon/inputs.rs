//! The `inputs.*` settings: further queues, each with its own way to find records in a message.

use anyhow::{Context, bail, ensure};
use indexmap::IndexMap;
use itertools::Itertools;
use serde::Deserialize;

use crate::amqp::{Broker, Queue};
use crate::decode::Mapping;
use crate::merge::Rules;
use crate::setting_types::{self, FieldPaths};
use crate::text;

/// The input of `amqp.queue`.
const DEFAULT: &str = "default";

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct InputSettings {
    /// The work queue, which is required.
    #[serde(deserialize_with = "setting_types::optional")]
    queue: Option<String>,
    /// An existing exchange to bind the queue to.
    #[serde(deserialize_with = "setting_types::optional")]
    exchange: Option<String>,
    /// By default, the queue's name.
    #[serde(deserialize_with = "setting_types::list")]
    routing_keys: Vec<String>,
    /// The path to the record, or to an array of them.
    #[serde(deserialize_with = "setting_types::optional")]
    root: Option<String>,
    /// Added to the sources of each record.
    #[serde(deserialize_with = "setting_types::optional")]
    source: Option<String>,
    /// Overrides `record.fields`, field by field.
    fields: FieldPaths,
}

/// A work queue with its dead queue.
#[derive(Clone)]
pub struct Input {
    pub name: String,
    pub broker: Broker,
    pub mapping: Mapping,
}

impl Input {
    /// The default input comes first.
    pub fn all(
        further: IndexMap<String, InputSettings>,
        broker: &Broker,
        mapping: &Mapping,
        rules: &Rules,
    ) -> anyhow::Result<Vec<Self>> {
        let mut inputs = vec![Self {
            name: DEFAULT.into(),
            broker: broker.clone(),
            mapping: mapping.clone(),
        }];
        for (name, settings) in further {
            let section = format!("inputs.{name}");
            ensure!(
                name != DEFAULT,
                "{section} is the input of amqp.queue; choose another name"
            );
            let queue = settings
                .queue
                .with_context(|| format!("{section}.queue is required"))?;
            let key = format!("{section}.fields");
            let mut mapping = mapping.clone().with(&settings.fields, rules, &key)?;
            mapping.root = settings.root;
            mapping.sources = Vec::from_iter(settings.source.map(|site| text::clean(&site).into()));
            let broker =
                broker.for_queue(&section, queue, settings.exchange, settings.routing_keys)?;
            inputs.push(Self {
                broker,
                name,
                mapping,
            });
        }
        let queues = inputs
            .iter()
            .flat_map(|i| [Queue::Work, Queue::Dead, Queue::Lock].map(|q| i.broker.queue_name(q)));
        if let Some(queue) = queues.duplicates().next() {
            bail!(
                "inputs: the queue {:?} is used twice, as a work queue, a dead queue or a queue's lock",
                queue.as_str()
            );
        }
        Ok(inputs)
    }

    /// How a part of the worker is called in `/readyz` and the log.
    pub fn label(&self, part: &str) -> String {
        match self.name.as_str() {
            DEFAULT => part.into(),
            name => format!("{part} (input {name})"),
        }
    }
}
