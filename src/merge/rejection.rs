use std::sync::LazyLock;

use regex::Regex;

/// Why a message cannot be stored, however often it is tried.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{}: {detail}", reason.as_str())]
pub struct Rejection {
    pub reason: Reason,
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reason {
    Malformed,
    Invalid,
    TooLarge,
    Refused,
    Unmatched,
}

impl Reason {
    pub const ALL: [Self; 5] = [
        Self::Malformed,
        Self::Invalid,
        Self::TooLarge,
        Self::Refused,
        Self::Unmatched,
    ];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Malformed => "malformed",
            Self::Invalid => "invalid",
            Self::TooLarge => "too_large",
            Self::Refused => "refused",
            Self::Unmatched => "unmatched",
        }
    }

    pub fn because(self, detail: impl Into<String>) -> Rejection {
        Rejection {
            reason: self,
            detail: detail.into(),
        }
    }
}

impl Rejection {
    /// Names the record of an array that is at fault.
    pub fn at_index(self, index: usize) -> Self {
        let detail = format!("record at index {index}: {}", self.detail);
        Self { detail, ..self }
    }

    /// What the details of all rejections for one cause have in common: their words and the names
    /// of their fields, without values and positions. It reads the text, because that is all that a
    /// dead letter has.
    pub fn cause(detail: &str) -> String {
        static PARTS: LazyLock<Result<Regex, regex::Error>> = LazyLock::new(|| {
            // The names are ours in backticks, and those in a validator's report.
            let name = r#"`[^`]*`|"propertyName": "[^"]*"|"\w+": "#;
            let value = r#"^record at index|, not .*|"(\\.|[^"\\])*"?|\PL"#;
            Regex::new(&format!("(?s)(?<name>{name})|{value}"))
        });
        (PARTS.as_ref()).map_or(detail.into(), |parts| {
            parts.replace_all(detail, "$name").into()
        })
    }
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;

    #[test]
    fn details_have_one_cause_if_they_differ_only_in_values_and_positions() {
        let causes: [&[&str]; 8] = [
            &[
                r#"`staff` must be a number, or text such as "-12.5", not "many""#,
                r#"record at index 7: `staff` must be a number, or text such as "-12.5", not [true]"#,
            ],
            &[r#"`line1` must be a number, not "x""#],
            &[r#"`line2` must be a number, not "x""#],
            &[
                r#"`name` is missing; the fields are ["a", "`b\""]"#,
                r#"`name` is missing; the fields are ["名称", "cut sh…"#,
                "`name` is missing; the fields are []",
            ],
            &[
                "broken JSON: expected value at line 1 column 2",
                "broken JSON: expected value at line 30 column 41",
            ],
            &[
                r#"E11000 duplicate key error index: code_1 dup key: { code: "a" }"#,
                r#"E11000 duplicate key error index: code_1 dup key: { code: 5 }"#,
            ],
            &[
                r#"failed validation { "propertyName": "city", "consideredValue": "a" }"#,
                r#"failed validation { "propertyName": "city", "consideredValue": "b" }"#,
            ],
            &[r#"failed validation { "propertyName": "code", "consideredValue": "a" }"#],
        ];
        for details in causes {
            assert!(
                details.iter().map(|d| Rejection::cause(d)).all_equal(),
                "{details:?}"
            );
        }
        assert!(
            causes
                .iter()
                .map(|details| Rejection::cause(details[0]))
                .all_unique()
        );
    }
}
