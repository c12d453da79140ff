use std::time::Duration;

use mongodb::bson;
use mongodb::error::ErrorKind;

use crate::record::text;

pub const UNAUTHORIZED: i32 = 13;
pub const DUPLICATE_KEY: i32 = 11000;

/// After any of these, a write may or may not have happened.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("MongoDB refused the credentials in mongo.url: {0}")]
    Credentials(String),
    #[error("MongoDB error {code}: {message}")]
    Server { code: i32, message: String },
    #[error("MongoDB did not confirm the write: {0}")]
    Unconfirmed(String),
    #[error("MongoDB did not answer within {} s", .0.as_secs())]
    Unanswered(Duration),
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
}

impl From<mongodb::error::Error> for Error {
    fn from(error: mongodb::error::Error) -> Self {
        match *error.kind {
            ErrorKind::Authentication { message, .. } => Self::Credentials(message),
            ErrorKind::Command(failure) if failure.message.contains("requires authentication") => {
                Self::Credentials(failure.message)
            }
            ErrorKind::Command(failure) => Self::Server {
                code: failure.code,
                // The server quotes the whole command that it refused.
                message: text::excerpt(&failure.message, 300),
            },
            other => Self::Other(text::excerpt(&other.to_string(), 600)),
        }
    }
}

impl From<bson::error::Error> for Error {
    fn from(error: bson::error::Error) -> Self {
        Self::Other(error.to_string())
    }
}
