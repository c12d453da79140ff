//! Names, values and list entries that are replaced or removed wherever they appear.

use std::borrow::Cow;
use std::collections::HashMap;
use std::ops::Range;

use anyhow::{Context, anyhow, bail, ensure};
use mongodb::bson::{DateTime, RawArray, RawArrayBuf, RawBson, RawBsonRef};

use super::identity;
use super::rule::distinct;
use super::sources::stored_name;
use super::values::number;
use super::{Field, MAX_KEY_BYTES, NAME, Rules, ValueType};
use crate::text;

const MAX_ROWS: usize = 2_000_000;
const MAX_TEXT_MIB: usize = 128;

/// One row of `record.corrections_file`.
pub struct Correction {
    pub line: u64,
    pub field: String,
    pub from: String,
    /// Blank removes. `None` if the row lacks the cell, which is an error.
    pub to: Option<String>,
}

/// A sorted table over one block of text, so that a row costs only its text and 24 bytes.
/// Chains are followed when it is built.
#[derive(Default)]
pub struct Corrections {
    text: String,
    /// By field, and then by `from`.
    entries: Vec<Entry>,
    /// One for the name, and then one for each row of `Rules::table`.
    sections: Vec<Section>,
    /// The entries that rename a source, by the name of that source's subdocument.
    sources: HashMap<String, usize>,
}

struct Entry {
    section: u32,
    line: u32,
    from: Range<u32>,
    /// Empty if the value is removed. If a chain of renames ends in a removal, this is the last
    /// name before that, which `renamed` needs.
    to: Range<u32>,
}

/// The corrections of one field.
#[derive(Default)]
struct Section {
    name: String,
    entries: Range<usize>,
    value_type: Option<ValueType>,
    is_list: bool,
}

/// The index in `Corrections::sections` for a row of the table, or with `None` for the name.
fn section_of(row: Option<usize>) -> usize {
    row.map_or(0, |row| row + 1)
}

