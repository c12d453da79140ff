//! Tells a document that MongoDB will never take from a fault that may pass.

use crate::mongo::{DUPLICATE_KEY, Error, ItemError};
use crate::record::{Reason, Rejection};

/// Any code can arrive for a single item, so only these reject. All others are retried.
const PERMANENT: [i32; 13] = [
    2,     // BadValue: $addToSet on something that is not an array
    14,    // TypeMismatch
    52,    // DollarPrefixedFieldName
    55,    // InvalidDBRef
    121,   // DocumentValidationFailure
    171,   // CannotIndexParallelArrays
    10334, // BSONObjectTooLarge
    16755, // a geospatial index cannot read the value
    16766, // a hashed index cannot hold an array
    17419, // too large after the update
    17420, // too large to upsert
    28664, // $concatArrays on something that is not an array
    40081, // $in on something that is not an array
];

/// Judges the failure of an upsert by key.
pub fn judge(error: ItemError, key: &[String]) -> Result<Rejection, Error> {
    let in_another_index = error.code == DUPLICATE_KEY && !error.is_duplicate_in(key);
    if !(in_another_index || PERMANENT.contains(&error.code)) {
        return Err(error.into());
    }
    let info = error
        .info
        .map(|info| format!(" {info}"))
        .unwrap_or_default();
    Ok(Reason::Refused.because(format!(
        "MongoDB error {}: {}{info}",
        error.code, error.message
    )))
}

#[cfg(test)]
mod tests {
    use mongodb::bson::doc;

    use super::*;

    #[test]
    fn only_listed_codes_and_foreign_unique_indexes_reject() {
        let rejects = |code, key_pattern| {
            let error = ItemError {
                code,
                key_pattern,
                ..ItemError::default()
            };
            judge(error, &["name".into()]).is_ok()
        };
        assert!(rejects(121, None));
        assert!(rejects(DUPLICATE_KEY, Some(doc! {"abbs": 1})));
        assert!(!rejects(DUPLICATE_KEY, Some(doc! {"name": 1})));
        for passing in [DUPLICATE_KEY, 13, 50, 112, 10107, 11602, 987_654] {
            assert!(!rejects(passing, None), "{passing}");
        }
    }
}
