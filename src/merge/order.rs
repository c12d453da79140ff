//! The order in which MongoDB compares values, with text compared by its bytes.

use std::cmp::Ordering;

use mongodb::bson::RawBsonRef;

/// A value that sorts, and counts as equal, as it does on the server: 1 equals 1.0.
#[derive(Clone, Copy)]
pub struct Ordered<'a>(pub RawBsonRef<'a>);

impl Ord for Ordered<'_> {
    fn cmp(&self, other: &Self) -> Ordering {
        use RawBsonRef::{Array, Boolean, DateTime, Document, String};
        let by_type = rank(self.0).cmp(&rank(other.0));
        by_type.then_with(|| match (self.0, other.0) {
            (String(a), String(b)) => a.cmp(b),
            (Boolean(a), Boolean(b)) => a.cmp(&b),
            (DateTime(a), DateTime(b)) => a.cmp(&b),
            (Array(a), Array(b)) => {
                let [a, b] = [a, b].map(|list| list.into_iter().flatten().map(Ordered));
                a.cmp(b)
            }
            (Document(a), Document(b)) => {
                let [a, b] = [a, b].map(|fields| {
                    let fields = fields.iter().flatten();
                    fields.map(|(name, value)| (rank(value), name, Ordered(value)))
                });
                a.cmp(b)
            }
            (a, b) => match (number(a), number(b)) {
                (Some(a), Some(b)) => a.partial_cmp(&b).unwrap_or(Ordering::Equal),
                // No message holds any other type, so any fixed order will do.
                _ => format!("{a:?}").cmp(&format!("{b:?}")),
            },
        })
    }
}

/// NaN sorts first. The integer tells apart whole numbers that round to the same double.
fn number(value: RawBsonRef) -> Option<(Option<f64>, i128)> {
    let double = |number: f64| ((!number.is_nan()).then_some(number), number as i128);
    Some(match value {
        RawBsonRef::Int32(number) => double(number.into()),
        RawBsonRef::Int64(number) => (Some(number as f64), number.into()),
        RawBsonRef::Double(number) => double(number),
        RawBsonRef::Decimal128(number) => double(number.to_string().parse().ok()?),
        _ => return None,
    })
}

fn rank(value: RawBsonRef) -> u8 {
    use RawBsonRef::*;
    match value {
        MinKey => 0,
        Undefined => 1,
        Null => 2,
        Int32(_) | Int64(_) | Double(_) | Decimal128(_) => 3,
        String(_) | Symbol(_) => 4,
        Document(_) => 5,
        Array(_) => 6,
        Binary(_) => 7,
        ObjectId(_) => 8,
        Boolean(_) => 9,
        DateTime(_) => 10,
        Timestamp(_) => 11,
        RegularExpression(_) => 12,
        DbPointer(_) => 13,
        JavaScriptCode(_) => 14,
        JavaScriptCodeWithScope(_) => 15,
        MaxKey => 16,
    }
}

impl PartialOrd for Ordered<'_> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Ordered<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Ordered<'_> {}
