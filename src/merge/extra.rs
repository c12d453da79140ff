//! `extra`, which holds the fields that have no rule. Each is a field under `newest` like any other,
//! made when its name is first seen.

use std::borrow::Cow;
use std::sync::{Arc, PoisonError, RwLock};

use foldhash::HashMap;
use itertools::Itertools;
use mongodb::bson::raw::{CStr, cstr};
use mongodb::bson::{RawBson, RawBsonRef};

use super::document::{NOTHING, View, size};
use super::{Field, FieldPath, Rule, Rules};

pub const EXTRA: &CStr = cstr!("extra");
const MAX_NAMES: usize = 200;
const MAX_BYTES: usize = 256 << 10;
pub const STAMP_SUFFIX: &str = "_observed_at";
const MAX_KNOWN: usize = 2000;
const MAX_KNOWN_NAME_BYTES: usize = 200;

/// A record's value for a field that has no rule.
#[derive(Clone)]
pub struct ExtraUpdate {
    pub field: Arc<Field>,
    pub value: RawBson,
}

impl PartialEq for ExtraUpdate {
    fn eq(&self, other: &Self) -> bool {
        self.field.path == other.field.path && self.value == other.value
    }
}

impl std::fmt::Debug for ExtraUpdate {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "{}: {:?}", self.field.path, self.value)
    }
}

/// The fields that have been made so far, since most records bring the same names.
#[derive(Default)]
pub struct ExtraFields(RwLock<HashMap<String, Arc<Field>>>);

/// Writes what MongoDB would read a meaning into as `%` and its code, as in a URL. With
/// `is_stored`, the name is from a stored document, and what is already escaped stays so.
pub fn escape(name: &str, is_stored: bool) -> Cow<'_, str> {
    if !name.is_empty() && !name.contains(['.', '$', '\0', '%']) {
        return name.into();
    }
    let mut escaped = String::new();
    for (at, character) in name.char_indices() {
        let code = name.get(at + 1..at + 3).unwrap_or_default();
        let is_special = match character {
            '.' | '\0' => true,
            '$' => at == 0,
            '%' => !is_stored && (name == "%" || ["00", "24", "25", "2E", "5F"].contains(&code)),
            _ => false,
        };
        if is_special {
            escaped += &format!("%{:02X}", character as u32);
        } else {
            escaped.push(character);
        }
    }
    if escaped.is_empty() {
        "%".into()
    } else {
        escaped.into()
    }
}

/// A field's name in `extra`. One that ends like a stamp's is escaped too.
pub fn stored_name(name: &str, is_stored: bool) -> String {
    let name = escape(name, is_stored);
    match name.strip_suffix(STAMP_SUFFIX) {
        Some(start) => format!("{start}%5F{}", &STAMP_SUFFIX[1..]),
        None => name.into(),
    }
}

impl Rules {
    /// The field at this path inside `extra`. Its names must be escaped.
    pub fn extra_field(&self, path: &str) -> Option<Arc<Field>> {
        let known = &self.extra.as_ref()?.0;
        if let Some(field) = known
            .read()
            .unwrap_or_else(PoisonError::into_inner)
            .get(path)
        {
            return Some(field.clone());
        }
        let field = Arc::new(Field {
            row: self.table.len(),
            path: FieldPath::new(&format!("{EXTRA}.{path}")).ok()?,
            rule: Rule::Newest,
            stamp: Some(FieldPath::new(&format!("{EXTRA}.{path}{STAMP_SUFFIX}")).ok()?),
            value_type: None,
            ignores_empty: false,
            split: Vec::new(),
            extract: None,
            pattern: None,
            skips_invalid: true,
            prefer: self.prefer.clone(),
        });
        let mut known = known.write().unwrap_or_else(PoisonError::into_inner);
        if known.len() >= MAX_KNOWN {
            known.clear();
        }
        if path.len() <= MAX_KNOWN_NAME_BYTES {
            known.insert(path.into(), field.clone());
        }
        Some(field)
    }

    /// The fields that these companies, or their subdocuments, have under `extra`.
    pub fn extra_fields_in(&self, companies: &[&View]) -> Vec<Arc<Field>> {
        let mut paths = Vec::new();
        for company in companies.iter().filter(|_| self.extra.is_some()) {
            stored_paths(company.object(EXTRA).unwrap_or(&NOTHING), "", &mut paths);
            for subdocument in self.sources.subdocuments(company) {
                stored_paths(
                    subdocument.fields.object(EXTRA).unwrap_or(&NOTHING),
                    "",
                    &mut paths,
                );
            }
        }
        paths
            .iter()
            .unique()
            .filter_map(|path| self.extra_field(path))
            .collect()
    }

    /// The table's fields, followed by `extra`.
    pub fn fields_with<'a>(
        &'a self,
        extra: &'a [Arc<Field>],
    ) -> impl Iterator<Item = &'a Field> + Clone {
        self.table.iter().chain(extra.iter().map(AsRef::as_ref))
    }
}

/// The worker's fields are those with a stamp. An object with none is a parent of some.
fn stored_paths(object: &View, parent: &str, paths: &mut Vec<String>) {
    for (name, _) in object
        .fields()
        .filter(|(name, _)| !name.as_str().contains('.'))
    {
        if let Some(name) = name.as_str().strip_suffix(STAMP_SUFFIX) {
            paths.push(format!("{parent}{name}"));
        } else if let Some(inner) = object.object(name)
            && object.entry(format!("{name}{STAMP_SUFFIX}")).is_none()
        {
            stored_paths(inner, &format!("{parent}{name}."), paths);
        }
    }
}

/// What one `extra` holds, or will hold.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    names: usize,
    bytes: usize,
}

impl Usage {
    pub fn of(document: &View) -> Self {
        let extra = document.object(EXTRA).unwrap_or(&NOTHING);
        Self {
            names: count_names(extra),
            bytes: extra.raw().map_or(0, |raw| raw.as_bytes().len()),
        }
    }

    pub fn is_full(self) -> bool {
        self.names >= MAX_NAMES
    }

    /// The usage once `new` has replaced `stored`, unless that is over the limits.
    pub fn with(self, field: &Field, stored: Option<RawBsonRef>, new: RawBsonRef) -> Option<Self> {
        /// More than the types and lengths of a value, its stamp and a parent take.
        const OVERHEAD: usize = 64;
        let after = match stored {
            Some(stored) if size(new) <= size(stored) => return Some(self),
            Some(stored) => Self {
                bytes: self.bytes + size(new) - size(stored),
                ..self
            },
            None => Self {
                names: self.names + 1,
                bytes: self.bytes + size(new) + 2 * field.path.as_str().len() + OVERHEAD,
            },
        };
        let has_room = after.names <= MAX_NAMES.max(self.names) && after.bytes <= MAX_BYTES;
        has_room.then_some(after)
    }
}

fn count_names(object: &View) -> usize {
    let mut count = 0;
    for (name, _) in object.fields() {
        if name.as_str().ends_with(STAMP_SUFFIX) {
            count += 1;
        } else if let Some(inner) = object.object(name)
            && object.entry(format!("{name}{STAMP_SUFFIX}")).is_none()
        {
            count += count_names(inner);
        }
    }
    count
}
