//! Tells whether two replicas clean and merge records by the same rules.
//!
//! It is taken from the validated rules, so the order and the spelling of settings do not count.
//! The patterns below have no `..`, so that a new setting does not compile until it is added here.

use itertools::Itertools;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::{Field, RecordSettings, Rules, SOURCE, ValueType};

impl Rules {
    /// Sixteen hexadecimal digits.
    pub fn fingerprint(&self) -> String {
        let Self {
            key,
            key_names: _,
            identifiers,
            table,
            parents: _,
            extra,
            prefer,
            history,
            sources,
            timestamps,
            corrections: _,
            fold_width,
            fallback_encoding,
            calendar,
            thousands_separator,
            absent,
        } = self;
        let fields = table.iter().sorted_by_key(|field| field.path.as_str());
        let (timezone, date_formats) = calendar.settings();
        let settings = json!({
            "key": key,
            "identifiers": identifiers.iter().map(|row| table[*row].path.as_str()).sorted().collect_vec(),
            "fields": fields.map(describe).collect_vec(),
            "sources": sources.iter().map(|source| &source.name).collect_vec(),
            "extra": extra.is_some(),
            "prefer": prefer,
            "history": history,
            "timestamps": timestamps,
            "corrections": self.digests_of_corrections(),
            "fold_width": fold_width,
            "fallback_encoding": fallback_encoding.map(|encoding| encoding.name()),
            "timezone": timezone,
            "date_formats": date_formats.iter().sorted().dedup().collect_vec(),
            "thousands_separator": thousands_separator,
            "absent": absent.as_ref().map(|marks| marks.iter().sorted().dedup().collect_vec()),
        });
        short(Sha256::new_with_prefix(settings.to_string()))
    }

    pub fn are_defaults(&self) -> bool {
        let defaults = RecordSettings::default().validate();
        defaults.is_ok_and(|defaults| defaults.fingerprint() == self.fingerprint())
    }

    /// A digest for each field, sorted by name, so that the order of `record.merge` does not count.
    fn digests_of_corrections(&self) -> Vec<(&str, String)> {
        let mut digests = Vec::new();
        for (field, rows) in &self.corrections.rows().chunk_by(|(field, ..)| *field) {
            let mut hash = Sha256::new();
            for (_, from, to) in rows {
                // A source that is renamed and then removed still speaks under its new name.
                let source = match field {
                    SOURCE => self.corrections.renamed(Self::SOURCE_ROW, from),
                    _ => "",
                };
                for text in [from, to, source] {
                    hash.update((text.len() as u64).to_le_bytes());
                    hash.update(text);
                }
            }
            digests.push((field, short(hash)));
        }
        digests.sort();
        digests
    }
}

fn describe(field: &Field) -> Value {
    let Field {
        row: _,
        path,
        rule,
        stamp: _,
        value_type,
        ignores_empty,
        split,
        extract,
        pattern,
        skips_invalid,
        prefer,
    } = field;
    json!({
        "path": path.as_str(),
        "rule": rule.name(),
        "type": value_type.as_ref().map(ValueType::name),
        "ignores_empty": ignores_empty,
        "split": split.iter().sorted().dedup().collect_vec(),
        "extract": extract.as_ref().map(|extract| extract.as_str()),
        "pattern": pattern.as_ref().map(|pattern| pattern.as_str()),
        "skips_invalid": skips_invalid,
        "prefer": prefer,
    })
}

