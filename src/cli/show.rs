use std::pin::pin;
use std::process::ExitCode;

use anyhow::{Context, anyhow};
use futures_util::TryStreamExt;
use itertools::Itertools;
use serde_json::json;

use super::Usage;
use super::output::{Format, printable};
use super::why::Why;
use crate::merge::sources::BY_SOURCE;
use crate::merge::{NAME, Rules};
use crate::settings::Settings;
use crate::tools::repair::scan;

#[derive(clap::Args)]
pub struct Args {
    /// The name, or a value for each field of record.key
    #[arg(required = true)]
    key: Vec<String>,
    /// Print each source's value for each field, and which one the company has
    #[arg(long)]
    why: bool,
    #[command(flatten)]
    format: Format,
}

pub async fn run(args: Args, settings: &Settings) -> anyhow::Result<ExitCode> {
    let (store, rules) = (settings.store(), &settings.rules);
    if args.key.len() != rules.key.len() {
        let fields = rules.key.join(", ");
        Err(Usage(anyhow!(
            "give one value for each of: {fields}; quote a name that has spaces"
        )))?;
    }
    if args.why && !rules.sources.is_on() {
        Err(Usage(anyhow!(
            "--why needs record.sources, without which the worker does not remember who said what"
        )))?;
    }
    let key: Vec<_> = args
        .key
        .into_iter()
        .map(|part| rules.clean_key_part(&part))
        .collect();
    if args.why {
        let mut found = pin!(scan::whole(&store, store.key_filter(&key)).await?);
        let company = found.try_next().await?;
        let why = Why::new(&company.with_context(|| missing(&key, rules))?, rules);
        args.format.report(json!(why), why.describe())?;
        return Ok(ExitCode::SUCCESS);
    }

    let company = store.find(&key).await?;
    let mut company = company.with_context(|| missing(&key, rules))?;
    if let Some(fields) = company.as_object_mut().filter(|_| rules.sources.is_on()) {
        fields.shift_remove(BY_SOURCE.as_str());
    }
    let fields = company.as_object().into_iter().flatten();
    let width = fields
        .clone()
        .map(|(field, _)| field.chars().count())
        .fold(7, usize::max);
    let text = fields
        .map(|(field, value)| printable(&format!("{field:<width$} {value}")))
        .join("\n");
    args.format.report(company, text)?;
    Ok(ExitCode::SUCCESS)
}

fn missing(key: &[String], rules: &Rules) -> String {
    let name = &key[rules.key.iter().position(|f| f == NAME).unwrap_or_default()];
    let why = match rules.corrections.name(name.clone()) {
        None => "; the corrections block that name".into(),
        Some(new) if new != *name => format!("; the corrections rename it to {new}"),
        Some(_) => String::new(),
    };
    format!("no company is called {}{why}", key.join(", "))
}
