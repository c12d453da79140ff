//! One row of the table of rules.

use std::fmt;

use anyhow::{anyhow, ensure};
use mongodb::bson::raw::{CStr, CString};
use mongodb::bson::{RawBson, RawBsonRef, RawDocument, RawDocumentBuf, rawbson};
use regex::Regex;

use super::document::Indexed;
use super::order::Ordered;
use super::rule::{Conflict, Rule, Stored, literal};
use super::{SOURCE, Update, ValueType, document};

/// A stored field, and how new values merge into it.
#[derive(Clone)]
pub struct Field {
    pub path: FieldPath,
    pub rule: Rule,
    /// Where the stamp is that the rule compares `observed_at` with.
    pub stamp: Option<FieldPath>,
    /// Without one, a value is plain JSON.
    pub value_type: Option<ValueType>,
    /// `[]` counts as absent.
    pub ignores_empty: bool,
    /// What the value, or each entry of a list, must match.
    pub pattern: Option<Regex>,
    /// An invalid value or entry is left out, instead of rejecting its message.
    pub skips_invalid: bool,
    /// The first of these sources that has a value supplies the field.
    pub prefer: Vec<String>,
    /// `abbs` and `source` are lists of text, and a new document always has them.
    pub(super) is_built_in: bool,
}

impl Field {
    pub fn is_built_in(&self) -> bool {
        self.is_built_in
    }

    /// Whether `by_source` holds each source's value for it.
    pub fn is_remembered(&self) -> bool {
        !self.rule.is_keep() && self.path.as_str() != SOURCE
    }

    /// Whether its value can come from `by_source`, and not from its rule alone.
    pub fn is_derived(&self) -> bool {
        self.rule.joins_sources || !self.prefer.is_empty()
    }

    /// Whether its value is always a list, with no blank or repeated entry.
    pub fn is_list(&self) -> bool {
        self.is_built_in() || self.rule.takes_list()
    }

    /// The stamp that moves with this field's value.
    pub fn own_stamp(&self) -> Option<&FieldPath> {
        self.stamp.as_ref().filter(|_| self.rule.has_own_stamp())
    }

    /// Anything but a date counts as no stamp.
    pub fn read<'a>(&self, document: &'a RawDocument) -> Result<Stored<'a>, Conflict> {
        self.read_with(|path| path.get(document))
    }

    pub fn read_indexed<'a>(&self, document: &Indexed<'a>) -> Result<Stored<'a>, Conflict> {
        self.read_with(|path| path.get_indexed(document))
    }

    fn read_with<'a>(
        &self,
        get: impl Fn(&FieldPath) -> Result<Option<RawBsonRef<'a>>, Conflict>,
    ) -> Result<Stored<'a>, Conflict> {
        let stamp = self.stamp.as_ref().map(&get).transpose()?;
        Ok(Stored {
            value: get(&self.path)?,
            stamp: stamp.flatten().and_then(RawBsonRef::as_datetime),
        })
    }

    /// `None` too if a parent is no object.
    pub fn value<'a>(&self, document: &'a RawDocument) -> Option<RawBsonRef<'a>> {
        self.path.get(document).ok()?
    }

    /// Whether two documents have different values for it, as the server compares them.
    pub fn differs(&self, a: &RawDocument, b: &RawDocument) -> bool {
        self.value(a).map(Ordered) != self.value(b).map(Ordered)
    }

    /// Removes the value and its stamp.
    pub fn remove_from(&self, stored: &mut RawDocumentBuf) {
        for path in [Some(&self.path), self.own_stamp()].into_iter().flatten() {
            document::remove(stored, &path.names);
        }
    }

    /// The value after the update, or `None` if it stays as it is.
    pub fn merge(&self, stored: Stored, update: &Update) -> Result<Option<RawBson>, Conflict> {
        let merged = (self.rule.merge)(self, stored, update)?;
        Ok(merged.filter(|value| Some(value.as_raw_bson_ref()) != stored.value))
    }

    /// Whether the stored value has the shape that the rule itself gives it.
    pub fn accepts(&self, stored: Stored) -> bool {
        stored.value.is_none_or(|value| match &self.value_type {
            _ if self.rule.collects() => value.as_array().is_some(),
            Some(value_type) if self.rule.compares_by_type() => value_type.includes(value),
            _ => true,
        })
    }

    /// The `[]` that `abbs` gets on insert is no value either.
    fn takes_empty_for_gap(&self) -> bool {
        self.ignores_empty || self.is_built_in()
    }

    /// Whether a document that holds this has no value for the field.
    pub fn is_gap(&self, stored: Option<RawBsonRef>) -> bool {
        match stored {
            None | Some(RawBsonRef::Null | RawBsonRef::Undefined | RawBsonRef::String("")) => true,
            Some(RawBsonRef::Double(number)) => number.is_nan(),
            Some(RawBsonRef::Array(list)) => list.is_empty() && self.takes_empty_for_gap(),
            Some(_) => false,
        }
    }

    /// `is_gap` as an aggregation expression.
    pub fn is_gap_expression(&self) -> RawBson {
        let gaps = match self.takes_empty_for_gap() {
            true => rawbson!(["", f64::NAN, []]),
            false => rawbson!(["", f64::NAN]),
        };
        rawbson!({"$in": [{"$ifNull": [self.path.reference(), ""]}, literal(gaps)]})
    }
}

impl fmt::Display for Field {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{} = {}", self.path, self.rule.name())?;
        if let Some(value_type) = &self.value_type {
            write!(out, " {}", value_type.name())?;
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
        out.write_str(if self.ignores_empty {
            " ignoring []"
        } else {
            ""
        })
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

    /// The path as an aggregation expression.
    pub fn reference(&self) -> String {
        format!("${self}")
    }

    /// The subdocuments that it lies in, outermost first.
    pub fn parents(&self) -> impl Iterator<Item = &str> {
        let dotted = self.as_str();
        dotted.match_indices('.').map(|(at, _)| &dotted[..at])
    }

    /// A parent that is null counts as missing, and any other that is no object is a conflict.
    pub fn get<'a>(&self, document: &'a RawDocument) -> Result<Option<RawBsonRef<'a>>, Conflict> {
        self.names.iter().try_fold(Some(document.into()), child)
    }

    pub fn get_indexed<'a>(
        &self,
        document: &Indexed<'a>,
    ) -> Result<Option<RawBsonRef<'a>>, Conflict> {
        let (first, rest) = self.names.split_first().ok_or(Conflict)?;
        let value = document.get(first.as_str()).map_err(|_| Conflict)?;
        rest.iter().try_fold(value, child)
    }
}

fn child<'a>(
    parent: Option<RawBsonRef<'a>>,
    name: &CString,
) -> Result<Option<RawBsonRef<'a>>, Conflict> {
    match parent {
        Some(RawBsonRef::Document(fields)) => fields.get(name.as_str()).map_err(|_| Conflict),
        None | Some(RawBsonRef::Null) => Ok(None),
        Some(_) => Err(Conflict),
    }
}

impl AsRef<CStr> for FieldPath {
    fn as_ref(&self) -> &CStr {
        &self.dotted
    }
}

impl fmt::Display for FieldPath {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(self.as_str())
    }
}
