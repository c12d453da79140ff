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

#[cfg(test)]
mod tests {
    use super::*;

    const SAMPLE: &str = include_str!("../config/company-worker.toml");

    fn load(toml: &str) -> anyhow::Result<Sections> {
        let file = tempfile::NamedTempFile::new()?;
        std::fs::write(&file, toml)?;
        config::load(Some(file.path()))
    }

    #[test]
    fn the_sample_file_has_every_key_and_no_other() {
        let is_setting = |line: &&str| line.split(' ').nth(1) == Some("=");
        let uncomment =
            |line: &'static str| line.strip_prefix("# ").filter(is_setting).unwrap_or(line);
        load(&SAMPLE.lines().map(uncomment).collect::<Vec<_>>().join("\n")).unwrap();

        for section in SAMPLE.split("\n[").skip(1) {
            let name = section.split(']').next().unwrap();
            // The error for an unknown key lists the known ones.
            let error = load(&format!("{name}.unknown = 1"))
                .err()
                .unwrap()
                .to_string();
            let known = error
                .split("expected")
                .nth(1)
                .unwrap()
                .split(" for key")
                .next()
                .unwrap();
            for key in known
                .split('`')
                .skip(1)
                .step_by(2)
                .filter(|key| *key != "fields")
            {
                assert!(section.contains(&format!("# {key} = ")), "{name}.{key}");
            }
        }
    }
}
