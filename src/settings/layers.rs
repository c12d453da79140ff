//! Reads the settings from their three layers: the defaults, a file and the environment.

use std::path::Path;

use anyhow::{anyhow, bail};
use config::{Config, ConfigError, Environment, File, FileFormat};
use serde::de::DeserializeOwned;

use crate::setting_types::read_text;

const ENV_PREFIX: &str = "COMPANY_WORKER";

/// The environment overrides the file, which overrides the defaults.
pub fn load<T: DeserializeOwned>(file: Option<&Path>) -> anyhow::Result<T> {
    validate_environment()?;
    let mut layers = Config::builder();
    if let Some(path) = file {
        let text = read_text(path)?;
        layers = layers.add_source(File::from_str(&text, FileFormat::Toml));
    }
    layers
        .add_source(Environment::with_prefix(ENV_PREFIX).separator("__"))
        .build()
        .and_then(Config::try_deserialize)
        .map_err(|error| anyhow!(without_values(&error)))
}

/// Rejects a variable that names a whole section when others set keys in it, since one would
/// silently override the other.
fn validate_environment() -> anyhow::Result<()> {
    let names = std::env::vars_os().map(|(name, _)| name.to_string_lossy().to_uppercase());
    let ours: Vec<_> = names
        .filter(|name| name.starts_with(&format!("{ENV_PREFIX}__")))
        .collect();
    let is_section = |name: &&String| {
        ours.iter()
            .any(|other| other.starts_with(&format!("{name}__")))
    };
    match ours.iter().find(is_section) {
        Some(name) => bail!("{name} names a section, not a key"),
        None => Ok(()),
    }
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