/// The text by which a value is compared. A number matches its digits in the file.
fn clean_form(value: RawBsonRef<'_>) -> Option<Cow<'_, str>> {
    Some(match value {
        RawBsonRef::String(entry) => text::clean(entry),
        RawBsonRef::Int32(number) => number.to_string().into(),
        RawBsonRef::Int64(number) => number.to_string().into(),
        RawBsonRef::Double(number) => number.to_string().into(),
        RawBsonRef::DateTime(time) => time.timestamp_millis().to_string().into(),
        _ => return None,
    })
}

/// `clean_form` of the value that the text gives under this type, so that its spelling does not
/// count.
fn typed_form(value_type: &ValueType, text: &str) -> Result<String, String> {
    let value = value_type.parse(text)?;
    Ok(clean_form(value.as_raw_bson_ref())
        .unwrap_or_default()
        .into())
}

impl Corrections {
    pub fn new(
        rows: impl IntoIterator<Item = anyhow::Result<Correction>>,
        rules: &Rules,
    ) -> anyhow::Result<Self> {
        let mut all = Self::default();
        for (count, correction) in rows.into_iter().enumerate() {
            ensure!(
                count < MAX_ROWS,
                "there can be at most {MAX_ROWS} corrections"
            );
            let correction = correction?;
            let line = correction.line;
            (all.add(correction, rules)).with_context(|| format!("line {line}"))?;
        }
        all.sort(rules)?;
        all.follow_chains()?;
        if rules.sources.is_on() {
            for index in all.sections[section_of(Some(Rules::SOURCE_ROW))]
                .entries
                .clone()
            {
                if !all.entries[index].to.is_empty() {
                    all.sources
                        .insert(stored_name(all.text(&all.entries[index].from)), index);
                }
            }
        }
        Ok(all)
    }

    pub fn count(&self) -> usize {
        self.entries.len()
    }

    /// Each correction's field, `from` and final `to`, whatever the order of the file.
    pub fn rows(&self) -> impl Iterator<Item = (&str, &str, &str)> {
        self.entries.iter().map(|entry| {
            let field = self.sections[entry.section as usize].name.as_str();
            (field, self.text(&entry.from), self.end(entry))
        })
    }

    /// The name under which a company is stored, or `None` if it is blocked.
    pub fn name(&self, name: String) -> Option<String> {
        match self.find_name(&name) {
            Some(index) => self.target(index)?.as_str().map(Into::into),
            None => Some(name),
        }
    }

    /// What becomes of a field's value, or of one entry: `None` if no correction applies, and
    /// `Some(None)` if nothing is left. A replacement has the field's type.
    pub fn value(&self, row: usize, value: RawBsonRef) -> Option<Option<RawBson>> {
        match value {
            RawBsonRef::Array(list) => {
                let list = self.list(row, list)?;
                Some((!list.is_empty()).then(|| list.into()))
            }
            _ => Some(self.target(self.index(Some(row), value)?)),
        }
    }

    /// What clean text is renamed to, ignoring any correction that then removes it.
    pub fn renamed<'a>(&'a self, row: usize, text: &'a str) -> &'a str {
        let to = (self.find(section_of(Some(row)), text))
            .map(|index| self.text(&self.entries[index].to));
        to.filter(|to| !to.is_empty()).unwrap_or(text)
    }

    /// The new name of the source that has a subdocument of this name.
    pub fn renamed_source(&self, subdocument: &str) -> Option<&str> {
        Some(self.text(&self.entries[*self.sources.get(subdocument)?].to))
    }

    /// The corrected list, or `None` if no correction applies to it.
    pub fn list(&self, row: usize, list: &RawArray) -> Option<RawArrayBuf> {
        let section = self.section(section_of(Some(row)))?;
        let entries = || list.into_iter().flatten();
        entries().find_map(|entry| self.index(Some(row), entry))?;
        let corrected = |entry| match self.index(Some(row), entry) {
            Some(index) => self.target(index),
            None => Some(entry.into()),
        };
        let list: RawArrayBuf = entries().filter_map(corrected).collect();
        Some(if section.is_list {
            distinct(list.into_iter().flatten())
        } else {
            list
        })
    }

    /// The index in `rows` of the correction for one value or entry. With no `row`, it is a name.
    pub fn index(&self, row: Option<usize>, value: RawBsonRef) -> Option<usize> {
        let section = section_of(row);
        let typed = match (&self.section(section)?.value_type, value) {
            (Some(value_type), RawBsonRef::String(text)) => typed_form(value_type, text).ok(),
            _ => None,
        };
        let form = typed.map(Cow::from).or_else(|| clean_form(value))?;
        self.find_clean(section, &form)
    }

    /// The width of its brackets does not keep a name from matching.
    pub fn find_name(&self, name: &str) -> Option<usize> {
        let section = section_of(None);
        self.section(section)?;
        self.find_clean(section, name).or_else(|| {
            name.chars().find_map(identity::widths)?;
            let spellings = identity::spellings(name)?;
            spellings
                .iter()
                .find_map(|other| self.find_clean(section, other))
        })
    }

    /// A no-break space or a byte order mark inside `text` does not keep it from matching.
    fn find_clean(&self, section: usize, text: &str) -> Option<usize> {
        self.section(section)?;
        self.find(section, text)
            .or_else(|| match text::clean_name(text) {
                Cow::Owned(plain) => self.find(section, &plain),
                Cow::Borrowed(_) => None,
            })
    }

    fn section(&self, index: usize) -> Option<&Section> {
        self.sections.get(index).filter(|s| !s.entries.is_empty())
    }

    fn text(&self, range: &Range<u32>) -> &str {
        &self.text[range.start as usize..range.end as usize]
    }

    fn find(&self, section: usize, from: &str) -> Option<usize> {
        let indexes = self.section(section)?.entries.clone();
        let found =
            self.entries[indexes.clone()].binary_search_by(|e| self.text(&e.from).cmp(from));
        Some(indexes.start + found.ok()?)
    }

    /// The text at the end of an entry's chain, which is empty for a removal.
    fn end(&self, entry: &Entry) -> &str {
        let to = self.text(&entry.to);
        self.find(entry.section as usize, to).map_or(to, |_| "")
    }

    /// The value that an entry gives, in its field's type. `None` for a removal.
    fn target(&self, index: usize) -> Option<RawBson> {
        let entry = &self.entries[index];
        let to = Some(self.end(entry)).filter(|to| !to.is_empty())?;
        match self.sections[entry.section as usize].value_type {
            None => Some(to.into()),
            Some(ValueType::Date(_)) => Some(DateTime::from_millis(to.parse().ok()?).into()),
            Some(ValueType::Number(_)) => {
                number::plain(to).or(to.parse().ok().map(RawBson::Double))
            }
        }
    }

    fn add(&mut self, correction: Correction, rules: &Rules) -> anyhow::Result<()> {
        let name = &*text::clean_name(&correction.field);
        let has_rule = |field: &Field| field.path.as_str() == name;
        let row = rules.table.iter().position(has_rule);
        ensure!(
            name == NAME || row.is_some(),
            "the field must be name, abbs, source or one with a rule in record.merge, such as \
             newest or union, not {name:?}"
        );
        // Such a row may be an unfinished rename, which must not block or remove.
        let to = correction.to.as_deref().context(
            "the correction has no cell for `to`; to block or remove, end the row with a comma",
        )?;
        ensure!(
            !text::is_spreadsheet_error(&text::clean(to)),
            "`to` is {to}, a formula's error and no value"
        );
        let (from, to) = match row {
            Some(row) => cells_of_field(&correction.from, to, &rules.table[row], rules)?,
            None => cells_of_name(&correction.from, to, rules)?,
        };
        ensure!(!from.is_empty(), "`from` is blank");
        if from == to {
            return Ok(());
        }
        ensure!(
            self.text.len() + from.len() + to.len() <= MAX_TEXT_MIB << 20,
            "the corrections can hold at most {MAX_TEXT_MIB} MiB of text"
        );
        let line = u32::try_from(correction.line)?;
        let [from, to] = [from, to].map(|cell| {
            let start = self.text.len() as u32;
            self.text.push_str(&cell);
            start..self.text.len() as u32
        });
        self.entries.push(Entry {
            section: section_of(row) as u32,
            line,
            from,
            to,
        });
        Ok(())
    }

    /// Sorts the entries into their sections. Drops repeated rows, and fails on rows that
    /// contradict each other.
    fn sort(&mut self, rules: &Rules) -> anyhow::Result<()> {
        let mut entries = std::mem::take(&mut self.entries);
        let key = |entry: &Entry| (entry.section, self.text(&entry.from));
        entries.sort_unstable_by_key(|entry| (key(entry), entry.line));
        for pair in entries.windows(2) {
            let (first, second) = (&pair[0], &pair[1]);
            ensure!(
                key(first) != key(second) || self.text(&first.to) == self.text(&second.to),
                "line {}: {:?} already has another target on line {}",
                second.line,
                self.text(&second.from),
                first.line
            );
        }
        entries.dedup_by_key(|entry| key(entry));

        let start =
            |index: usize| entries.partition_point(|entry| (entry.section as usize) < index);
        let fields = std::iter::once(None).chain(rules.table.iter().map(Some));
        let section = |(index, field): (usize, Option<&Field>)| Section {
            name: field.map_or(NAME, |field| field.path.as_str()).into(),
            entries: start(index)..start(index + 1),
            value_type: field.and_then(|field| field.value_type.clone()),
            is_list: field.is_some_and(Field::is_list),
        };
        self.sections = fields.enumerate().map(section).collect();
        self.entries = entries;
        Ok(())
    }

    /// Points each entry at the last value of its chain. No entry is followed twice.
    fn follow_chains(&mut self) -> anyhow::Result<()> {
        let mut is_on_chain = vec![false; self.entries.len()];
        for start in 0..self.entries.len() {
            let (mut chain, mut index) = (Vec::new(), start);
            loop {
                let entry = &self.entries[index];
                let next = self.find(entry.section as usize, self.text(&entry.to));
                let Some(next) = next.filter(|next| !self.entries[*next].to.is_empty()) else {
                    break;
                };
                if std::mem::replace(&mut is_on_chain[index], true) {
                    let from = self.text(&entry.from);
                    bail!(
                        "line {}: {from:?} leads back to itself, in a cycle",
                        entry.line
                    );
                }
                chain.push(std::mem::replace(&mut index, next));
            }
            for earlier in chain {
                self.entries[earlier].to = self.entries[index].to.clone();
            }
        }
        Ok(())
    }
}

fn cells_of_name(from: &str, to: &str, rules: &Rules) -> anyhow::Result<(String, String)> {
    let to = rules.clean_key_part(&text::clean_name(to));
    ensure!(
        to.len() <= MAX_KEY_BYTES && !to.contains('\0'),
        "a name must be at most {MAX_KEY_BYTES} bytes, with no NUL character"
    );
    ensure!(
        to.is_empty() || !rules.is_absent(&to, None),
        "{to:?} is in record.absent, so it cannot be a name"
    );
    let from = cell_for_from(&rules.clean_key_part(from), &to);
    Ok((from, to))
}

/// A row whose only purpose is to replace a no-break space must keep it.
fn cell_for_from(from: &str, to: &str) -> String {
    match text::clean_name(from) {
        plain if plain == to => text::clean(from).into_owned(),
        plain => plain.into_owned(),
    }
}

fn cells_of_field(
    from: &str,
    to: &str,
    field: &Field,
    rules: &Rules,
) -> anyhow::Result<(String, String)> {
    let to = text::clean_name(to);
    let from = cell_for_from(from, &to);
    let to = Some(to).filter(|to| !rules.is_absent(to, field.value_type.as_ref()));
    let Some(value_type) = &field.value_type else {
        return Ok((from, to.unwrap_or_default().into()));
    };
    let to = to.map(|to| typed_form(value_type, &to)).transpose();
    let to = to.map_err(|why| anyhow!("`to` {why}"))?.unwrap_or_default();
    Ok((typed_form(value_type, &from).unwrap_or(from), to))
}
