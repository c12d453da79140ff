//! `dedupe --suggest`: prints a corrections file for a person to review.

use std::process::ExitCode;

use anyhow::{anyhow, bail};
use indicatif::ProgressBar;
use itertools::Itertools;
use serde_json::json;

use super::Usage;
use super::output::{self, Format, printable};
use crate::merge::{FieldPath, NAME};
use crate::settings::Settings;
use crate::text::{self, counted};
use crate::tools::repair::dedupe::suggest::{
    MAX_NAMES, Rename, SourceValues, Suggestions, suggest,
};

pub async fn run(field: &str, format: Format, settings: &Settings) -> anyhow::Result<ExitCode> {
    let rules = &settings.rules;
    if field == "_id" || rules.key.iter().any(|part| part == field) {
        bail!(Usage(anyhow!(
            "--suggest needs a field outside the key, such as a stock code"
        )));
    }
    let path = FieldPath::new(field).map_err(Usage)?;
    let bar = &mut ProgressBar::hidden();
    let found = suggest(&settings.store(), &path, bar).await?;
    bar.finish_and_clear();
    let with_rules = || rules.table.iter().map(|field| field.path.as_str());
    if !found.has_values && !with_rules().contains(&field) {
        bail!(Usage(anyhow!(
            "no company has a value for {field:?}; the fields with a rule are {}",
            with_rules().join(", ")
        )));
    }

    if !format.json {
        output::line("field,from,to")?;
    }
    let mut unprintable = 0;
    for (from, Rename { to, value, sources }) in &found.renames {
        // CSV cannot escape control characters, so they would reach the terminal.
        if !format.json && [from, to].iter().any(|name| printable(name) != **name) {
            unprintable += 1;
            continue;
        }
        let row = json!({"field": NAME, "from": from, "to": to, "value": value,
            "sources": {"from": sources[0], "to": sources[1]}});
        format.report(row, format_args!("{NAME},{},{}", cell(from), cell(to)))?;
        if !format.json {
            let [old, new] = sources
                .each_ref()
                .map(|own| own.iter().map(describe).join(", "));
            output::note(format_args!(
                "    {field} {value:?}; old name: {old}; new name: {new}"
            ));
        }
    }
    explain(&found, field, unprintable);
    Ok(ExitCode::SUCCESS)
}

fn describe(own: &SourceValues) -> String {
    let time = own.observed_at.as_ref().map(|time| format!(" at {time}"));
    let values = own
        .values
        .iter()
        .map(|value| format!(" {value:?}"))
        .join("");
    format!("{}{values}{}", own.source, time.unwrap_or_default())
}

/// The name as a CSV cell. A spreadsheet would run a name that looks like a formula, and rewrite
/// one that looks like a number. A leading zero-width space prevents both, and is trimmed when the
/// corrections are read.
fn cell(name: &str) -> String {
    let start = text::fold_width(name);
    let is_text = !start.starts_with(['=', '+', '-', '@']) && start.parse::<f64>().is_err();
    let name = format!("{}{name}", if is_text { "" } else { "\u{200b}" });
    if name.contains([',', ';', '"']) {
        format!("\"{}\"", name.replace('"', "\"\""))
    } else {
        name
    }
}

fn explain(found: &Suggestions, field: &str, unprintable: u64) {
    let (crowded, samples) = &found.crowded;
    if *crowded > 0 {
        let mut samples = samples
            .iter()
            .map(|v| format!("{:?}", text::excerpt(v, 60)));
        output::note(format_args!(
            "left out {} that more than {MAX_NAMES} names share, such as {}",
            counted(*crowded, "value"),
            samples.join(", ")
        ));
    }
    const AGAIN: &str = "run this again once these are in the corrections";
    for (count, why) in [
        (
            found.told_apart,
            format!("of two companies to which one source gives different values of {field}"),
        ),
        (
            found.conflicts,
            format!("of names that already have another; {AGAIN}"),
        ),
        (
            found.overflow,
            format!("beyond the most that one run prints; {AGAIN}"),
        ),
        (
            unprintable,
            "of names with control characters; see them with --json".into(),
        ),
    ] {
        if count > 0 {
            output::note(format_args!("left out {} {why}", counted(count, "rename")));
        }
    }
    match found.renames.len() as u64 - unprintable {
        0 => output::note("no renames to suggest"),
        count => output::note(format_args!(
            "{} suggested. Review each: a shared {field} can also be a site's mistake, and the \
             rename would then merge two different companies.",
            counted(count, "rename")
        )),
    }
}
