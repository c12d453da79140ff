use std::process::ExitCode;

use indicatif::ProgressBar;
use serde_json::json;

use super::output::{Format, printable};
use super::{rewriting, suggest, undo};
use crate::settings::Settings;
use crate::text::counted;
use crate::tools::repair::dedupe::{self, Summary, Tally};
use crate::tools::repair::shown;

#[derive(clap::Args)]
pub struct Args {
    /// Fix the collection, keeping a backup, and build the unique index
    #[arg(long)]
    apply: bool,
    /// Move documents with no usable key to the backup; otherwise one stops the run before any change
    #[arg(long, requires = "apply")]
    move_keyless: bool,
    /// Print a corrections file, for review, that renames companies which share a value of this field
    ///
    /// Standard error gives each pair's sources and times. The suggested name is that of the company
    /// with the latest stamp for this field, or else for any field, or else with the highest _id. Each
    /// entry of a list counts, and other fields of the key must agree.
    ///
    /// A pair is left out and counted if one of record.sources gives the two different values. So is a
    /// value that over four names share, a second new name for one company, and whatever exceeds
    /// 100,000 rows or 32 MiB. A name that a spreadsheet would take for a formula or a number starts
    /// with a zero-width space, which the worker trims.
    #[arg(long, value_name = "FIELD", conflicts_with = "apply")]
    suggest: Option<String>,
    /// Take back this company's last merge or rename; with several fields in record.key, repeat it
    ///
    /// Without --apply, it says which later changes would be lost. It restores the documents from the
    /// backups, and can be repeated for the merge before. If it is killed, run the same command again.
    ///
    /// It refuses while a correction would redo the merge, or another company has one of the names.
    /// Restored spellings of one name stay apart only until the next --apply. From the backups of a
    /// release with no merged_ids, it can restore only a company that was renamed, with the document
    /// whose name it took.
    #[arg(long, value_name = "NAME", conflicts_with_all = ["suggest", "move_keyless"])]
    undo: Vec<String>,
    #[command(flatten)]
    format: Format,
}

pub async fn run(args: Args, settings: &Settings) -> anyhow::Result<ExitCode> {
    if let Some(field) = &args.suggest {
        return suggest::run(field, args.format, settings).await;
    } else if !args.undo.is_empty() {
        return undo::run(&args.undo, args.apply, args.format, settings).await;
    }
    let store = rewriting::store(settings);
    if !args.apply {
        let report = dedupe::report(&store, &mut ProgressBar::hidden()).await?;
        args.format.report(json!(report), describe(&report))?;
        return Ok(ExitCode::SUCCESS);
    }

    let (outcome, mut report) = rewriting::apply(settings, async |backup, bar| {
        dedupe::apply(&store, backup, args.move_keyless, bar).await
    })
    .await;
    report.json["index"] = outcome.is_ok().into();
    report.lines.push(match outcome {
        Ok(_) => "unique index  in place".into(),
        Err(_) => "unique index  not confirmed".into(),
    });
    if let Some(left) = outcome.as_ref().ok().filter(|left| left.count > 0) {
        report.json["unconvertible"] = json!(left);
        report
            .lines
            .extend(section(left, "document", UNCONVERTIBLE));
    }
    args.format.report(report.json, report.lines.join("\n"))?;
    outcome.map(|_| ExitCode::SUCCESS)
}

const UNCONVERTIBLE: &str = "with a value that does not fit its rule and must be fixed by hand";

fn section(tally: &Tally, noun: &str, what: &str) -> Vec<String> {
    let mut lines = vec![format!("{} {what}", counted(tally.count, noun))];
    for sample in &tally.lines {
        lines.push(format!("    {}", printable(sample)));
    }
    lines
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
        (
            &report.in_extra,
            "with a field under extra that now has a rule",
        ),
        (&report.half_merged, "whose merge was interrupted"),
        (&report.renamed, "that the corrections rename"),
        (&report.blocked, "that the corrections block"),
        (
            &report.corrected_lists,
            "with a list that the corrections change",
        ),
        (
            &report.corrected_values,
            "with a value that the corrections change",
        ),
        (
            &report.out_of_line,
            "whose by_source is to be corrected, or gives a field another value",
        ),
    ] {
        if tally.count > 0 {
            lines.extend(section(tally, "document", what));
        }
    }
    if report.unmatched_corrections.count > 0 {
        let what = "that matched nothing";
        lines.extend(section(&report.unmatched_corrections, "correction", what));
    }
    for (field, tally) in &report.dropped {
        let groups = counted(tally.count, "group");
        lines.push(format!(
            "{}: a value would be dropped in {groups}",
            printable(field)
        ));
        for sample in tally.samples.iter().take(1) {
            let [key, before, after] =
                ["key", "before", "after"].map(|part| printable(&shown(&sample[part])));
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
