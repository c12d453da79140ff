//! Made-up files in the shapes of real exports. `expected.jsonl` has a row for each run.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use crate::support::{assert_mentions, dry_run_file, dry_run_with, fixture};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Case {
    file: String,
    settings: BTreeMap<String, String>,
    options: Vec<String>,
    /// With none, the run fails.
    records: Vec<Value>,
    /// On standard error.
    mentions: String,
}

#[test]
fn every_case_gives_its_stated_result() {
    for case in serde_json::Deserializer::from_slice(&fixture("expected.jsonl")).into_iter() {
        let case: Case = case.unwrap();
        let settings: Vec<_> = case.settings.iter().map(|(k, v)| (&**k, &**v)).collect();
        let options: Vec<_> = case.options.iter().map(String::as_str).collect();
        let output = dry_run_with(&settings, fixture(&case.file), &options);
        assert_eq!(output.rows(), case.records, "{}: {output:?}", case.file);
        assert_mentions(&output.stderr, &[&case.mentions]);
        output.exits(case.records.is_empty().into());
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct ValueCase {
    file: String,
    /// The settings file.
    settings: String,
    options: Vec<String>,
    records: Vec<Value>,
    /// By default, 0 with records and 1 without.
    exit: Option<i32>,
    mentions: String,
}

#[test]
fn values_as_sites_write_them_give_their_stated_results() {
    let cases = fixture("values/expected.jsonl");
    for case in serde_json::Deserializer::from_slice(&cases).into_iter() {
        let case: ValueCase = case.unwrap();
        let options: Vec<_> = case.options.iter().map(String::as_str).collect();
        let output = dry_run_file(&case.settings, &case.file, &options);
        assert_eq!(output.rows(), case.records, "{}: {output:?}", case.file);
        assert_mentions(&output.stderr, &[&case.mentions]);
        output.exits(case.exit.unwrap_or(case.records.is_empty().into()));
    }
}
