//! The one place that says what an error from MongoDB means for a write.

use crate::mongo::{DUPLICATE_KEY, Error, ItemError};

const BAD_VALUE: i32 = 2;
const TYPE_MISMATCH: i32 = 14;
const MAX_TIME_EXPIRED: i32 = 50;

#[derive(Clone, Debug)]
pub struct Failure {
    pub class: Class,
    /// Zero if the error is not the server's.
    pub code: i32,
    pub detail: String,
    /// It came through `mongos`, so another record of the batch may have caused it.
    pub may_be_shared: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Class {
    /// A fault of the server or the way to it, which will pass.
    Server,
    /// MongoDB will never take this record, unless a race or a stale read is the cause.
    Permanent,
    /// Any other error for this record. The fault may be its own or the server's. That includes
    /// "too large", since the worker sends no document that it knows to be.
    Unknown,
    /// The command failed as a whole, and may succeed in smaller parts.
    Batch,
}

/// The server cannot take writes. Here and below, the names are those of its `error_codes.yml`.
pub fn is_outage(code: i32) -> bool {
    matches!(
        code,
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
        | 462 | 8000 | 14031
    )
}

/// The server sheds load, or asks for a retry.
pub fn is_overload(code: i32) -> bool {
    matches!(
        code,
        // AdmissionQueueOverflow, RateLimitExceeded, PooledConnectionAcquisitionRejected
        433 | 449 | 450
        // Atlas's load shedding, and Azure Cosmos DB's limit on the rate of requests
        | 463 | 473 | 16500
        // ResourceExhausted, MigrationBlockingOperationCoordinatorCleaningUp,
        // PooledConnectionAcquisitionExceededTimeLimit, UpdatesStillPending
        | 402 | 406 | 407 | 412
        // InterruptedDueToReshardingCriticalSection, RetriableRemoteCommandFailure,
        // InterruptedDueToFCVChange
        | 453 | 91331 | 10045600
    )
}

fn class_of(code: i32) -> Class {
    match code {
        _ if is_outage(code) || is_overload(code) => Class::Server,
        BAD_VALUE | TYPE_MISMATCH
        // DollarPrefixedFieldName, InvalidDBRef
        | 52 | 55
        // DocumentValidationFailure, CannotIndexParallelArrays
        | 121 | 171
        // A value that a geospatial index cannot take, before and from 9.0, or a hashed index
        | 16755 | 510 | 16766 => Class::Permanent,
        _ => Class::Unknown,
    }
}

impl Failure {
    pub fn new(class: Class, code: i32, detail: impl ToString) -> Self {
        Self {
            class,
            code,
            detail: detail.to_string(),
            may_be_shared: false,
        }
    }

    /// A duplicate key has one code, and a class by its index.
    pub fn is_like(&self, other: &Self) -> bool {
        (self.code, self.class) == (other.code, other.class)
    }

    /// `mongos` reports a shard's error for a whole command as one for each statement. BadValue and
    /// TypeMismatch can be about a whole command, so there they do not show that a record is at fault.
    pub(super) fn note_mongos(&mut self, is_alone: bool) {
        self.may_be_shared = !is_alone;
        if self.class == Class::Permanent && [BAD_VALUE, TYPE_MISMATCH].contains(&self.code) {
            self.class = Class::Unknown;
        }
    }
}

/// Whether a command failed for lack of time, which its size or an outage can cause.
pub fn is_timeout(error: &Error) -> bool {
    matches!(error, Error::Unanswered(_)) || error.code() == Some(MAX_TIME_EXPIRED)
}

/// The failure of one statement.
pub fn statement_failure(error: ItemError, key: &[String], is_alone: bool) -> Failure {
    let class = match error.code {
        _ if error.is_passing => Class::Server,
        DUPLICATE_KEY if !error.is_duplicate_in(key) => Class::Permanent,
        // It also strikes a statement for the time that its neighbours took.
        MAX_TIME_EXPIRED if !is_alone => Class::Batch,
        code => class_of(code),
    };
    Failure::new(class, error.code, Error::from(error))
}

/// The failure of a whole command. Even a code that is permanent for a statement proves nothing
/// here, since it need not be about any one of them.
pub fn command_failure(error: &Error, is_alone: bool) -> Failure {
    let code = error.code().unwrap_or_default();
    let class = match error {
        Error::Server { .. } if class_of(code) == Class::Server => Class::Server,
        Error::Server { .. } | Error::Unreadable(_) if !is_alone => Class::Batch,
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
            (10334, "", [Unknown, Unknown, Batch, Unknown]),
            (987_654, "", [Unknown, Unknown, Batch, Unknown]),
            (MAX_TIME_EXPIRED, "", [Batch, Server, Server, Server]),
            (13, "", [Server; 4]),
            (11602, "", [Server; 4]),
            (433, "", [Server; 4]),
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
