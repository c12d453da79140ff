//! From a JSON object to a clean record.

use std::borrow::Cow;

use mongodb::bson::{DateTime, RawBson};

use super::json::{HALF_SURROGATE, HUGE_INTEGER};
use super::mapping::Mapping;
use super::path::{KEY, Keyed};
use super::tally::{Presence, Tally};
use super::value::{FieldReader, is_absent, wrong_type};
use super::{Json, extra, time, unset};
use crate::merge::Reason::{Invalid, TooLarge};
use crate::merge::document::entries;
use crate::merge::rule::distinct;
use crate::merge::sources::SourceSet;
use crate::merge::{Key, MAX_KEY_BYTES, NAME, Record, Rejection, Rules, Update, ValueType};
use crate::text;

/// A value outside the records is copied into each, which could multiply a message's size.
const MAX_COPIED_MIB: usize = 16;

/// Looks up a path that starts with `@` in the delivery's metadata. It gets the path without `@`.
pub type Metadata<'a> = &'a dyn Fn(&str) -> Option<Json>;

/// The path at which a field was found, and its value.
type Found<'a> = (&'a str, Cow<'a, Json>);

/// Reads the records of one message, and keeps a tally of their fields.
pub struct RecordReader<'a> {
    rules: &'a Rules,
    mapping: &'a Mapping,
    /// The values of the paths that start with `@`, which are the same for every record.
    outside: Vec<(&'a str, Json)>,
    reads_key: bool,
    copied_bytes: usize,
    /// The index in the tally of the field that caused a rejection.
    at_fault: Option<(usize, Presence)>,
    pub tally: Tally,
}

impl<'a> RecordReader<'a> {
    pub fn new(rules: &'a Rules, mapping: &'a Mapping, metadata: Metadata) -> Self {
        let look_up = |path: &'a String| Some((path.as_str(), metadata(path.strip_prefix('@')?)?));
        Self {
            rules,
            mapping,
            outside: mapping.all().flatten().filter_map(look_up).collect(),
            reads_key: mapping.root.is_some() && mapping.all().flatten().any(|path| path == KEY),
            copied_bytes: 0,
            at_fault: None,
            tally: Tally::new(mapping),
        }
    }

    /// Gives `@key` its value for the next record.
    pub fn set_key(&mut self, key: Option<&str>) {
        if self.reads_key {
            self.outside.retain(|(path, _)| *path != KEY);
            self.outside.extend(key.map(|key| (KEY, key.into())));
        }
    }

    /// `None` for a record whose name the corrections block. `on_drop` gets the name of each field
    /// that is not kept.
    pub fn read(
        &mut self,
        object: &Json,
        on_drop: &mut dyn FnMut(&str),
    ) -> Result<Option<Record>, Rejection> {
        let read = self.record(object, on_drop);
        // Nothing of a rejected message is stored, so only the field at fault is counted.
        if read.is_err() {
            self.tally = Tally::new(self.mapping);
            if let Some((field_index, presence)) = self.at_fault {
                self.tally.count(field_index, presence);
            }
        }
        read
    }

    fn record(
        &mut self,
        object: &Json,
        on_drop: &mut dyn FnMut(&str),
    ) -> Result<Option<Record>, Rejection> {
        let (rules, mapping) = (self.rules, self.mapping);
        if !matches!(object, Json::Object(_)) {
            return Err(wrong_type("a record", "a JSON object", object));
        }
        let lacks_name = self.lacks_name(object)?;
        let key = if lacks_name {
            self.partial_key(object)?
        } else {
            self.key(object)?
        };
        let Some(key) = key else {
            return Ok(None);
        };
        let mut record = Record {
            key,
            lacks_name,
            observed_at: self.observed_at(object)?,
            arrival: None,
            updates: Vec::with_capacity(2),
            extra: Vec::new(),
            sources: SourceSet::default(),
            identifier_count: 0,
        };
        for row in 0..rules.table.len() {
            let update = self.update(object, row)?;
            record.updates.extend(update);
        }
        record.extra = extra::collect(object, rules, mapping, on_drop);
        unset::read(object, &mut record, rules)?;
        record.add_sources(&mapping.sources);
        record.find_sources(rules);
        record.identifier_count = record.identifiers(rules).count();
        if lacks_name && record.identifier_count == 0 {
            let (field_index, identifiers) = (rules.name_index(), rules.identifiers.iter());
            let paths = identifiers.flat_map(|row| &mapping.table[*row]);
            let paths: Vec<_> = mapping.key[field_index]
                .iter()
                .chain(paths)
                .cloned()
                .collect();
            return Err(self.blame(field_index, Presence::Absent, missing(&paths, object)));
        }
        self.tally.records += 1;
        Ok(Some(record))
    }

