//! Which company a record is about, where its key alone does not say: a name can be stored with
//! brackets of another width, and a record with no name goes by an identifier.

use std::collections::HashMap;

use anyhow::Context;
use itertools::Itertools;
use mongodb::bson::RawBsonRef;

use super::document::{View, entries};
use super::{Field, Key, MAX_KEY_BYTES, Reason, Record, Rejection, Rules};
use crate::text;

/// Each in its half and its full width.
pub const BRACKETS: [[char; 2]; 2] = [['(', '（'], [')', '）']];
/// Each further bracket doubles a name's spellings.
const MAX_LISTED_BRACKETS: usize = 4;
/// A lookup gives at most so many companies for an identifier, if further parts of the key may
/// tell them apart.
pub const MAX_HOLDERS: usize = 20;

/// Something by which companies are looked up.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Lookup {
    /// A key with half-width brackets, which stands for all its spellings.
    Spellings(Key),
    /// A row of the table, and a value as text.
    Identifier(usize, String),
}

/// The keys of the companies that each lookup has found.
pub type Found = HashMap<Lookup, Vec<Key>>;

pub fn rows(names: &[String], table: &[Field]) -> anyhow::Result<Vec<usize>> {
    let row = |name: &String| {
        let is_named = |field: &&Field| field.is_remembered() && field.path.as_str() == name;
        let field = table.iter().find(is_named);
        let why = || format!("record.identifiers: {name:?} must be a field of record.merge");
        Ok(field.with_context(why)?.row)
    };
    names.iter().unique().map(row).collect()
}

/// The widths of a bracket. `None` for any other character.
pub fn widths(character: char) -> Option<[char; 2]> {
    BRACKETS.into_iter().find(|pair| pair.contains(&character))
}

/// The key with half-width brackets in its name.
pub fn folded(key: &Key, rules: &Rules) -> Key {
    let index = rules.name_index();
    if !key
        .get(index)
        .is_some_and(|name| name.contains(['（', '）']))
    {
        return key.clone();
    }
    let mut parts = key.to_vec();
    parts[index] = key[index].replace('（', "(").replace('）', ")");
    parts.into()
}

/// The name with each mix of widths. `None` if those are too many to list.
pub fn spellings(name: &str) -> Option<Vec<String>> {
    if name.chars().filter_map(widths).count() > MAX_LISTED_BRACKETS {
        return None;
    }
    let mut all = vec![String::new()];
    for character in name.chars() {
        match widths(character) {
            Some(pair) => {
                let both = all.iter().cartesian_product(pair);
                all = both
                    .map(|(start, bracket)| format!("{start}{bracket}"))
                    .collect();
            }
            None => all.iter_mut().for_each(|start| start.push(character)),
        }
    }
    Some(all)
}

/// For a key that may be stored in another spelling. Under `record.fold_width` all have one.
pub fn of_name(key: &Key, rules: &Rules) -> Option<Lookup> {
    let name = key.get(rules.name_index())?;
    let has_others = !rules.fold_width && name.contains(['(', ')', '（', '）']);
    has_others.then(|| Lookup::Spellings(folded(key, rules)))
}

/// A value, or each entry of a list, as text. Only text and whole numbers identify.
pub fn texts(value: RawBsonRef<'_>) -> impl Iterator<Item = String> {
    entries(value)
        .chain([value])
        .filter_map(|entry| match entry {
            RawBsonRef::String(text) if text.len() <= MAX_KEY_BYTES => Some(text.into()),
            RawBsonRef::Int32(number) => Some(number.to_string()),
            RawBsonRef::Int64(number) => Some(number.to_string()),
            RawBsonRef::Double(number) if number.fract() == 0.0 => Some(number.to_string()),
            _ => None,
        })
}

/// Whether the company has the value of an identifier's lookup.
pub fn holds(company: &View, lookup: &Lookup, rules: &Rules) -> bool {
    let Lookup::Identifier(row, wanted) = lookup else {
        return false;
    };
    let stored = rules.table[*row].value(company);
    stored.into_iter().flat_map(texts).contains(wanted)
}

