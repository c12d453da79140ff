//! The one place that says what an error from MongoDB means for a write.

use super::{Class, Failure};
use crate::mongo::{DUPLICATE_KEY, Error, ItemError, OBJECT_TOO_LARGE};
use crate::record::rule::CONFLICT_MARK;

const MAX_TIME_EXPIRED: i32 = 50;
const CONVERSION_FAILURE: i32 = 241;

/// The names are those of MongoDB's `error_codes.yml`.
fn class_of(code: i32) -> Class {
    match code {
        // HostUnreachable, HostNotFound, NetworkTimeout, ConnectionError, SocketException
        6 | 7 | 89 | 384 | 9001
        // CallbackCanceled, ShutdownInProgress, PrimarySteppedDown, NotWritablePrimary, NotPrimary*
        | 90 | 91 | 189 | 10107 | 13435 | 13436
        // FailedToSatisfyReadPreference, ReadConcernMajorityNotAvailableYet, Interrupted*
        | 133 | 134 | 11600 | 11601 | 11602
        // ShardNotFound, NoProgressMade, RemoteResultsUnavailable, Stale*
        | 70 | 82 | 83 | 63 | 150 | 249 | 13388
        // LockTimeout, LockBusy, WriteConflict, ConflictingOperationInProgress, TemporarilyUnavailable
        | 24 | 46 | 112 | 117 | 365
        // NamespaceNotFound, QueryPlanKilled, DatabaseDropPending
        | 26 | 175 | 215
        // NetworkInterfaceExceededTimeLimit, ExceededTimeLimit
        | MAX_TIME_EXPIRED | 202 | 262
        // WriteConcernTimeout, UnknownReplWriteConcern, UnsatisfiableWriteConcern
        | 64 | 79 | 100
        // Unauthorized, AuthenticationFailed, UserWritesBlocked, ReauthenticationRequired
        | 13 | 18 | 371 | 391
        // IngressRequestRateLimitExceeded, AtlasError (its quotas), OutOfDiskSpace
        | 462 | 8000 | 14031 => Class::Server,

        // BadValue, TypeMismatch, DollarPrefixedFieldName, InvalidDBRef
        2 | 14 | 52 | 55
        // DocumentValidationFailure, CannotIndexParallelArrays, and a rule's own refusal
        | 121 | 171 | CONVERSION_FAILURE
        // A value that a geospatial or a hashed index cannot take
        | 16755 | 16766
        // A document that is too large
        | OBJECT_TOO_LARGE | 17419 | 17420 => Class::Permanent,

        _ => Class::Unknown,
    }
}

/// No record is ever rejected for such a code.
pub fn is_server_fault(code: i32) -> bool {
    class_of(code) == Class::Server
}

/// Whether a command failed for lack of time, which its size or an outage can cause.
pub fn is_timeout(error: &Error) -> bool {
    matches!(error, Error::Unanswered(_)) || error.code() == Some(MAX_TIME_EXPIRED)
}

/// The failure of one statement.
pub fn statement_failure(error: ItemError, key: &[String], is_alone: bool) -> Failure {
    let class = match error.code {
        DUPLICATE_KEY if !error.is_duplicate_in(key) => Class::Permanent,
        // These also strike a statement for its neighbours' size, or for their time.
        OBJECT_TOO_LARGE | MAX_TIME_EXPIRED if !is_alone => Class::Batch,
        code => class_of(code),
    };
    let code = error.code;
    let message = match error.message.split(CONFLICT_MARK).nth(1) {
        Some(reason) if code == CONVERSION_FAILURE => reason.into(),
        _ => error.message,
    };
    Failure::new(class, code, Error::Server { code, message })
}

/// The failure of a whole command. Even a code that is permanent for a statement proves nothing
/// here, since it need not be about any one of them.
pub fn command_failure(error: &Error, is_alone: bool) -> Failure {
    let code = error.code().unwrap_or_default();
    let class = match error {
        Error::Server { .. } if is_server_fault(code) => Class::Server,
        Error::Server { .. } | Error::Unreadable(_) if !is_alone => Class::Batch,
        Error::Server { .. } if code == OBJECT_TOO_LARGE => Class::Permanent,
        Error::Server { .. } | Error::Unreadable(_) => Class::Unknown,
        _ => Class::Server,
    };
    Failure::new(class, code, error)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_code_means_less_for_a_command_than_for_a_statement() {
        use Class::*;
        // The class for a statement among others and alone, then likewise for a command.
        for (code, index, classes) in [
            (121, "", [Permanent, Permanent, Batch, Unknown]),
            (
                DUPLICATE_KEY,
                "abbs",
                [Permanent, Permanent, Batch, Unknown],
            ),
            (DUPLICATE_KEY, "name", [Unknown, Unknown, Batch, Unknown]),
            (OBJECT_TOO_LARGE, "", [Batch, Permanent, Batch, Permanent]),
            (987_654, "", [Unknown, Unknown, Batch, Unknown]),
            (MAX_TIME_EXPIRED, "", [Batch, Server, Server, Server]),
            (13, "", [Server; 4]),
            (11602, "", [Server; 4]),
        ] {
            let item = || ItemError {
                code,
                index_fields: Some(vec![index.into()]),
                ..ItemError::default()
            };
            let statement = |alone| statement_failure(item(), &["name".into()], alone).class;
            let command = |alone| command_failure(&item().into(), alone).class;
            let found = [
                statement(false),
                statement(true),
                command(false),
                command(true),
            ];
            assert_eq!(found, classes, "{code}");
        }
    }
}