    /// Whether the record must go by an identifier.
    fn lacks_name(&mut self, object: &Json) -> Result<bool, Rejection> {
        if self.rules.identifiers.is_empty() {
            return Ok(false);
        }
        let field_index = self.rules.name_index();
        let name = self.find(object, field_index, &self.mapping.key[field_index], None)?;
        Ok(name.is_none_or(|(_, name)| {
            is_absent(&name, None, self.rules) || name.entries().is_empty()
        }))
    }

    /// The parts that the record lacks are empty.
    fn partial_key(&mut self, object: &Json) -> Result<Option<Key>, Rejection> {
        let mut parts = Vec::new();
        for (field_index, paths) in self.mapping.key.iter().enumerate() {
            let found = self.find(object, field_index, paths, None)?;
            let is_name = field_index == self.rules.name_index();
            match found.filter(|(_, value)| !is_name && !is_absent(value, None, self.rules)) {
                Some((path, value)) => {
                    parts.push(key_part(path, &value, &mut 0, self.rules)?);
                    self.tally.count(field_index, Presence::Present);
                }
                None => {
                    parts.push(String::new());
                    self.tally.count(field_index, Presence::Absent);
                }
            }
        }
        Ok(Some(parts.into()))
    }

    fn key(&mut self, object: &Json) -> Result<Option<Key>, Rejection> {
        let mut parts = Vec::with_capacity(self.mapping.key.len());
        for (field_index, paths) in self.mapping.key.iter().enumerate() {
            let Some(found) = self.find(object, field_index, paths, None)? else {
                return Err(self.blame(field_index, Presence::Absent, missing(paths, object)));
            };
            parts.push(found);
        }
        let mut read = 0;
        let each = parts.iter().map(|(path, value)| (*path, &**value));
        let key = key(each.inspect(|_| read += 1), self.rules).map_err(|why| {
            let presence = if is_absent(&parts[read - 1].1, None, self.rules) {
                Presence::Absent
            } else {
                Presence::Invalid
            };
            self.blame(read - 1, presence, why)
        })?;
        for field_index in (0..parts.len()).filter(|_| key.is_some()) {
            self.tally.count(field_index, Presence::Present);
        }
        Ok(key)
    }

    fn observed_at(&mut self, object: &Json) -> Result<Option<DateTime>, Rejection> {
        if !self.rules.reads_observed_at() {
            return Ok(None);
        }
        let field_index = self.tally.fields.len() - 1;
        let found = self.find(object, field_index, &self.mapping.observed_at, None)?;
        let found = found.filter(|(_, time)| !is_absent(time, None, self.rules));
        let time = found.map(|(path, time)| stamp(path, &time, self.rules));
        (time.transpose()).map_err(|why| self.blame(field_index, Presence::Invalid, why))
    }

    fn update(&mut self, object: &Json, row: usize) -> Result<Option<Update>, Rejection> {
        let (rules, field_index) = (self.rules, self.mapping.key.len() + row);
        let (field, paths) = (&rules.table[row], &self.mapping.table[row]);
        let value_type = field.value_type.as_ref();
        let (mut value, mut skipped) = (None, None);
        let alternatives = if field.rule.takes_list() {
            1
        } else {
            usize::MAX
        };
        for paths in paths.chunks(alternatives) {
            let found = self.find(object, field_index, paths, value_type)?;
            if let Some((path, found)) = found.filter(|(_, v)| !is_absent(v, value_type, rules)) {
                let mut reader = FieldReader::new(rules, row, path, self.mapping.is_extracted);
                let read = reader.read(&found);
                let read = read.map_err(|why| self.blame(field_index, Presence::Invalid, why))?;
                value = value.into_iter().chain(read).reduce(joined);
                skipped = skipped.or(reader.skipped);
            }
        }
        let is_given = row == Rules::SOURCE_ROW && !self.mapping.sources.is_empty();
        let presence = match skipped {
            Some(why) => {
                self.tally.fields[field_index].skipped.get_or_insert(why);
                Presence::Invalid
            }
            None if value.is_some() || is_given => Presence::Present,
            None => Presence::Absent,
        };
        self.tally.count(field_index, presence);
        Ok(value.map(|value| Update { row, value }))
    }

