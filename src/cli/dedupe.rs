use std::process::ExitCode;

use indicatif::ProgressBar;
use itertools::Itertools;
use serde_json::{Value, json};

use super::lock::exclusively;
use super::output::{self, Format, printable};
use crate::dedupe::{Backup, Dedupe, Progress, Summary, Tally};
use crate::record::text;
use crate::record::text::counted;
use crate::settings::Settings;

#[derive(clap::Args)]
pub struct Args {
    /// Fix the collection, keeping a backup, and build the unique index
    #[arg(long)]
    apply: bool,
    /// Move documents with no usable key to the backup
    #[arg(long, requires = "apply")]
    move_keyless: bool,
    #[command(flatten)]
    format: Format,
}

impl Progress for ProgressBar {
    fn begin(&mut self, stage: &'static str, documents: Option<u64>) {
        *self = output::progress(documents).with_message(stage);
        if self.is_hidden() {
            output::note(stage);
        }
    }

    fn advance(&mut self, documents: u64) {
        self.inc(documents);
    }
}

pub async fn run(args: Args, settings: &Settings) -> anyhow::Result<ExitCode> {
    let dedupe = Dedupe::new(&settings.mongo, settings.rules.clone());
    if !args.apply {
        let report = dedupe.report(&mut ProgressBar::hidden()).await?;
        args.format.report(json!(report), describe(&report))?;
        return Ok(ExitCode::SUCCESS);
    }

    let (mut backup, mut bar) = (dedupe.new_backup(), ProgressBar::hidden());
    let lock = format!("dedupe/{}", settings.mongo.collection);
    let apply = dedupe.apply(&mut backup, args.move_keyless, &mut bar);
    let outcome = exclusively(lock, settings, apply).await;
    drop(bar);
    let Backup {
        changed,
        removed,
        collections,
        ..
    } = &backup;
    let copies = if collections.is_empty() {
        "none".into()
    } else {
        collections.iter().join(", ")
    };
    let index = if outcome.is_ok() {
        "in place"
    } else {
        "not confirmed"
    };
    let mut row = json!({"changed": changed, "removed": removed, "backups": collections, "index": outcome.is_ok()});
    let mut lines = vec![format!(
        "changed       {changed}\nremoved       {removed}\nbackups       {copies}\nunique index  {index}"
    )];
    if let Some(left) = outcome.as_ref().ok().filter(|left| left.count > 0) {
        row["unconvertible"] = json!(left);
        lines.extend(section(left, "document", UNCONVERTIBLE));
    }
    args.format.report(row, lines.join("\n"))?;
    outcome.map(|_| ExitCode::SUCCESS)
}

const UNCONVERTIBLE: &str = "with a value that does not fit its rule and must be fixed by hand";

fn shown(value: &Value) -> String {
    printable(&text::excerpt(&value.to_string(), 200))
}

fn section(tally: &Tally, noun: &str, what: &str) -> Vec<String> {
    let samples = tally
        .samples
        .iter()
        .map(|sample| format!("    {}", shown(sample)));
    [format!("{} {what}", counted(tally.count, noun))]
        .into_iter()
        .chain(samples)
        .collect()
}

fn describe(report: &Summary) -> String {
    let mut lines = vec![counted(report.documents, "document")];
    let surplus = format!(
        "sharing a key, with {}",
        counted(report.surplus_documents, "surplus document")
    );
    lines.extend(section(&report.duplicate_groups, "group", &surplus));
    for (tally, what) in [
        (
            &report.unclean_keys,
            "with a key that is not in its clean form",
        ),
        (
            &report.not_lists,
            "with an abbs or source that is not a list",
        ),
        (&report.keyless, "with no usable key"),
        (
            &report.convertible,
            "with a value to convert to its rule's type",
        ),
        (&report.unconvertible, UNCONVERTIBLE),
        (&report.renamed, "that the corrections rename"),
        (&report.blocked, "that the corrections block"),
        (
            &report.corrected_lists,
            "with a list that the corrections change",
        ),
    ] {
        if tally.count > 0 {
            lines.extend(section(tally, "document", what));
        }
    }
    for (field, tally) in &report.dropped {
        let groups = counted(tally.count, "group");
        lines.push(format!(
            "{}: a value would be dropped in {groups}",
            printable(field)
        ));
        for sample in tally.samples.iter().take(1) {
            let [key, before, after] = ["key", "before", "after"].map(|part| shown(&sample[part]));
            lines.push(format!(
                "    {key}\n    before  {before}\n    after   {after}"
            ));
        }
    }
    if !report.dropped.is_empty() {
        lines.push(
            "To collect a field's values instead, give it the rule union in record.merge.".into(),
        );
    }
    lines.push(match (report.is_clean(), report.keyless.count) {
        (true, _) => "Nothing to fix.".into(),
        (false, 0) => "Fix with: company-worker dedupe --apply".into(),
        (false, _) => "Fix with: company-worker dedupe --apply --move-keyless".into(),
    });
    lines.join("\n")
}
