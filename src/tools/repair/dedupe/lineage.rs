//! `former_names` and `merged_ids`, by which a removed name or `_id` still leads to its company.

use mongodb::bson::raw::CStr;
use mongodb::bson::{RawArrayBuf, RawBsonRef, RawDocument, RawDocumentBuf};

use crate::merge::document::{Value, entries, get};
use crate::merge::order::Ordered;
use crate::merge::{Edit, Edits, FORMER_NAMES, ID, Key, MERGED_IDS, NAME, Rule, Rules};

/// A name with more duplicates than this would fill its document. The latest are kept.
const MAX_ENTRIES: usize = 10_000;

pub struct Lineage {
    /// `None` if the merge removes no name, or the user has a field of that name that is no union.
    names: Option<RawArrayBuf>,
    ids: Option<RawArrayBuf>,
}

/// A value that is no list counts as a list of one.
pub fn listed<'a>(
    document: &'a RawDocument,
    name: &CStr,
) -> impl Iterator<Item = RawBsonRef<'a>> + use<'a> {
    let value = get(document, name).filter(|value| *value != RawBsonRef::Null);
    let single = value.filter(|value| value.as_array().is_none());
    value.into_iter().flat_map(entries).chain(single)
}

impl Lineage {
    /// Of the company that the group becomes, under `key`.
    pub fn of(group: &[RawDocumentBuf], key: &Key, rules: &Rules) -> Self {
        let name = key.get(rules.name_index()).map_or("", String::as_str);
        let (mut names, mut ids, mut is_renamed) = (Vec::new(), Vec::new(), false);
        for (index, document) in group.iter().enumerate() {
            names.extend(listed(document, FORMER_NAMES));
            ids.extend(listed(document, MERGED_IDS));
            ids.extend(get(document, ID).filter(|_| index > 0));
            if let Ok(own) = document.get_str(NAME)
                && rules.clean_key_part(own) != name
            {
                names.push(own.into());
                is_renamed = true;
            }
        }
        names.retain(|former| former.as_str() != Some(name));
        let is_free = |name: &CStr| {
            let mut fields = rules
                .table
                .iter()
                .filter(|field| field.path.names[0] == *name);
            fields.all(|field| field.rule == Rule::Union && field.path.names.len() == 1)
        };
        let is_merged = group.len() > 1;
        let has_names = is_renamed || is_merged && !names.is_empty();
        Self {
            names: (has_names && is_free(FORMER_NAMES)).then(|| latest(&names)),
            ids: (is_merged && is_free(MERGED_IDS)).then(|| latest(&ids)),
        }
    }

    pub fn write(self, edits: &mut Edits) {
        for (name, list) in [(FORMER_NAMES, self.names), (MERGED_IDS, self.ids)] {
            if let Some(list) = list {
                edits.put(name, Edit::Set(Value::owned(list)));
            }
        }
    }
}

fn latest(all: &[RawBsonRef]) -> RawArrayBuf {
    let mut seen = std::collections::BTreeSet::new();
    let distinct = Vec::from_iter(
        all.iter()
            .copied()
            .filter(|entry| seen.insert(Ordered(*entry))),
    );
    distinct[distinct.len().saturating_sub(MAX_ENTRIES)..]
        .iter()
        .copied()
        .collect()
}