fn short(hash: Sha256) -> String {
    let bytes = hash.finalize().into_iter().take(8);
    bytes.map(|byte| format!("{byte:02x}")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::merge::{Correction, Corrections};

    fn of(settings: &Value, corrections: &[[&str; 3]]) -> String {
        let settings: RecordSettings = serde_json::from_value(settings.clone()).unwrap();
        let mut rules = settings.validate().unwrap();
        let rows = corrections
            .iter()
            .zip(2..)
            .map(|([field, from, to], line)| {
                let (field, from, to) = (field.to_string(), from.to_string(), Some(to.to_string()));
                Ok(Correction {
                    line,
                    field,
                    from,
                    to,
                })
            });
        rules.corrections = Corrections::new(rows, &rules).unwrap().into();
        rules.fingerprint()
    }

    #[test]
    fn every_setting_but_fields_changes_it() {
        let city = |option: &str, value: Value| json!({"sources": ["a", "b"], "merge": {"city": {"rule": "newest", option: value}}});
        let variants = [
            json!({}),
            json!({"key": ["name", "region"]}),
            json!({"merge": {"abbs": "union"}}),
            json!({"sources": ["a", "b"]}),
            json!({"sources": ["b", "a"]}),
            json!({"extra": false}),
            json!({"sources": ["a", "b"], "prefer": ["a"]}),
            json!({"sources": ["a", "b"], "history": 1}),
            json!({"merge": {"v": "union"}}),
            json!({"merge": {"v": "union"}, "identifiers": ["v"]}),
            json!({"merge": {"v": {"rule": "union", "split": ";"}}}),
            city("extract", json!("(a)")),
            city("type", json!("day")),
            json!({"timestamps": true}),
            json!({"fold_width": true}),
            json!({"fallback_encoding": "gbk"}),
            json!({"timezone": "UTC"}),
            json!({"timezone": "Asia/Shanghai"}),
            json!({"absent": ["-"]}),
            json!({"date_formats": ["%d/%m/%Y"]}),
            json!({"thousands_separator": ","}),
            json!({"on_invalid": "skip"}),
            city("rule", json!("newest")),
            city("rule", json!("first")),
            city("type", json!("date")),
            city("empty", json!("ignore")),
            city("pattern", json!("a")),
            city("on_invalid", json!("skip")),
            city("prefer", json!(["a", "b"])),
            city("prefer", json!(["b", "a"])),
        ];
        for [a, b] in variants.iter().array_combinations() {
            assert_ne!(of(a, &[]), of(b, &[]), "{a} and {b}");
        }

        // The error for an unknown setting lists the known ones.
        let error = serde_json::from_value::<RecordSettings>(json!({"unknown": 1})).err();
        let error = error.unwrap().to_string();
        let known = error.split('`').skip(3).step_by(2);
        let untried = known.filter(|name| variants.iter().all(|v| v.get(name).is_none()));
        assert_eq!(untried.collect_vec(), ["fields", "corrections_file"]);
    }

    #[test]
    fn each_correction_changes_it() {
        let files: [&[[&str; 3]]; 8] = [
            &[],
            &[["name", "a", "bc"]],
            &[["name", "ab", "c"]],
            &[["name", "a", ""]],
            &[["abbs", "a", "bc"]],
            &[["name", "a", "bc"], ["name", "d", "bc"]],
            &[["source", "a", "b"], ["source", "b", ""]],
            &[["source", "a", ""], ["source", "b", ""]],
        ];
        assert!(files.iter().map(|rows| of(&json!({}), rows)).all_unique());
    }

    #[test]
    fn order_and_spelling_do_not_change_it() {
        let one = json!({
            "absent": ["-", "N/A"], "fallback_encoding": "gbk",
            "merge": {"abbs": "union", "city": "newest", "hq.zip": "first"},
        });
        let other = json!({
            "merge": {"hq": {"zip": {"rule": "first"}}, "abbs": "union", "city": "newest"},
            "absent": ["N/A", " - "], "fallback_encoding": "GB2312",
            "on_invalid": "reject", "fields": {"name": "title"}, "corrections_file": "other.csv",
        });
        let mut rows = vec![
            ["city", "a", "b"],
            ["hq.zip", "1", "2"],
            ["name", "x", "y"],
            ["name", "w", "y"],
        ];
        let expected = of(&one, &rows);
        rows.reverse();
        rows.push(["name", " x", "y "]);
        assert_eq!(of(&other, &rows), expected);
    }
}
