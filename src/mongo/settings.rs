//! The `mongo.*` settings.

use std::path::PathBuf;

use anyhow::ensure;
use mongodb::options::{Acknowledgment, WriteConcern};
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;

use super::url::Url;
use crate::setting_types;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct MongoSettings {
    /// A standard connection string.
    url: Option<SecretString>,
    /// A file that holds `url`. Set only one of the two.
    #[serde(deserialize_with = "setting_types::optional")]
    url_file: Option<PathBuf>,
    /// By default the URL's, or else `companies`.
    #[serde(deserialize_with = "setting_types::optional")]
    database: Option<String>,
    /// Where the companies are.
    #[serde(deserialize_with = "setting_types::optional")]
    collection: Option<String>,
    /// Where the locks are. Nothing else may use it.
    #[serde(deserialize_with = "setting_types::optional")]
    locks_collection: Option<String>,
}

/// The settings, checked.
#[derive(Clone)]
pub struct MongoConfig {
    /// The URL as it was read at start.
    pub(super) url: Url,
    url_text: SecretString,
    url_file: Option<PathBuf>,
    pub write_concern: WriteConcern,
    pub database: String,
    pub collection: String,
    pub locks_collection: String,
}

impl MongoSettings {
    pub fn validate(self) -> anyhow::Result<MongoConfig> {
        let url = setting_types::secret("mongo.url", self.url.as_ref(), self.url_file.as_ref())?;
        let url_text = url.unwrap_or_else(|| "mongodb://127.0.0.1:27017".into());
        let url = Url::parse(url_text.expose_secret())?;

        let mut write_concern = url.parsed.write_concern.clone().unwrap_or_default();
        let w = write_concern.w.get_or_insert(Acknowledgment::Majority);
        ensure!(
            *w != Acknowledgment::Nodes(0),
            "mongo.url: with w=0 no write is confirmed, so no message could be acked"
        );
        if *w == Acknowledgment::Majority {
            write_concern.journal.get_or_insert(true);
        }

        let database = self.database.or(url.parsed.default_database.clone());
        let config = MongoConfig {
            url,
            url_text,
            // A pipe can be read only once.
            url_file: self.url_file.filter(|path| path.is_file()),
            write_concern,
            database: database.unwrap_or("companies".into()),
            collection: self.collection.unwrap_or("companies".into()),
            locks_collection: self.locks_collection.unwrap_or("locks".into()),
        };
        config.validate_names()?;
        Ok(config)
    }
}

impl MongoConfig {
    /// The URL and its certificates as they are now.
    pub(super) fn read_url(&self) -> anyhow::Result<Url> {
        let text = setting_types::secret("mongo.url", None, self.url_file.as_ref())?;
        Url::parse(text.as_ref().unwrap_or(&self.url_text).expose_secret())
    }

    pub fn ignored_options(&self) -> &[String] {
        &self.url.ignored
    }

    fn validate_names(&self) -> anyhow::Result<()> {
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
