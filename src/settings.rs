//! All settings, validated together before any command runs.

use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail};
use config::{Config, ConfigError, Environment, File, FileFormat, Map};
use indexmap::IndexMap;
use itertools::Itertools;
use serde::Deserialize;

use crate::amqp::{AmqpSettings, Broker};
use crate::daemon::http::{HttpConfig, HttpSettings};
use crate::daemon::telemetry::LogSettings;
use crate::daemon::{Input, InputSettings, WorkerSettings};
use crate::decode::{Decoder, Mapping};
use crate::merge::{RecordSettings, Rules};
use crate::mongo::{MongoConfig, MongoSettings};
use crate::setting_types::read_text;
use crate::store::Store;
use crate::tools::publish::file::corrections;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Sections {
    amqp: AmqpSettings,
    mongo: MongoSettings,
    worker: WorkerSettings,
    record: RecordSettings,
    inputs: IndexMap<String, InputSettings>,
    http: HttpSettings,
    log: LogSettings,
}

/// The validated settings. Loading them contacts neither server, and leaves the corrections empty
/// until `load_corrections` is called.
pub struct Settings {
    /// The broker, with the queues of the default input.
    pub broker: Broker,
    pub inputs: Vec<Input>,
    pub mongo: MongoConfig,
    pub worker: WorkerSettings,
    pub rules: Rules,
    /// There is a settings file or a `record.*` setting, so the rules are meant.
    pub has_settings: bool,
    /// The default input's mapping, from `record.fields`.
    pub mapping: Mapping,
    corrections_file: Option<PathBuf>,
    pub http: HttpConfig,
    pub log: LogSettings,
}

impl Settings {
    pub fn load(file: Option<&Path>) -> anyhow::Result<Self> {
        let variables = environment()?;
        let record = format!("{ENV_PREFIX}__RECORD__");
        let has_settings = file.is_some() || variables.keys().any(|name| name.starts_with(&record));
        let sections = load_layers(file, variables)?;
        let fields = sections.record.fields.clone();
        let corrections_file = sections.record.corrections_file.clone();
        let rules = sections.record.validate()?;
        let mapping = Mapping::identity(&rules).with(&fields, &rules, "record.fields")?;
        let broker = sections.amqp.validate()?;
        Ok(Self {
            inputs: Input::all(sections.inputs, &broker, &mapping, &rules)?,
            broker,
            mongo: sections.mongo.validate()?,
            worker: sections.worker.validate()?,
            mapping,
            rules,
            has_settings,
            corrections_file,
            http: sections.http.validate()?,
            log: sections.log,
        })
    }

    /// Separate from `load`, so that a half-edited corrections file cannot fail `health` or `lock`.
    pub fn load_corrections(&mut self) -> anyhow::Result<()> {
        self.rules = self.rules_with_corrections()?;
        Ok(())
    }

    /// Reads the corrections file, if there is one.
    pub fn rules_with_corrections(&self) -> anyhow::Result<Rules> {
        let mut rules = self.rules.clone();
        if let Some(path) = &self.corrections_file {
            let context = || format!("record.corrections_file {}", path.display());
            rules.corrections = corrections::read(path, &rules)
                .with_context(context)?
                .into();
        }
        Ok(rules)
    }

    /// Looks up the value of `--input`.
    pub fn input(&self, name: &str) -> anyhow::Result<&Input> {
        let found = self.inputs.iter().find(|input| input.name == name);
        found.with_context(|| {
            let names = self.inputs.iter().map(|input| &input.name).join(", ");
            format!("no input is called {name:?}; the inputs are {names}")
        })
    }

    pub fn store(&self) -> Store {
        Store::new(self.mongo.clone(), self.rules.clone())
    }

    pub fn decoder(&self) -> Decoder {
        Decoder::new(
            self.rules.clone(),
            self.mapping.clone(),
            self.worker.max_message_bytes,
        )
    }
}

const ENV_PREFIX: &str = "COMPANY_WORKER";

/// The settings that name a file.
const PATHS: [&str; 8] = [
    "amqp.url_file",
    "amqp.management_url_file",
    "amqp.ca_file",
    "amqp.cert_file",
    "amqp.key_file",
    "mongo.url_file",
    "record.corrections_file",
    "http.token_file",
];

