use std::fmt;
use std::pin::pin;
use std::process::ExitCode;

use anyhow::{Context, anyhow};
use futures_util::TryStreamExt;
use mongodb::bson::raw::CStr;
use mongodb::bson::{RawDocument, RawDocumentBuf};

use super::Usage;
use super::output::{self, Format, Printable};
use super::why::Why;
use crate::merge::sources::BY_SOURCE;
use crate::merge::{Key, Rules};
use crate::settings::Settings;
use crate::store::{Json, Store};
use crate::tools::find::{By, find};
use crate::tools::repair::scan;

const MAX_NAME_WIDTH: usize = 60;

#[derive(clap::Args)]
pub struct Args {
    /// The name, a former name, an identifier or a short name; and any further fields of record.key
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
    let absent = || missing(&args.key, rules);
    let key = company(&store, &args.key, By::Anything)
        .await?
        .with_context(absent)?;
    let mut found = pin!(scan::whole(&store, store.key_filter(&key)).await?);
    let company = found.try_next().await?.with_context(absent)?;
    if args.why {
        let why = Why::new(&company, rules);
        args.format
            .report(&why, fmt::from_fn(|out| why.describe(out)))?;
    } else {
        let is_shown = |name: &CStr| name != BY_SOURCE || !rules.sources.is_on();
        let shown = company.iter().flatten().filter(|(name, _)| is_shown(name));
        let shown = RawDocumentBuf::from_iter(shown);
        let text = fmt::from_fn(|out| describe(&shown, out));
        args.format.report(Json((&shown).into()), text)?;
    }
    Ok(ExitCode::SUCCESS)
}

/// Also says on standard error what could not be searched.
pub async fn company(store: &Store, given: &[String], by: By) -> anyhow::Result<Option<Key>> {
    let matches = find(store, given, by).await?;
    if let Some(advice) = matches.advice(store.name()) {
        output::note(advice);
    }
    Ok(matches.one()?.cloned())
}

fn describe(company: &RawDocument, out: &mut fmt::Formatter) -> fmt::Result {
    let fields = || company.iter().flatten();
    let widths = fields().map(|(name, _)| name.as_str().chars().count());
    let width = widths.fold(7, usize::max).min(MAX_NAME_WIDTH);
    for (index, (name, value)) in fields().enumerate() {
        let start = if index == 0 { "" } else { "\n" };
        let (name, value) = (name.as_str(), Json(value));
        write!(
            out,
            "{start}{}",
            Printable(format_args!("{name:<width$} {value}"))
        )?;
    }
    Ok(())
}

fn missing(key: &[String], rules: &Rules) -> String {
    let name = &rules.clean_key_part(&key[rules.name_index()]);
    let why = match rules.corrections.name(name.clone()) {
        None => "; the corrections block that name".into(),
        Some(new) if new != *name => format!("; the corrections rename it to {new}"),
        Some(_) => String::new(),
    };
    format!("no company is called {}{why}", key.join(", "))
}
