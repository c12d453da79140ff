//! The result of one diagnostic. `check` prints these, and `run` logs the warnings at start.

use std::fmt::Display;

use serde::Serialize;

#[derive(Serialize)]
pub struct Finding {
    pub check: &'static str,
    pub status: Status,
    pub detail: String,
    pub remedy: Option<String>,
    /// The name of the input concerned. Set only if there are several inputs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub input: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Ok,
    Warn,
    /// `run` would not work.
    Fail,
}

impl Finding {
    pub fn ok(check: &'static str, detail: impl Display) -> Self {
        Self {
            check,
            status: Status::Ok,
            detail: detail.to_string(),
            remedy: None,
            input: None,
        }
    }

    pub fn warn(check: &'static str, detail: impl Display, remedy: impl Display) -> Self {
        Self {
            status: Status::Warn,
            remedy: Some(remedy.to_string()),
            ..Self::ok(check, detail)
        }
    }

    pub fn fail(check: &'static str, detail: impl Display, remedy: impl Display) -> Self {
        Self {
            status: Status::Fail,
            ..Self::warn(check, detail, remedy)
        }
    }

    /// `oldest` is the oldest supported major and minor version, and `newest` the newest tested major.
    pub fn of_version(check: &'static str, version: &str, oldest: [u32; 2], newest: u32) -> Self {
        let numbers: Vec<u32> = version
            .split('.')
            .map_while(|part| part.parse().ok())
            .collect();
        let [major, minor] = oldest;
        if numbers[..] < oldest[..] {
            let detail = format_args!("{version:?} is not supported");
            Self::warn(check, detail, format_args!("use {major}.{minor} or later"))
        } else if numbers[0] > newest {
            Self::ok(
                check,
                format_args!("{version}, which is newer than the tested versions"),
            )
        } else {
            Self::ok(check, version)
        }
    }
}
