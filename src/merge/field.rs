//! One row of the table of rules.

use std::fmt;

use anyhow::{anyhow, ensure};
use itertools::Itertools;
use mongodb::bson::raw::CString;
use mongodb::bson::{DateTime, RawBson, RawBsonRef};
use regex::Regex;

use super::document::{Entry, Value, View, entries, is_identical, type_name};
use super::extra::EXTRA;
use super::order::Ordered;
use super::sources::{BY_SOURCE, Source};
use super::{Edit, Edits, Rule, Rules, ValueType};

/// A stored field, and how new values merge into it.
#[derive(Clone)]
pub struct Field {
    /// Its index in `Rules::table`.
    pub row: usize,
    pub path: FieldPath,
    pub rule: Rule,
    /// Where its stamp is, if the rule has one.
    pub stamp: Option<FieldPath>,
    /// Without one, a value is plain JSON.
    pub value_type: Option<ValueType>,
    /// `[]` counts as absent.
    pub ignores_empty: bool,
    /// The characters at which text is split into a list.
    pub split: Vec<char>,
    /// Its first group is the value, or the entry of a list.
    pub extract: Option<Regex>,
    /// What the value, or each entry of a list, must match.
    pub pattern: Option<Regex>,
    /// An invalid value or entry is left out, instead of rejecting its message.
    pub skips_invalid: bool,
    /// The first of these sources that has a value supplies the field.
    pub prefer: Vec<String>,
}

/// What a document, a subdocument or a record holds for one field.
#[derive(Clone, Debug, Default)]
pub struct Stamped<'a> {
    pub value: Option<Value<'a>>,
    pub stamp: Option<DateTime>,
    /// The worker's clock, for a new value that has only the worker's time.
    pub clock: Option<DateTime>,
}

impl<'a> Stamped<'a> {
    pub fn new(value: Option<Value<'a>>, stamp: Option<DateTime>) -> Self {
        let clock = None;
        Self {
            value,
            stamp,
            clock,
        }
    }

    /// A stamp ahead of the worker's clock cannot be from a later message than one just received.
    pub fn is_as_late_as(&self, stamp: Option<DateTime>) -> bool {
        self.stamp >= stamp || self.clock.is_some() && stamp > self.clock
    }

    pub fn get(&self) -> Option<RawBsonRef<'_>> {
        self.value.as_ref().map(Value::get)
    }

    /// A stamp with no value says that there was none at that time.
    pub fn is_unset(&self) -> bool {
        self.value.is_none() && self.stamp.is_some()
    }

    pub fn is_identical(&self, other: &Stamped) -> bool {
        self.stamp == other.stamp && is_identical(self.get(), other.get())
    }

    /// Whether the values differ as the server compares them.
    pub fn differs(&self, other: &Stamped) -> bool {
        let (ours, other) = (self.get(), other.get());
        !is_identical(ours, other) && ours.map(Ordered) != other.map(Ordered)
    }
}

/// The document holds something that a rule must not overwrite.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("the stored `{path}` is {found}, and must be {wanted}")]
pub struct Conflict {
    pub path: String,
    found: String,
    wanted: &'static str,
}

impl Conflict {
    pub fn new(path: impl ToString, found: RawBsonRef, wanted: &'static str) -> Self {
        Self {
            path: path.to_string(),
            found: format!("of type {}", type_name(found)),
            wanted,
        }
    }

    pub fn inside(self, source: &Source) -> Self {
        let path = format!("{BY_SOURCE}.{}.{}", source.stored_name, self.path);
        Self { path, ..self }
    }
}

impl Field {
    /// `abbs` and `source` are lists of text, and a new document always has them.
    pub fn is_built_in(&self) -> bool {
        self.row <= Rules::SOURCE_ROW
    }

    /// Whether `by_source` holds each source's value for it.
    pub fn is_remembered(&self) -> bool {
        self.row != Rules::SOURCE_ROW
    }

    /// Whether its value can come from `by_source`, and not from its rule alone.
    pub fn is_derived(&self) -> bool {
        self.rule == Rule::Current || !self.prefer.is_empty()
    }

    /// Whether its value is always a list, with no blank or repeated entry.
    pub fn is_list(&self) -> bool {
        self.is_built_in() || self.rule.takes_list()
    }

    /// Those of its value and its stamp.
    pub fn paths(&self) -> impl Iterator<Item = &FieldPath> {
        std::iter::once(&self.path).chain(&self.stamp)
    }

