use std::time::Duration;

use lapin::ErrorKind;
use lapin::protocol::AMQPError;

pub(super) const ACCESS_REFUSED: u16 = 403;
pub(super) const NOT_FOUND: u16 = 404;
pub(super) const RESOURCE_LOCKED: u16 = 405;
pub(super) const PRECONDITION_FAILED: u16 = 406;
pub(super) const NOT_ALLOWED: u16 = 530;
pub(super) const INTERNAL_ERROR: u16 = 541;

pub(super) const DEADLINE: Duration = Duration::from_secs(8);

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("RabbitMQ refused the user, password or vhost in amqp.url: {0}")]
    Credentials(String),
    #[error("cannot reach RabbitMQ at {0}")]
    Unreachable(String),
    #[error("RabbitMQ error {code}: {message}")]
    Broker { code: u16, message: String },
    #[error("this version of RabbitMQ fails on {0:?}, which has a character outside Latin-1")]
    Name(String),
    #[error("RabbitMQ did not answer in time")]
    Unanswered,
    #[error("RabbitMQ blocks publishing: it has a memory or disk alarm")]
    Blocked,
    #[error("RabbitMQ did not take a message into the queue {0}, which is full or gone")]
    NotTaken(String),
    #[error(
        "RabbitMQ cancelled the subscription: a message was held past its consumer timeout, or the queue is gone or has moved"
    )]
    Cancelled,
    #[error(
        "reading this dead queue could use up its delivery limit unless its letters can be published anew: {0}"
    )]
    CannotRenew(Box<Self>),
    #[error("there is no room for further large messages: {0}")]
    NoRoom(String),
    #[error("cannot read a message back from its temporary file: {0}")]
    Spool(String),
    /// No retry can help until someone changes the set-up.
    #[error("{0}")]
    Unusable(String),
    #[error(
        "the queue {0} does not answer, so its count of 0 means nothing; its leader's node may be down"
    )]
    NoLeader(String),
    #[error("RabbitMQ's management API: {0}")]
    Management(String),
    #[error("RabbitMQ connection: {0}")]
    Connection(String),
}

impl Error {
    pub fn stops_a_start(&self) -> bool {
        matches!(self, Self::Credentials(_) | Self::Unusable(_))
    }

    /// The broker's `consumer_timeout` closes the channel, or from 4.3 cancels the subscription.
    pub fn may_be_consumer_timeout(&self) -> bool {
        self.is(PRECONDITION_FAILED) || matches!(self, Self::Cancelled)
    }

    /// Some versions crash on the text of a refusal, such as "no queue", that is not all Latin-1.
    pub(super) fn blame_name(self, version: &str, names: &[&str]) -> Self {
        let is_affected = ["3.12.", "3.13.", "4.0."]
            .iter()
            .any(|v| version.starts_with(v));
        let beyond_latin_1 = names.iter().find(|name| name.chars().any(|c| c > '\u{ff}'));
        match beyond_latin_1 {
            Some(name) if is_affected && self.is(INTERNAL_ERROR) => Self::Name(name.to_string()),
            _ => self,
        }
    }

    pub(super) fn is(&self, wanted: u16) -> bool {
        matches!(self, Self::Broker { code, .. } if *code == wanted)
    }
}

impl From<&AMQPError> for Error {
    fn from(error: &AMQPError) -> Self {
        Self::Broker {
            code: error.get_id(),
            message: error.get_message().to_string(),
        }
    }
}

impl From<lapin::Error> for Error {
    fn from(error: lapin::Error) -> Self {
        match error.kind() {
            ErrorKind::ProtocolError(error) => error.into(),
            _ => Self::Connection(error.to_string()),
        }
    }
}

/// Applies `DEADLINE` to a call, because lapin has no timeouts of its own.
pub(super) async fn in_time<T>(call: impl Future<Output = lapin::Result<T>>) -> Result<T, Error> {
    Ok(tokio::time::timeout(DEADLINE, call)
        .await
        .map_err(|_| Error::Unanswered)??)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_affected_versions_internal_error_is_blamed_on_a_name() {
        let blames = |code, version, name| {
            let message = String::new();
            let error = Error::Broker { code, message }.blame_name(version, &["/", name]);
            matches!(error, Error::Name(blamed) if blamed == name)
        };
        assert!(blames(INTERNAL_ERROR, "3.13.7", "公司"));
        assert!(!blames(INTERNAL_ERROR, "3.13.7", "sociétés"));
        assert!(!blames(INTERNAL_ERROR, "4.2.5", "公司"));
        assert!(!blames(NOT_FOUND, "3.13.7", "公司"));
    }
}
