//! Prints the result of `publish --diff`.

use itertools::Itertools;
use serde_json::{Value, json};

use super::output::{self, Format};
use crate::merge::Rules;
use crate::text::counted;
use crate::tools::publish::{Cases, Changes};

pub fn report(changes: &Changes, rules: &Rules, format: Format) -> anyhow::Result<()> {
    if changes.refused.count > 0 {
        let records = counted(changes.refused.count, "record");
        let samples = changes.refused.samples.join("; ");
        output::note(format_args!(
            "{records} would be refused, such as {samples}"
        ));
    }
    let fields = rules.table.iter().zip(&changes.fields);
    let fields = fields.map(|(field, changes)| {
        let counts = json!({"filled": changes.filled.count, "changed": changes.changed.count});
        (field.path.as_str(), counts)
    });
    let (records, new) = (changes.records, changes.new.count);
    format.report(
        json!({"records": records, "new": new, "fields": fields.collect::<Value>()}),
        describe(changes, rules),
    )
}

fn describe(changes: &Changes, rules: &Rules) -> String {
    let samples = |cases: &Cases, label: &str| {
        let line = |sample: &String| format!("\n  {label:<7} {}", output::printable(sample));
        cases.samples.iter().map(line).join("")
    };
    let mut fields = rules
        .table
        .iter()
        .zip(&changes.fields)
        .map(|(field, changes)| {
            let (filled, changed) = (&changes.filled, &changes.changed);
            let samples = samples(filled, "filled") + &samples(changed, "changed");
            format!(
                "{}: {} filled, {} changed{samples}",
                field.path, filled.count, changed.count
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