    /// The first value at `paths` that is not absent, or else the first that is.
    fn find<'j>(
        &mut self,
        object: &'j Json,
        field_index: usize,
        paths: &'j [String],
        value_type: Option<&ValueType>,
    ) -> Result<Option<Found<'j>>, Rejection> {
        let mut first = None;
        for path in paths {
            let Some(value) = object.select(path).map(Ok).or_else(|| self.copy(path)) else {
                continue;
            };
            let value = value?;
            self.tally.fields[field_index].is_matched = true;
            if paths.len() == 1 || !is_absent(&value, value_type, self.rules) {
                return Ok(Some((path, value)));
            }
            first.get_or_insert((path.as_str(), value));
        }
        Ok(first)
    }

    /// The value of a path that leads outside the record.
    fn copy(&mut self, path: &str) -> Option<Result<Cow<'static, Json>, Rejection>> {
        let (_, value) = self.outside.iter().find(|(outside, _)| *outside == path)?;
        self.copied_bytes += value.size();
        Some(if self.copied_bytes <= MAX_COPIED_MIB << 20 {
            Ok(Cow::Owned(value.clone()))
        } else {
            Err(TooLarge.because(format!(
                "`{path}` is copied into each record, and the copies take over {MAX_COPIED_MIB} MiB"
            )))
        })
    }

    fn blame(&mut self, field_index: usize, presence: Presence, why: Rejection) -> Rejection {
        self.at_fault = Some((field_index, presence));
        why
    }
}

fn joined(first: RawBson, second: RawBson) -> RawBson {
    let lists = [first.as_raw_bson_ref(), second.as_raw_bson_ref()];
    distinct(lists.into_iter().flat_map(entries)).into()
}

/// What stands for records in a message: the values at `root`, or their entries if they are lists.
/// Also says whether that is one value and no list.
pub fn objects<'a>(
    body: &'a Json,
    root: Option<&str>,
) -> Result<(impl Iterator<Item = Keyed<'a>> + use<'a>, bool), Rejection> {
    let roots = match root {
        Some(root) => (body.all_at(root, None)).ok_or_else(|| missing(&[root.into()], body))?,
        None => vec![(None, body)],
    };
    let is_one = matches!(roots[..], [(_, root)] if !matches!(root, Json::Array(_)));
    let records = |(key, root): Keyed<'a>| root.entries().iter().map(move |record| (key, record));
    Ok((roots.into_iter().flat_map(records), is_one))
}

pub fn stamp(path: &str, time: &Json, rules: &Rules) -> Result<DateTime, Rejection> {
    time::stamp(time, &rules.calendar).map_err(|why| Invalid.because(format!("`{path}` {why}")))
}

fn missing(paths: &[String], object: &Json) -> Rejection {
    let found: Vec<_> = object.names().take(100).collect();
    let found = text::excerpt(&format!("{found:?}"), 300);
    Invalid.because(format!(
        "`{}` is missing; the fields are {found}",
        paths.join("` or `")
    ))
}

/// The clean and corrected key, from each of its fields' path and value. `None` if it is blocked.
pub fn key<'a>(
    parts: impl Iterator<Item = (&'a str, &'a Json)>,
    rules: &Rules,
) -> Result<Option<Key>, Rejection> {
    let mut bytes = 0;
    let clean = |(field, (path, value)): (&String, (&str, &Json))| {
        let part = key_part(path, value, &mut bytes, rules)?;
        Ok(if field == NAME {
            rules.corrections.name(part)
        } else {
            Some(part)
        })
    };
    rules.key.iter().zip(parts).map(clean).collect()
}

/// `bytes` adds up the key's parts.
fn key_part(
    path: &str,
    value: &Json,
    bytes: &mut usize,
    rules: &Rules,
) -> Result<String, Rejection> {
    let invalid = |why: &str| Err(Invalid.because(format!("`{path}` {why}")));
    let value = match value {
        Json::Array(entries) if entries.len() == 1 => &entries[0],
        value => value,
    };
    let (written, part) = match value {
        Json::String(part) if !part.starts_with(HUGE_INTEGER) => (part, rules.clean_key_part(part)),
        Json::Null => return invalid("is missing"),
        other => return Err(wrong_type(&format!("`{path}`"), "text", other)),
    };
    *bytes += part.len();
    if part.is_empty() {
        invalid("is blank")
    } else if rules.is_absent(written, None) || rules.is_absent(&part, None) {
        invalid("is blank, since its text is in record.absent")
    } else if part.contains('\0') {
        invalid("holds a NUL character")
    } else if part.contains(HALF_SURROGATE) {
        invalid("holds half a surrogate pair, so it was probably cut short")
    } else if let Err(why) = text::ensure_not_rounded(&part) {
        invalid(&why)
    } else if *bytes > MAX_KEY_BYTES {
        Err(TooLarge.because(format!("`{path}` takes the key over {MAX_KEY_BYTES} bytes")))
    } else {
        Ok(part)
    }
}
