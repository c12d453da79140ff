//! The new values in an update pipeline: constants for one document, or a lookup for several.

use mongodb::bson::raw::{CStr, CString, cstr};
use mongodb::bson::{DateTime, RawArrayBuf, RawBson, RawBsonRef, RawDocumentBuf, rawbson};

use crate::merge::rule::{Operands, literal};
use crate::merge::{Field, FieldPath, Update};

/// In a multi-update, each document holds its own values here until the rules have run.
pub const LOOKED_UP: &CStr = cstr!("company_worker_update");
const STAMP: &CStr = cstr!("at");

/// The new values for one document, or for several.
pub enum Values<'a> {
    One(&'a [Update]),
    Many {
        /// One update for each field that any of the documents gets, to show which stamps it has.
        samples: &'a [Update],
        /// For each of those, whether some document does not get it.
        is_optional: Vec<bool>,
        /// The expression with which a document finds its values.
        lookup: RawBson,
    },
}

impl<'a> Values<'a> {
    /// Each document comes with what `identity` must be for it, and with its updates in the order
    /// of their rows, all with one stamp or none. The statement fails on any other document.
    pub fn many(
        samples: &'a [Update],
        identity: RawBson,
        documents: &[(RawBson, &[Update])],
    ) -> Self {
        let names =
            Vec::from_iter((0..samples.len()).flat_map(|p| CString::try_from(format!("v{p}"))));
        let mut counts = vec![0; samples.len()];
        let values_of = |(_, updates): &(_, &[Update])| {
            let mut values = RawDocumentBuf::new();
            for update in *updates {
                let place = samples.partition_point(|sample| sample.row < update.row);
                values.append(&names[place], &update.value);
                counts[place] += 1;
            }
            if let Some(stamp) = updates.iter().find_map(|update| update.stamp) {
                values.append(STAMP, stamp);
            }
            RawBson::from(values)
        };
        // An unexpected document gets the index -1, and so this last entry, which makes it fail.
        let all: RawArrayBuf = documents
            .iter()
            .map(values_of)
            .chain([RawBson::Null])
            .collect();
        let identities: RawArrayBuf = documents.iter().map(|(theirs, _)| theirs).collect();
        let index = rawbson!({"$indexOfArray": [literal(identities), identity]});
        let failure = rawbson!({"$divide": ["$_id", 0]});
        Self::Many {
            samples,
            is_optional: counts
                .iter()
                .map(|count| *count < documents.len())
                .collect(),
            lookup: rawbson!({"$ifNull": [{"$arrayElemAt": [literal(all), index]}, failure]}),
        }
    }

    /// The updates, or those that stand for all documents'.
    pub fn updates(&self) -> &'a [Update] {
        match self {
            Self::One(updates)
            | Self::Many {
                samples: updates, ..
            } => updates,
        }
    }

    /// An expression for the value of the update at `place`.
    fn value(&self, place: usize) -> RawBson {
        match self {
            Self::One(updates) => literal(updates[place].value.clone()),
            Self::Many { .. } => format!("${LOOKED_UP}.v{place}").into(),
        }
    }

    /// The same for a stamp. `None` if the update has none.
    fn stamp(&self, place: usize, stamp: fn(&Update) -> Option<DateTime>) -> Option<RawBson> {
        stamp(&self.updates()[place]).map(|time| match self {
            Self::One(_) => literal(time),
            Self::Many { .. } => format!("${LOOKED_UP}.{STAMP}").into(),
        })
    }

    /// Leaves `path` as it is in the documents that do not get the update at `place`.
    fn if_present(&self, place: usize, path: &FieldPath, new: RawBson) -> RawBson {
        match self {
            // Any value is greater than null, and a missing one is not.
            Self::Many { is_optional, .. } if is_optional[place] => {
                rawbson!({"$cond": [{"$gt": [self.value(place), null]}, new, path.reference()]})
            }
            _ => new,
        }
    }

    /// The field's value after the update at `place`. `read` is the value that a read has shown.
    pub fn merged(&self, place: usize, field: &Field, read: Option<RawBsonRef>) -> RawBson {
        let new = Operands {
            value: self.value(place),
            stamp: self.stamp(place, |update| update.stamp),
        };
        self.if_present(
            place,
            &field.path,
            (field.rule.expression)(field, read, new),
        )
    }

    /// The field's own stamp and its value afterwards, if the update at `place` can move it.
    pub fn latest_stamp<'f>(
        &self,
        place: usize,
        field: &'f Field,
    ) -> Option<(&'f FieldPath, RawBson)> {
        let time = self.stamp(place, |update| update.stamp_to_store)?;
        let path = field.own_stamp()?;
        let latest = rawbson!({"$max": [time, path.reference()]});
        Some((path, self.if_present(place, path, latest)))
    }
}