impl Record {
    pub fn identifiers<'a>(&'a self, rules: &'a Rules) -> impl Iterator<Item = Lookup> + use<'a> {
        rules.identifiers.iter().flat_map(|&row| {
            let values = self.value(row).into_iter().flat_map(texts);
            values.map(move |value| Lookup::Identifier(row, value))
        })
    }

    /// What must be looked up before its key is known. For most records, nothing.
    pub fn lookups(&self, rules: &Rules) -> Vec<Lookup> {
        if self.lacks_name {
            return self.identifiers(rules).collect();
        }
        Vec::from_iter(of_name(&self.key, rules))
    }

    /// The key to store it under, given what its `lookups` have found.
    pub fn company(
        &self,
        lookups: &[Lookup],
        found: &Found,
        rules: &Rules,
    ) -> Result<Key, Rejection> {
        let of_each = || lookups.iter().filter_map(|lookup| found.get(lookup));
        if !self.lacks_name {
            let stored = || of_each().flatten();
            let own = stored().find(|key| **key == self.key);
            return Ok(own.or(stored().min()).unwrap_or(&self.key).clone());
        }
        let fits = |key: &&Key| {
            let mut parts = self.key.iter().zip(key.iter());
            parts.all(|(sent, stored)| sent.is_empty() || sent == stored)
        };
        let is_cut = of_each().any(|keys| keys.len() >= MAX_HOLDERS);
        match of_each().flatten().filter(fits).unique().at_most_one() {
            Ok(Some(key)) if !is_cut => Ok(key.clone()),
            Ok(None) if !is_cut => Err(self.unmatched("no company has", rules)),
            _ => Err(self
                .unmatched("several companies have", rules)
                .naming(of_each().flatten())),
        }
    }

    pub fn unmatched(&self, who_has: &str, rules: &Rules) -> Rejection {
        let describe = |lookup| match lookup {
            Lookup::Identifier(row, value) => Some(format!(
                "`{}` {:?}",
                rules.table[row].path,
                text::excerpt(&value, 60)
            )),
            Lookup::Spellings(_) => None,
        };
        let values = self
            .identifiers(rules)
            .filter_map(describe)
            .take(3)
            .join(" or ");
        Reason::Unmatched.because(format!("the record has no name, and {who_has} {values}"))
    }
}

impl Rejection {
    fn naming<'k>(mut self, companies: impl Iterator<Item = &'k Key>) -> Self {
        let name = |key: &Key| format!("{:?}", text::excerpt(&key.join(", "), 200));
        self.detail += &format!(
            ": {}",
            companies.unique().take(5).sorted().map(name).join(", ")
        );
        self
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::merge::tests::rules;

    fn key(parts: &[&str]) -> Key {
        parts.iter().map(ToString::to_string).collect()
    }

    #[test]
    fn a_name_has_a_spelling_for_each_mix_of_widths() {
        assert_eq!(
            spellings("a（b)").unwrap(),
            ["a(b)", "a(b）", "a（b)", "a（b）"]
        );
        assert_eq!(spellings("a").unwrap(), ["a"]);
        assert_eq!(spellings("(a)(b)(c)"), None);
    }

    #[test]
    fn the_parts_of_the_key_that_a_record_has_tell_companies_apart() {
        let rules = &rules(
            json!({"key": ["name", "region"], "identifiers": ["code"], "merge": {"code": "newest"}}),
        );
        let holders = vec![key(&["a", "north"]), key(&["b", "south"])];
        let found = Found::from([(Lookup::Identifier(2, "7".into()), holders)]);
        let company = |region| {
            let mut record = Record {
                key: key(&["", region]),
                lacks_name: true,
                ..Record::default()
            };
            record.set(2, 7.into());
            record
                .company(&record.lookups(rules), &found, rules)
                .map_err(|why| why.detail)
        };
        assert_eq!(company("south"), Ok(key(&["b", "south"])));
        assert!(
            company("east")
                .unwrap_err()
                .ends_with("no company has `code` \"7\"")
        );
        assert!(
            company("")
                .unwrap_err()
                .ends_with(r#""a, north", "b, south""#)
        );
    }
}
