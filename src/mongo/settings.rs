//! The `mongo.*` settings.

use std::path::PathBuf;

use anyhow::{anyhow, ensure};
use mongodb::options::{Acknowledgment, ConnectionString, Tls, WriteConcern};
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;

use crate::config;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct MongoSettings {
    url: Option<SecretString>,
    #[serde(deserialize_with = "config::optional")]
    url_file: Option<PathBuf>,
    #[serde(deserialize_with = "config::optional")]
    database: Option<String>,
    #[serde(deserialize_with = "config::optional")]
    collection: Option<String>,
    #[serde(deserialize_with = "config::optional")]
    locks_collection: Option<String>,
}

/// The settings, checked.
#[derive(Clone)]
pub struct MongoConfig {
    pub(super) url: ConnectionString,
    pub write_concern: WriteConcern,
    pub database: String,
    pub collection: String,
    pub locks_collection: String,
}

impl MongoSettings {
    pub fn check(self) -> anyhow::Result<MongoConfig> {
        let url = config::secret("mongo.url", self.url.as_ref(), self.url_file.as_ref())?;
        let url = url.unwrap_or_else(|| "mongodb://127.0.0.1:27017".into());
        let url = parse_url(url.expose_secret())?;

        let mut write_concern = url.write_concern.clone().unwrap_or_default();
        let w = write_concern.w.get_or_insert(Acknowledgment::Majority);
        ensure!(
            *w != Acknowledgment::Nodes(0),
            "mongo.url: with w=0 no write is confirmed, so no message could be acked"
        );
        if *w == Acknowledgment::Majority {
            write_concern.journal.get_or_insert(true);
        }

        let database = self.database.or(url.default_database.clone());
        let config = MongoConfig {
            url,
            write_concern,
            database: database.unwrap_or("companies".into()),
            collection: self.collection.unwrap_or("companies".into()),
            locks_collection: self.locks_collection.unwrap_or("locks".into()),
        };
        config.check_names()?;
        Ok(config)
    }
}

fn parse_url(text: &str) -> anyhow::Result<ConnectionString> {
    let url = ConnectionString::parse(text).map_err(|error| {
        // The driver quotes what it could not read, which may be part of a password.
        if text.contains('@') || text.to_lowercase().contains("password") || !text.contains("://") {
            anyhow!(
                "mongo.url does not parse; write mongodb://user:password@host:port/database?options, \
                 with the user and password percent-encoded"
            )
        } else {
            anyhow!("mongo.url does not parse: {}", error.kind)
        }
    })?;
    if let Some(Tls::Enabled(tls)) = &url.tls {
        for path in [&tls.ca_file_path, &tls.cert_key_file_path]
            .into_iter()
            .flatten()
        {
            config::read_text(path).map_err(|error| error.context("mongo.url"))?;
        }
    }
    Ok(url)
}

impl MongoConfig {
    fn check_names(&self) -> anyhow::Result<()> {
        ensure!(
            self.database.len() < 64
                && !self
                    .database
                    .contains(['/', '\\', '.', ' ', '"', '$', '@', '\0']),
            "mongo.database, or the database in mongo.url, must be under 64 bytes and free of /\\. \"$@"
        );
        for (key, name) in [
            ("mongo.collection", &self.collection),
            ("mongo.locks_collection", &self.locks_collection),
        ] {
            ensure!(
                name.len() <= 150 && !name.contains(['$', '\0']) && !name.starts_with("system."),
                "{key} must be at most 150 bytes, hold no $, and not start with \"system.\""
            );
        }
        ensure!(
            self.collection != self.locks_collection,
            "mongo.collection and mongo.locks_collection must differ"
        );
        Ok(())
    }

    pub fn writes_to_majority(&self) -> bool {
        self.write_concern.w == Some(Acknowledgment::Majority)
    }

    /// The same server and names, whatever write concern the URL asks for.
    pub fn with_majority_writes(&self) -> Self {
        let mut config = self.clone();
        config.write_concern.w = Some(Acknowledgment::Majority);
        config.write_concern.journal = Some(true);
        config
    }
}
