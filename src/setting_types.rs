//! The kinds of value that settings have in common: secrets, durations, lists and paths.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use indexmap::IndexMap;
use secrecy::{ExposeSecret, SecretString};
use serde::de::Error;
use serde::{Deserialize, Deserializer};

pub fn read_text(path: &Path) -> anyhow::Result<String> {
    let text =
        std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

/// Reads a secret from the setting `key`, or from the file that the setting `<key>_file` names.
pub fn secret(
    key: &str,
    inline: Option<&SecretString>,
    file: Option<&PathBuf>,
) -> anyhow::Result<Option<SecretString>> {
    let inline = inline
        .map(|secret| secret.expose_secret().trim())
        .filter(|text| !text.is_empty());
    match (inline, file) {
        (Some(_), Some(_)) => bail!("set {key} or {key}_file, not both"),
        (None, Some(path)) => {
            let text = read_text(path).with_context(|| format!("{key}_file"))?;
            ensure!(!text.trim().is_empty(), "{key}_file is empty");
            Ok(Some(text.trim().into()))
        }
        (inline, None) => Ok(inline.map(Into::into)),
    }
}

pub fn within<T: PartialOrd + Display>(key: &str, value: T, min: T, max: T) -> anyhow::Result<()> {
    ensure!(
        min <= value && value <= max,
        "{key} must be from {min} to {max}, not {value}"
    );
    Ok(())
}

/// Blank means unset.
pub fn optional<'de, D: Deserializer<'de>, T: From<String>>(
    input: D,
) -> Result<Option<T>, D::Error> {
    let text = String::deserialize(input)?;
    Ok((!text.trim().is_empty()).then(|| text.into()))
}

pub fn duration<'de, D: Deserializer<'de>>(input: D) -> Result<Duration, D::Error> {
    humantime::parse_duration(&String::deserialize(input)?)
        .map_err(|_| D::Error::custom("expected a duration such as 500ms or 25s"))
}

/// A TOML array, or comma-separated text.
pub fn list<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<String>, D::Error> {
    Ok(split(&joined::<D, String>(input)?.unwrap_or_default()))
}

/// Like `list`, for entries that can hold a comma. In the environment, such a list is a JSON array.
pub fn texts<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<String>, D::Error> {
    Ok(match TextOrList::deserialize(input)? {
        TextOrList::List(entries) => entries,
        TextOrList::Text(text) => serde_json::from_str(&text).unwrap_or_else(|_| split(&text)),
    })
}

fn split(joined: &str) -> Vec<String> {
    let entries = joined.split(',').map(str::trim).filter(|e| !e.is_empty());
    entries.map(str::to_owned).collect()
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected text or a list of text")]
enum TextOrList {
    Text(String),
    List(Vec<String>),
}

/// For each field, by its dotted name, the paths at which it is looked for.
#[derive(Clone, Default)]
pub struct FieldPaths(pub Vec<(String, Vec<String>)>);

impl<'de> Deserialize<'de> for FieldPaths {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged, expecting = "expected a path or a list of paths")]
        enum Form {
            Text(String),
            Index(u64),
            List(Vec<String>),
            Subfields(FieldPaths),
        }
        let mut fields = Vec::new();
        for (name, form) in IndexMap::<String, Form>::deserialize(input)? {
            match form {
                // In the environment a comma separates paths, but a field's name can hold one too.
                Form::Text(text) => {
                    let parts = text.split(',').map(str::trim);
                    let parts = parts.filter(|part| text.contains(',') && !part.is_empty());
                    let paths = [text.as_str()].into_iter().chain(parts);
                    fields.push((name, paths.map(str::to_owned).collect()));
                }
                Form::Index(index) => fields.push((name, vec![index.to_string()])),
                Form::List(paths) => fields.push((name, paths)),
                Form::Subfields(Self(inner)) => {
                    for (subfield, paths) in inner {
                        fields.push((format!("{name}.{subfield}"), paths));
                    }
                }
            }
        }
        Ok(Self(fields))
    }
}

/// A TOML array of integers, or comma-separated text.
pub fn integers<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<i32>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a list of integers")]
    enum Form {
        Numbers(Vec<i32>),
        Number(i32),
        Text(#[serde(deserialize_with = "list")] Vec<String>),
    }
    match Form::deserialize(input)? {
        Form::Numbers(numbers) => Ok(numbers),
        Form::Number(number) => Ok(vec![number]),
        Form::Text(entries) => entries
            .iter()
            .map(|entry| entry.parse())
            .collect::<Result<_, _>>()
            .map_err(|_| D::Error::custom("expected a list of integers")),
    }
}

/// Text, or a TOML array joined by commas.
pub fn joined<'de, D: Deserializer<'de>, T: From<String>>(input: D) -> Result<Option<T>, D::Error> {
    Ok(Some(match TextOrList::deserialize(input)? {
        TextOrList::Text(text) => text.into(),
        TextOrList::List(entries) => entries.join(",").into(),
    }))
}
