use std::process::ExitCode;

use anyhow::{bail, ensure};
use itertools::Itertools;
use serde_json::json;

use super::lock::exclusively;
use super::output::{self, Format, printable};
use crate::record::text;
use crate::settings::Settings;
use crate::store::dedupe::{Backup, Report, Survey};
use crate::store::{Obstacle, Store};

/// Each pass mends what other writers spoiled during the one before.
const MAX_PASSES: usize = 5;

#[derive(clap::Args)]
pub struct Args {
    /// Mend the collection, keeping a backup, and build the unique index
    #[arg(long)]
    apply: bool,
    /// Move documents with no usable key to the backup
    #[arg(long, requires = "apply")]
    move_keyless: bool,
    #[command(flatten)]
    format: Format,
}

pub async fn run(args: Args, settings: &Settings) -> anyhow::Result<ExitCode> {
    let store = Store::new(
        settings.mongo.with_majority_writes(),
        settings.rules.clone(),
    );
    if !args.apply {
        let report = survey(&store).await?.report;
        args.format.report(json!(report), describe(&report))?;
        return Ok(ExitCode::SUCCESS);
    }

    let mut backup = store.new_backup();
    let lock = format!("dedupe/{}", settings.mongo.collection);
    let outcome = exclusively(
        lock,
        settings,
        apply(&store, &mut backup, args.move_keyless),
    )
    .await;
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
    args.format.report(
        json!({"changed": changed, "removed": removed, "backups": collections, "index": outcome.is_ok()}),
        format_args!("changed       {changed}\nremoved       {removed}\nbackups       {copies}\nunique index  {index}"),
    )?;
    outcome.map(|()| ExitCode::SUCCESS)
}

async fn survey(store: &Store) -> anyhow::Result<Survey> {
    let bar = output::progress(Some(store.count().await?)).with_message("reading");
    store.survey(|| bar.inc(1)).await
}

async fn apply(store: &Store, backup: &mut Backup, move_keyless: bool) -> anyhow::Result<()> {
    // An index that would stop the worker stops this before any change.
    store.inspect().await?;
    for _ in 0..MAX_PASSES {
        let mut survey = survey(store).await?;
        let report = &survey.report;
        ensure!(
            move_keyless || report.keyless.count == 0,
            "{} documents have no usable key; see them with `company-worker dedupe`, then mend them \
             or add --move-keyless",
            report.keyless.count
        );
        if !report.is_clean() {
            let Report {
                documents,
                surplus_documents,
                ..
            } = report;
            output::note(format_args!(
                "mending: {surplus_documents} of {documents} documents are surplus"
            ));
            let bar = output::progress(Some(*documents)).with_message("mending");
            store
                .mend(&mut survey, backup, |count| bar.inc(count))
                .await?;
        } else if store.inspect().await?.is_some() {
            return Ok(());
        } else {
            output::note("building the unique index");
            match store.build_index().await {
                Err(Obstacle::Duplicates(_)) => {}
                built => return Ok(built?),
            }
        }
    }
    bail!("other writers keep changing what was mended; pause them and run this again")
}

fn describe(report: &Report) -> String {
    let mut lines = vec![format!("{} documents", report.documents)];
    let groups = format!(
        "groups share a key, with {} surplus documents",
        report.surplus_documents
    );
    for (finding, what) in [
        (&report.duplicate_groups, groups.as_str()),
        (&report.unclean_keys, "keys are not in their clean form"),
        (
            &report.not_lists,
            "documents have an abbs or source that is not a list",
        ),
        (&report.keyless, "documents have no usable key"),
    ] {
        lines.push(format!("{} {what}", finding.count));
        let samples = finding
            .samples
            .iter()
            .map(|sample| text::excerpt(&sample.to_string(), 200));
        lines.extend(samples.map(|sample| format!("    {}", printable(&sample))));
    }
    lines.push(match (report.is_clean(), report.keyless.count) {
        (true, _) => "Nothing to mend.".into(),
        (false, 0) => "Mend with: company-worker dedupe --apply".into(),
        (false, _) => "Mend with: company-worker dedupe --apply --move-keyless".into(),
    });
    lines.join("\n")
}
