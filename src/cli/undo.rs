//! `dedupe --undo`.

use std::process::ExitCode;

use anyhow::{Context, anyhow, bail};
use itertools::Itertools;
use serde_json::{Value, json};

use super::output::{Format, printable_lines};
use super::{Usage, rewriting, show};
use crate::settings::Settings;
use crate::store::Store;
use crate::tools::find::By;
use crate::tools::repair::dedupe::undo::{self, Undo};
use crate::tools::repair::{key_of, shown};

pub async fn run(
    given: &[String],
    apply: bool,
    format: Format,
    settings: &Settings,
) -> anyhow::Result<ExitCode> {
    let (store, key) = (rewriting::store(settings), &settings.rules.key);
    if given.len() != key.len() {
        bail!(Usage(anyhow!(
            "give --undo once for each of: {}",
            key.join(", ")
        )));
    }
    if !apply {
        let (row, mut lines) = describe(&plan(&store, given).await?, &store, "would be");
        lines.push("Add --apply to do this.".into());
        format.report(row, printable_lines(&lines))?;
        return Ok(ExitCode::SUCCESS);
    }

    let name = given.join(", ");
    let (outcome, mut written) = rewriting::apply(settings, async |backup, _| {
        if undo::resume(&store, &name).await? {
            return Ok((
                json!({"resumed": true}),
                vec!["An interrupted undo was finished.".into()],
            ));
        }
        let plan = plan(&store, given).await?;
        undo::apply(&store, &plan, &name, backup).await?;
        Ok(describe(&plan, &store, "is"))
    })
    .await;
    let (mut row, mut lines) = outcome?;
    row["backups"] = written.json["backups"].take();
    lines.extend(written.lines.pop());
    format.report(row, printable_lines(&lines))?;
    Ok(ExitCode::SUCCESS)
}

async fn plan(store: &Store, given: &[String]) -> anyhow::Result<Undo> {
    let key = show::company(store, given, By::Names).await?;
    let key = key.with_context(|| format!("no company is called {}", given.join(", ")))?;
    undo::plan(store, &key).await
}

fn describe(undo: &Undo, store: &Store, verb: &str) -> (Value, Vec<String>) {
    let keys = undo
        .restored
        .iter()
        .map(|document| key_of(document, &store.rules))
        .collect_vec();
    let mut lines = Vec::new();
    for key in &keys {
        lines.push(format!(
            "{} {verb} restored",
            key.iter().map(shown).join(", ")
        ));
    }
    if undo.may_be_incomplete {
        lines.push(
            "An earlier release made this change, and did not record what it merged. Any document \
             of a third name stays in the backup."
                .into(),
        );
    }
    if undo.lost.is_empty() {
        lines.push("No later change is lost.".into());
    } else {
        lines.push("These later changes are lost, until their records are sent again:".into());
        lines.extend(undo.lost.iter().map(|change| format!("    {change}")));
    }
    (
        json!({"restored": keys, "lost": undo.lost, "may_be_incomplete": undo.may_be_incomplete}),
        lines,
    )
}
