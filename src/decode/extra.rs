//! Collects the fields of a record that have no rule and that no path reads. Their names and values
//! are users' text, so nothing in them makes a record invalid.

use foldhash::fast::RandomState;
use indexmap::IndexMap;
use mongodb::bson::raw::CString;
use mongodb::bson::{RawArrayBuf, RawBson, RawDocumentBuf};

use super::Json;
use super::json::unmarked;
use super::mapping::{Mapping, Reach};
use super::value::{MAX_DEPTH, clean, clean_name, is_absent};
use crate::merge::extra::{EXTRA, ExtraUpdate, STAMP_SUFFIX, Usage, escape, stored_name};
use crate::merge::{Rules, integer};

/// Holds a value that was sent in place of an object into which a path leads.
const OWN_VALUE: &str = "value";
const UNREAD_SUFFIX: &str = "_unread";
const MAX_PARENTS: usize = 8;

struct Collector<'a> {
    rules: &'a Rules,
    mapping: &'a Mapping,
    usage: Usage,
    updates: IndexMap<String, ExtraUpdate, RandomState>,
    on_drop: &'a mut dyn FnMut(&str),
}

/// Where in a record an object is.
#[derive(Default)]
struct Parent {
    /// As the producer writes it and as it is stored, each empty or with a final dot.
    sent: String,
    stored: String,
    depth: usize,
    /// It is in the record's own `extra`, as `publish` and an export give it.
    is_stored: bool,
}

/// Calls `on_drop` with the name of each field that is not kept.
pub fn collect(
    record: &Json,
    rules: &Rules,
    mapping: &Mapping,
    on_drop: &mut dyn FnMut(&str),
) -> Vec<ExtraUpdate> {
    let mut collector = Collector {
        rules,
        mapping,
        usage: Usage::default(),
        updates: IndexMap::default(),
        on_drop,
    };
    collector.object(record, &Parent::default());
    collector.updates.into_values().collect()
}

impl Collector<'_> {
    fn object(&mut self, object: &Json, parent: &Parent) {
        for (name, value) in object.fields() {
            let name = clean_name(name);
            let sent = if parent.depth == 0 {
                name.clone()
            } else {
                format!("{}{name}", parent.sent).into()
            };
            let is_object = matches!(value, Json::Object(_));
            let reach = match value.fields() {
                // In a stored `extra`, a parent has stamps inside it and none beside it.
                inner
                    if parent.is_stored
                        && inner.iter().any(|(name, _)| is_stamp(name, value))
                        && object.field(&format!("{name}{STAMP_SUFFIX}")).is_none() =>
                {
                    Reach::Inside
                }
                _ => self.mapping.reach(&sent),
            };
            match reach {
                _ if parent.is_stored && is_stamp(&name, object) => {}
                Reach::Whole | Reach::Own if !parent.is_stored => {}
                Reach::Inside if parent.depth < MAX_PARENTS => {
                    let inner = Parent {
                        sent: format!("{sent}."),
                        stored: format!(
                            "{}{}.",
                            parent.stored,
                            stored_name(&name, parent.is_stored)
                        ),
                        depth: parent.depth + 1,
                        is_stored: parent.is_stored,
                    };
                    if is_object {
                        self.object(value, &inner);
                    } else {
                        self.add(OWN_VALUE, value, &inner);
                    }
                }
                _ if sent == EXTRA.as_str()
                    && is_object
                    && !parent.is_stored
                    && self.rules.extra.is_some() =>
                {
                    self.object(
                        value,
                        &Parent {
                            is_stored: true,
                            ..Parent::default()
                        },
                    );
                }
                _ => self.add(&name, value, parent),
            }
        }
    }

    fn add(&mut self, name: &str, value: &Json, parent: &Parent) {
        if self.rules.extra.is_some() && is_absent(value, None, self.rules) {
            return;
        }
        if self.keep(name, value, parent).is_none() {
            (self.on_drop)(&format!("{}{name}", parent.sent));
        }
    }

    fn keep(&mut self, name: &str, value: &Json, parent: &Parent) -> Option<()> {
        if self.rules.extra.is_none() || self.usage.is_full() {
            return None;
        }
        let mut path = format!("{}{}", parent.stored, stored_name(name, parent.is_stored));
        // The mapping reads that field elsewhere, so `dedupe` must not move this value there.
        if self
            .rules
            .table
            .iter()
            .any(|field| field.path.as_str() == path)
        {
            path += UNREAD_SUFFIX;
        }
        let field = self.rules.extra_field(&path)?;
        let value = convert(value, 0, parent.is_stored);
        self.usage = self.usage.with(&field, None, value.as_raw_bson_ref())?;
        let replaced = self.updates.insert(path, ExtraUpdate { field, value });
        replaced.is_none().then_some(())
    }
}

/// Whether this field of a stored object is the stamp of another, or of one that was unset.
fn is_stamp(name: &str, object: &Json) -> bool {
    let is_date = || {
        object
            .field(name)
            .is_some_and(|time| time.field("$date").is_some())
    };
    let of = name.strip_suffix(STAMP_SUFFIX);
    of.is_some_and(|of| object.field(of).is_some() || is_date())
}

/// Plain JSON with its text cleaned. What BSON cannot hold is kept as text.
fn convert(value: &Json, depth: usize, is_stored: bool) -> RawBson {
    match value {
        Json::Null => RawBson::Null,
        Json::Bool(flag) => (*flag).into(),
        Json::String(text) => (*clean(unmarked(text))).into(),
        Json::Number(number) => match (number.as_i64(), number.as_f64()) {
            (Some(whole), _) => integer(whole),
            (None, Some(fraction)) if number.is_f64() => fraction.into(),
            _ => number.to_string().into(),
        },
        _ if depth >= MAX_DEPTH => value.to_string().into(),
        Json::Array(entries) => {
            let entries = entries
                .iter()
                .map(|entry| convert(entry, depth + 1, is_stored));
            RawArrayBuf::from_iter(entries).into()
        }
        Json::Object(fields) => {
            let mut last_of_each = IndexMap::new();
            for (name, value) in fields {
                last_of_each.insert(escape(&clean(name), is_stored).into_owned(), value);
            }
            let mut object = RawDocumentBuf::new();
            for (name, value) in last_of_each {
                if let Ok(name) = CString::try_from(name) {
                    object.append(name, convert(value, depth + 1, is_stored));
                }
            }
            object.into()
        }
    }
}
