//! Prints the result of `publish --diff`.

use itertools::Itertools;
use serde_json::{Value, json};

use super::output::{self, Format};
use crate::merge::Rules;
use crate::merge::extra::EXTRA;
use crate::text::counted;
use crate::tools::publish::{Cases, Changes, FieldChanges};

pub fn report(changes: &Changes, rules: &Rules, format: Format) -> anyhow::Result<()> {
    if changes.refused.count > 0 {
        let records = counted(changes.refused.count, "record");
        let samples = changes.refused.samples.join("; ");
        output::note(format_args!(
            "{records} would be refused, such as {samples}"
        ));
    }
    if changes.unmatched.count > 0 {
        let records = counted(changes.unmatched.count, "record");
        let samples = changes.unmatched.samples.join("; ");
        output::note(format_args!(
            "{records} would be unmatched, such as: {samples}"
        ));
    }
    let fields = fields(changes, rules).map(|(name, changes)| {
        let counts = json!({"filled": changes.filled.count, "changed": changes.changed.count});
        (name, counts)
    });
    let (records, new) = (changes.records, changes.new.count);
    let mut row = json!({"records": records, "new": new, "fields": fields.collect::<Value>()});
    if !rules.identifiers.is_empty() {
        row["unmatched"] = changes.unmatched.count.into();
    }
    format.report(row, describe(changes, rules))
}

/// The table's fields, and `extra` if anything would happen to it.
fn fields<'a>(
    changes: &'a Changes,
    rules: &'a Rules,
) -> impl Iterator<Item = (&'a str, &'a FieldChanges)> {
    let has_extra = changes
        .fields
        .last()
        .is_some_and(|extra| extra.filled.count + extra.changed.count > 0);
    let names = rules.table.iter().map(|field| field.path.as_str());
    names
        .chain(has_extra.then_some(EXTRA.as_str()))
        .zip(&changes.fields)
}

fn describe(changes: &Changes, rules: &Rules) -> String {
    let samples = |cases: &Cases, label: &str| {
        let line = |sample: &String| format!("\n  {label:<7} {}", output::printable(sample));
        cases.samples.iter().map(line).join("")
    };
    let mut fields = fields(changes, rules).map(|(name, changes)| {
        let (filled, changed) = (&changes.filled, &changes.changed);
        let samples = samples(filled, "filled") + &samples(changed, "changed");
        format!(
            "{name}: {} filled, {} changed{samples}",
            filled.count, changed.count
        )
    });
    format!(
        "{}, of which {} for companies that are not stored{}\n{}",
        counted(changes.records, "record"),
        changes.new.count,
        samples(&changes.new, "new"),
        fields.join("\n")
    )
}
