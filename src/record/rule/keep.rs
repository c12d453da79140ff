use mongodb::bson::raw::CStr;
use mongodb::bson::{RawBson, RawBsonRef, rawbson};

use super::{Conflict, Operands, Rule, Stored, plain_set};
use crate::record::{Field, Update};

/// `record.keep`: the value overwrites, unless its record is older than the stamp of `abbs`.
/// Such a stale value only fills a field that is missing or null.
pub struct Keep;

impl Rule for Keep {
    fn name(&self) -> &'static str {
        "keep"
    }

    fn merge(&self, _: &Field, stored: Stored, new: &Update) -> Result<Option<RawBson>, Conflict> {
        let is_stale = new.stamp.is_some() && new.stamp < stored.stamp;
        let is_gap = matches!(stored.value, None | Some(RawBsonRef::Null));
        Ok((is_gap || !is_stale).then(|| new.value.clone()))
    }

    fn expression(&self, field: &Field, _: Option<RawBsonRef>, new: Operands) -> RawBson {
        let value = new.value;
        let (Some(time), Some(stamp)) = (new.stamp, &field.stamp) else {
            return value;
        };
        let filled = rawbson!({"$ifNull": [field.path.reference(), value.clone()]});
        rawbson!({"$cond": [{"$lt": [time, stamp.reference()]}, filled, value]})
    }

    fn operator(&self, new: &Update) -> Option<(&'static CStr, RawBson)> {
        plain_set(new)
    }

    /// What a stamped value does depends on the stamp that earlier records leave.
    fn folds(&self, _: Option<&Update>, _: &Update) -> bool {
        false
    }

    fn overwrites(&self, new: &Update) -> bool {
        new.stamp.is_none()
    }
}