/// Our variables, by their names in upper case. A blank one counts as unset, since that is what
/// Compose passes for a variable that the user never set.
fn environment() -> anyhow::Result<Map<String, String>> {
    let mut variables = Map::new();
    for (name, value) in std::env::vars_os() {
        let name = name.to_string_lossy().to_uppercase();
        if !name.starts_with(&format!("{ENV_PREFIX}__")) {
            continue;
        }
        let value = value.to_str();
        let value = value.with_context(|| format!("{name} is not UTF-8"))?;
        let is_separator = name.ends_with("__THOUSANDS_SEPARATOR") && value == " ";
        if !value.trim().is_empty() || is_separator {
            variables.insert(name, value.to_owned());
        }
    }
    // A variable for a whole section would silently override those for its keys, or they it.
    for name in variables.keys() {
        let prefix = format!("{name}__");
        if variables.keys().any(|other| other.starts_with(&prefix)) {
            bail!("{name} names a section, not a key");
        }
    }
    Ok(variables)
}

/// The environment overrides the file, which overrides the defaults.
fn load_layers(file: Option<&Path>, variables: Map<String, String>) -> anyhow::Result<Sections> {
    let explain = |error| anyhow!(without_values(&error));
    let mut layers = Config::builder();
    if let Some(path) = file {
        layers = layers.add_source(parse_file(&read_text(path)?, path).map_err(explain)?);
    }
    let environment = Environment::with_prefix(ENV_PREFIX).separator("__");
    layers
        .add_source(environment.source(Some(variables)))
        .build()
        .and_then(Config::try_deserialize)
        .map_err(explain)
}

/// A relative path in the file is relative to that file.
fn parse_file(text: &str, path: &Path) -> Result<Config, ConfigError> {
    let toml = Config::builder().add_source(File::from_str(text, FileFormat::Toml));
    let (as_written, mut resolved) = (toml.build_cloned()?, toml);
    for key in PATHS {
        if let (Ok(named), Some(folder)) = (as_written.get_string(key), path.parent())
            && !named.trim().is_empty()
        {
            resolved = resolved.set_override(key, folder.join(named).to_string_lossy().as_ref())?;
        }
    }
    resolved.build()
}

/// The error's text without the line or value that the parser quotes, which may hold a password.
fn without_values(error: &ConfigError) -> String {
    let text = error.to_string();
    if let ConfigError::FileParse { .. } = error {
        let is_quotation = |line: &str| {
            line.trim_start_matches(|c: char| c == ' ' || c.is_ascii_digit())
                .starts_with('|')
        };
        let prose: Vec<_> = text.lines().filter(|line| !is_quotation(line)).collect();
        return prose.join(": ");
    }
    match (text.find("string \""), text.rfind("\", expected")) {
        (Some(start), Some(end)) if start < end => {
            format!("{}text{}", &text[..start], &text[end + 1..])
        }
        _ => text,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAMPLE: &str = include_str!("../config/company-worker.toml");

    fn load(toml: &str) -> anyhow::Result<Sections> {
        let file = tempfile::NamedTempFile::new()?;
        std::fs::write(&file, toml)?;
        load_layers(Some(file.path()), Map::new())
    }

    #[test]
    fn the_sample_file_has_every_key_and_no_other() {
        let is_setting = |line: &&str| line.split(' ').nth(1) == Some("=") || line.starts_with('[');
        let uncomment =
            |line: &'static str| line.strip_prefix("# ").filter(is_setting).unwrap_or(line);
        load(&SAMPLE.lines().map(uncomment).collect::<Vec<_>>().join("\n")).unwrap();

        for section in SAMPLE.split("\n[").skip(1) {
            let name = section.split(']').next().unwrap();
            if name.contains('.') {
                continue;
            }
            // The error for an unknown key lists the known ones.
            let error = load(&format!("{name}.unknown = 1"))
                .err()
                .unwrap()
                .to_string();
            let (_, known) = error.split_once("expected").unwrap();
            let known = known.split(" for key").next().unwrap();
            let keys = known.split('`').skip(1).step_by(2);
            for key in keys.filter(|key| !["fields", "merge"].contains(key)) {
                assert!(section.contains(&format!("# {key} = ")), "{name}.{key}");
                let is_path = PATHS.contains(&format!("{name}.{key}").as_str());
                assert_eq!(is_path, key.ends_with("_file"), "{name}.{key}");
            }
        }
    }
}