    /// Anything but a date counts as no stamp.
    pub fn read<'a>(&self, document: &View<'a>) -> Result<Stamped<'a>, Conflict> {
        let stamp = match &self.stamp {
            Some(path) => path.get(document)?.and_then(RawBsonRef::as_datetime),
            None => None,
        };
        let value = self.path.get(document)?.map(Value::Borrowed);
        Ok(Stamped::new(value, stamp))
    }

    /// Like `read`, but nothing if a parent is no object.
    pub fn stamped<'a>(&self, document: &View<'a>) -> Stamped<'a> {
        self.read(document).unwrap_or_default()
    }

    /// `None` too if a parent is no object.
    pub fn value<'a>(&self, document: &View<'a>) -> Option<RawBsonRef<'a>> {
        self.path.get(document).ok()?
    }

    /// Whether two documents have different values for it, as the server compares them.
    pub fn differs(&self, a: &View, b: &View) -> bool {
        self.value(a).map(Ordered) != self.value(b).map(Ordered)
    }

    /// Adds the edits that turn `before` into `after`.
    pub fn write<'a>(&'a self, edits: &mut Edits<'a>, before: &Stamped, after: Stamped<'a>) {
        if !is_identical(before.get(), after.get()) {
            edits.put_at(
                &self.path.names,
                after.value.map_or(Edit::Remove, Edit::Set),
            );
        }
        if let Some(path) = self.stamp.as_ref().filter(|_| before.stamp != after.stamp) {
            let stamp = after.stamp.map(Value::owned);
            edits.put_at(&path.names, stamp.map_or(Edit::Remove, Edit::Set));
        }
    }

    pub fn guard<'a>(&'a self, edits: &mut Edits<'a>) {
        for path in self.paths() {
            edits.put_at(&path.names, Edit::Guard);
        }
    }

    pub fn remove<'a>(&'a self, edits: &mut Edits<'a>) {
        for path in self.paths() {
            edits.put_at(&path.names, Edit::Remove);
        }
    }

    /// A stored value in the field's type.
    pub fn typed(&self, stored: RawBsonRef) -> Result<RawBson, Conflict> {
        let Some(value_type) = &self.value_type else {
            return Ok(stored.into());
        };
        let wanted = match value_type {
            ValueType::Date(_) => "a date",
            ValueType::Number(_) => "a number",
        };
        let typed = value_type.convert(stored);
        typed.ok_or_else(|| Conflict::new(&self.path, stored, wanted))
    }

    /// The entries of a stored value. A scalar counts as a list of one.
    pub fn entries<'a>(
        &self,
        value: RawBsonRef<'a>,
    ) -> impl Iterator<Item = RawBsonRef<'a>> + use<'a> {
        let is_one = value.as_array().is_none() && !self.is_gap(Some(value));
        entries(value).chain(is_one.then_some(value))
    }

    /// Whether it is neither a gap nor `[]`.
    pub fn has_entries(&self, value: Option<RawBsonRef>) -> bool {
        value.is_some_and(|value| self.entries(value).next().is_some())
    }

    /// Whether a document that holds this has no value for the field.
    pub fn is_gap(&self, stored: Option<RawBsonRef>) -> bool {
        match stored {
            None | Some(RawBsonRef::Null | RawBsonRef::Undefined | RawBsonRef::String("")) => true,
            Some(RawBsonRef::Double(number)) => number.is_nan(),
            // The `[]` that `abbs` gets on insert is no value either.
            Some(RawBsonRef::Array(list)) => {
                list.is_empty() && (self.ignores_empty || self.is_built_in())
            }
            Some(_) => false,
        }
    }
}

impl fmt::Display for Field {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{} = {}", self.path, self.rule.name())?;
        if let Some(value_type) = &self.value_type {
            write!(out, " {}", value_type.name())?;
        }
        if !self.split.is_empty() {
            write!(out, " split at {:?}", String::from_iter(&self.split))?;
        }
        if let Some(extract) = &self.extract {
            write!(out, " extracting {extract}")?;
        }
        if let Some(pattern) = &self.pattern {
            write!(out, " matching {pattern}")?;
        }
        if !self.prefer.is_empty() {
            write!(out, " preferring {}", self.prefer.join(" then "))?;
        }
        if self.skips_invalid {
            out.write_str(" skipping invalid values")?;
        }
        if self.ignores_empty {
            out.write_str(" ignoring []")?;
        }
        Ok(())
    }
}

/// The name of a stored field. Dots lead into subdocuments.
#[derive(Clone, PartialEq)]
pub struct FieldPath {
    dotted: CString,
    pub names: Vec<CString>,
}

impl FieldPath {
    pub fn new(dotted: &str) -> anyhow::Result<Self> {
        let checked = |name: &str| {
            ensure!(
                !name.is_empty() && !name.starts_with('$'),
                "no part of the field {dotted:?} can be empty or start with $"
            );
            CString::try_from(name).map_err(|_| anyhow!("the field {dotted:?} holds a NUL"))
        };
        Ok(Self {
            names: dotted.split('.').map(checked).collect::<Result<_, _>>()?,
            dotted: checked(dotted)?,
        })
    }

    pub fn as_str(&self) -> &str {
        self.dotted.as_str()
    }

    /// A parent that is null counts as missing, and any other that is no object is a conflict.
    /// Inside `extra` none is, since there a newer object takes the place of a single value.
    pub fn get<'a>(&self, document: &View<'a>) -> Result<Option<RawBsonRef<'a>>, Conflict> {
        let mut parent = document;
        for (depth, name) in self.names.iter().enumerate() {
            let is_last = depth + 1 == self.names.len();
            let path = || self.names[..=depth].iter().join(".");
            match parent.entry(name.as_str()) {
                None => break,
                Some(Entry::Unreadable) => {
                    return Err(Conflict {
                        path: path(),
                        found: "unreadable".into(),
                        wanted: "UTF-8",
                    });
                }
                Some(entry) if is_last => return Ok(entry.value()),
                Some(Entry::Object(object)) => parent = object,
                Some(Entry::Value(RawBsonRef::Null)) => break,
                Some(Entry::Value(_)) if depth > 0 && self.names[0] == *EXTRA => break,
                Some(Entry::Value(other)) => {
                    return Err(Conflict::new(path(), *other, "an object"));
                }
            }
        }
        Ok(None)
    }
}

impl fmt::Display for FieldPath {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(self.as_str())
    }
}
