use std::convert::Infallible;
use std::time::Duration;

use mongodb::bson::{self, Document, RawDocument, Utf8Lossy};

use crate::text;

pub const UNAUTHORIZED: i32 = 13;
pub const OBJECT_TOO_LARGE: i32 = 10334;
pub const DUPLICATE_KEY: i32 = 11000;

/// With one of these labels, an error is the server's own trouble whatever its code.
pub(super) const PASSING_LABELS: [&str; 2] = ["SystemOverloadedError", "RetryableWriteError"];

/// After any of these, a write may or may not have happened.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("MongoDB refused the credentials in mongo.url: {0}")]
    Credentials(String),
    /// No retry can succeed until a setting, a certificate or the server's set-up changes.
    #[error("MongoDB: {cause}; {remedy}")]
    Setup { cause: String, remedy: &'static str },
    /// It closes each new connection, which a wrong setting or a passing fault can cause.
    #[error("MongoDB: {cause}; {remedy}")]
    HungUp { cause: String, remedy: &'static str },
    #[error("MongoDB error {code}: {message}")]
    Server { code: i32, message: String },
    /// An error from the server that says nothing about what was sent, whatever its code.
    #[error("{0}")]
    Passing(String),
    #[error("MongoDB did not confirm the write: {0}")]
    Unconfirmed(String),
    #[error("MongoDB did not answer within {} s", .0.as_secs())]
    Unanswered(Duration),
    /// The driver could not write the command or read its reply.
    #[error("MongoDB: {0}")]
    Unreadable(String),
    #[error("MongoDB: {0}")]
    Other(String),
}

impl Error {
    pub fn code(&self) -> Option<i32> {
        match self {
            Self::Server { code, .. } => Some(*code),
            _ => None,
        }
    }

    /// The error for a `writeConcernError` in a reply.
    pub(super) fn of_write_concern(failure: &RawDocument) -> Self {
        let cause = match failure.get_str("errmsg") {
            Ok(message) => text::excerpt(message, 300),
            Err(_) => describe(failure),
        };
        match failure.get_i32("code") {
            // UnknownReplWriteConcern, UnsatisfiableWriteConcern
            Ok(79 | 100) => Self::Setup {
                cause: format!("the replica set cannot meet the write concern ({cause})"),
                remedy: "remove w from mongo.url",
            },
            _ => Self::Unconfirmed(cause),
        }
    }
}

impl From<bson::error::Error> for Error {
    fn from(error: bson::error::Error) -> Self {
        Self::Unreadable(text::excerpt(&error.to_string(), 300))
    }
}

impl From<Infallible> for Error {
    fn from(never: Infallible) -> Self {
        match never {}
    }
}

/// The start of a part of a reply, for a message.
pub(super) fn describe(part: &RawDocument) -> String {
    // A `Document` takes many times the memory of its bytes.
    const MAX_PARSED_BYTES: usize = 256 << 10;
    if part.as_bytes().len() > MAX_PARSED_BYTES {
        return "(the details are too long to show)".into();
    }
    let parsed = Utf8Lossy::<Document>::try_from(part);
    parsed.map_or_else(|_| String::new(), |p| text::excerpt(&p.to_string(), 1000))
}
