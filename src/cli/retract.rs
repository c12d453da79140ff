use std::process::ExitCode;

use anyhow::{Context, anyhow, ensure};
use indicatif::ProgressBar;
use itertools::Itertools;
use mongodb::bson::DateTime;
use serde_json::json;

use super::Usage;
use super::output::{Format, printable_lines};
use super::{rewriting, show};
use crate::merge::extra::EXTRA;
use crate::merge::sources::OTHER;
use crate::merge::{Retraction, Rules, ValueType};
use crate::settings::Settings;
use crate::text::{self, counted};
use crate::tools::find::By;
use crate::tools::repair::retract::{Summary, retract};
use crate::tools::repair::shown;

#[derive(clap::Args)]
pub struct Args {
    /// One of record.sources, or `other`
    source: String,
    /// Take back only this field, and leave the source and the company; can be repeated
    #[arg(long = "field", value_name = "FIELD")]
    fields: Vec<String>,
    /// Only this company; with several fields in record.key, repeat it for each
    #[arg(long)]
    name: Vec<String>,
    /// Put the source's values back to what they were at this time, by when the worker wrote them
    ///
    /// Without it, all that the source has ever said goes.
    #[arg(long, value_name = "TIME")]
    since: Option<String>,
    /// Change the collection, keeping a backup
    #[arg(long)]
    apply: bool,
    #[command(flatten)]
    format: Format,
}

pub async fn run(args: Args, settings: &Settings) -> anyhow::Result<ExitCode> {
    let (store, rules) = (rewriting::store(settings), &settings.rules);
    let retraction = retraction(&args, rules).map_err(Usage)?;
    let mut key = args
        .name
        .iter()
        .map(|part| rules.clean_key_part(part))
        .collect_vec();
    if !key.is_empty() {
        let name = &mut key[rules.name_index()];
        let renamed = rules.corrections.name(name.clone());
        match show::company(&store, &args.name, By::Names).await? {
            Some(stored) => key = stored.to_vec(),
            None => *name = renamed.unwrap_or(name.clone()),
        }
    }
    let filter = store.key_filter(&key);
    let mut summary = Summary::default();
    if !args.apply {
        let bar = &mut ProgressBar::hidden();
        retract(&store, &retraction, filter, None, &mut summary, bar).await?;
        bar.finish_and_clear();
        let mut lines = describe(&summary, &retraction, "would be");
        lines.extend((summary.companies > 0).then(|| "Add --apply to do this.".into()));
        args.format
            .report(json!(summary), printable_lines(&lines))?;
        return Ok(ExitCode::SUCCESS);
    }

    let (outcome, mut written) = rewriting::apply(settings, async |backup, bar| {
        retract(&store, &retraction, filter, Some(backup), &mut summary, bar).await
    })
    .await;
    let mut lines = if outcome.is_ok() || summary.companies > 0 {
        describe(&summary, &retraction, "was")
    } else {
        Vec::new()
    };
    lines.append(&mut written.lines);
    let mut row = json!(summary);
    for (name, value) in written.json.as_object().into_iter().flatten() {
        row[name] = value.clone();
    }
    args.format.report(row, printable_lines(&lines))?;
    outcome?;
    ensure!(
        summary.given_up == 0,
        "gave up on {}, which other writers changed during every try; run this again",
        companies(summary.given_up)
    );
    Ok(ExitCode::SUCCESS)
}

fn retraction<'a>(args: &Args, rules: &'a Rules) -> anyhow::Result<Retraction<'a>> {
    let sources = &rules.sources;
    ensure!(
        sources.is_on(),
        "record.sources lists no source, so nothing is remembered that could be taken back"
    );
    let source = sources.named(&text::clean(&args.source)).with_context(|| {
        let known = sources.iter().map(|source| &source.name).join(", ");
        format!("the source must be one of {known}, not {:?}", args.source)
    })?;
    let remembered = rules.table.iter().filter(|field| field.is_remembered());
    let mut known = remembered.map(|field| field.path.as_str()).collect_vec();
    known.extend(rules.extra.as_ref().map(|_| EXTRA.as_str()));
    for name in &args.fields {
        let is_extra = rules.extra.is_some() && name.starts_with(&format!("{EXTRA}."));
        ensure!(
            is_extra || known.contains(&name.as_str()),
            "--field must be one of {}, not {name:?}",
            known.join(", ")
        );
    }
    ensure!(
        source.name != OTHER || !args.fields.is_empty(),
        "`other` holds all that was stored before record.sources, so it needs --field, with one of {}",
        known.join(", ")
    );
    ensure!(
        args.name.is_empty() || args.name.len() == rules.key.len(),
        "give --name once for each of: {}",
        rules.key.join(", ")
    );
    let time = |time: &str| {
        let read = ValueType::Date(rules.calendar.clone()).parse(time);
        read.map_err(|why| anyhow!("--since {why}; write it as 2026-03-01T14:00:00Z or 2026-03-01"))
    };
    let since = args.since.as_deref().map(time).transpose()?;
    let since = since.and_then(|time| time.as_datetime());
    ensure!(
        since <= Some(DateTime::now()),
        "--since is in the future, so nothing has been written since"
    );
    Ok(Retraction {
        rules,
        source,
        fields: args.fields.clone(),
        since,
    })
}

fn companies(count: u64) -> String {
    format!(
        "{count} {}",
        if count == 1 { "company" } else { "companies" }
    )
}

fn describe(summary: &Summary, retraction: &Retraction, verb: &str) -> Vec<String> {
    let source = &retraction.source.name;
    let mut lines = vec![match summary.companies {
        0 => format!("Nothing to take back: nothing that {source} has said matches."),
        count => format!("{source} {verb} taken back from {}", companies(count)),
    }];
    for (name, field) in &summary.fields {
        let (replaced, removed) = (counted(field.replaced, "value"), field.removed);
        let mut line = format!("{name}: {replaced} replaced, {removed} removed");
        if retraction.since.is_some() {
            line += &format!(
                ", {} restored, {} no longer known",
                field.restored, field.unknown
            );
        }
        lines.push(line);
        lines.extend(field.samples.iter().map(|change| format!("    {change}")));
    }
    let removed = &summary.companies_removed;
    if removed.count > 0 {
        let count = companies(removed.count);
        lines.push(format!(
            "{count} moved to the backup, for lack of any other source"
        ));
        let key = |key: &Vec<_>| format!("    {}", key.iter().map(shown).join(", "));
        lines.extend(removed.samples.iter().map(key));
    }
    if summary.not_remembered > 0 {
        let count = companies(summary.not_remembered);
        lines.push(format!(
            "Left alone: {count} for which {source} has sent nothing since it was listed"
        ));
    }
    lines
}
