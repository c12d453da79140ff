//! Reads the whole collection and finds what needs fixing. Changes nothing.

use std::pin::pin;

use futures_util::TryStreamExt;
use itertools::Itertools;
use mongodb::bson::doc;
use serde_json::json;

use super::examine::{examine, mark_corrections};
use super::report::Summary;
use super::sorter::{Entry, Sorter};
use super::unique::DEFERRED;
use crate::merge::identity;
use crate::store::Store;
use crate::text::counted;
use crate::tools::repair::{Progress, scan, shown};

/// The report, and an entry for each document.
pub async fn survey(
    store: &Store,
    progress: &mut impl Progress,
) -> anyhow::Result<(Summary, Sorter)> {
    let rules = &store.rules;
    progress.begin("reading", Some(store.count().await?));
    let names = rules
        .top_level_names()
        .chain([DEFERRED])
        .map(ToString::to_string);
    let mut documents = pin!(scan::projected(store, doc! {}, names).await?);

    let (mut report, mut entries) = (Summary::default(), Sorter::default());
    let mut has_matched = vec![false; rules.corrections.count()];
    while let Some((document, bytes)) = documents.try_next().await? {
        let (key, is_clean) = examine(&document, rules, &mut report);
        if !is_clean {
            mark_corrections(&document, rules, &mut has_matched);
        }
        let folded = identity::folded(&key, rules);
        entries.push(Entry {
            spelling: Some(key).filter(|key| *key != folded),
            key: folded,
            age: report.documents as i64,
            id: scan::id_of(&document)?,
            bytes,
            is_clean,
        })?;
        report.documents += 1;
        progress.advance(1);
    }

    let corrections = rules.corrections.rows().zip(has_matched);
    for ((field, from, to), _) in corrections.filter(|(_, has_matched)| !has_matched) {
        report.unmatched_corrections.add(|| {
            let line = format!("{field}: {}", shown(&from.into()));
            (json!({"field": field, "from": from, "to": to}), line)
        });
    }
    entries.sorted()?.process_results(|entries| {
        for (count, key) in entries.map(|entry| entry.key).dedup_with_count() {
            if count > 1 && !key.is_empty() {
                report.duplicate_groups.add(|| {
                    let company = key.iter().map(|part| shown(&json!(part))).join(", ");
                    let line = format!("{company}  {}", counted(count as u64, "document"));
                    (json!({"key": key, "documents": count}), line)
                });
                report.surplus_documents += count as u64 - 1;
            }
        }
    })?;
    Ok((report, entries))
}
