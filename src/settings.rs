//! All settings, checked together before any command runs.

use std::path::Path;

use serde::Deserialize;

use crate::amqp::{AmqpSettings, Broker};
use crate::config;
use crate::http::{HttpConfig, HttpSettings};
use crate::ingest::WorkerSettings;
use crate::input::Decoder;
use crate::mongo::{MongoConfig, MongoSettings};
use crate::record::{RecordSettings, Rules};
use crate::store::Store;
use crate::telemetry::LogSettings;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Sections {
    amqp: AmqpSettings,
    mongo: MongoSettings,
    worker: WorkerSettings,
    record: RecordSettings,
    http: HttpSettings,
    log: LogSettings,
}

pub struct Settings {
    pub broker: Broker,
    pub mongo: MongoConfig,
    pub worker: WorkerSettings,
    pub rules: Rules,
    pub http: HttpConfig,
    pub log: LogSettings,
}

impl Settings {
    pub fn load(file: Option<&Path>) -> anyhow::Result<Self> {
        let sections: Sections = config::load(file)?;
        Ok(Self {
            broker: sections.amqp.check()?,
            mongo: sections.mongo.check()?,
            worker: sections.worker.check()?,
            rules: sections.record.check()?,
            http: sections.http.check()?,
            log: sections.log,
        })
    }

    pub fn store(&self) -> Store {
        Store::new(self.mongo.clone(), self.rules.clone())
    }

    pub fn decoder(&self) -> Decoder {
        Decoder {
            rules: self.rules.clone(),
            max_bytes: self.worker.max_message_bytes,
        }
    }
}
