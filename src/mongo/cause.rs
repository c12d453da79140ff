//! Turns the driver's errors into ours. It gives the cause of a failed connection only as text.

use itertools::Itertools;
use mongodb::error::ErrorKind;

use super::error::{Error, PASSING_LABELS, UNAUTHORIZED};
use crate::text;

/// BadValue, UserNotFound, Unauthorized, ProtocolError, AuthenticationFailed, MechanismUnavailable
/// and AtlasError. With any other code, such as a shutdown's, the login was cut short.
const LOGIN_REFUSALS: [i32; 7] = [2, 11, UNAUTHORIZED, 17, 18, 334, 8000];

const FIX_CLIENT_CERTIFICATE: &str = "set tlsCertificateKeyFile in mongo.url to a current client \
    certificate from a CA that the server trusts, with its key";

/// A word in the TLS library's error, what it means, and the remedy. The first match counts.
const CERTIFICATE_FAULTS: [(&str, &str, &str); 11] = [
    (
        "UnsupportedCertVersion",
        "the server's certificate is X.509 version 1",
        "reissue it as version 3, with the host's name in a subjectAltName extension",
    ),
    (
        "CaUsedAsEndEntity",
        "the server's certificate is marked as a CA",
        "reissue it with basicConstraints=CA:FALSE and the host's name in subjectAltName",
    ),
    (
        "UnknownIssuer",
        "the server's certificate is not from a trusted CA",
        "set tlsCAFile in mongo.url to its CA, because the system's CA store is not used",
    ),
    (
        "not valid for name",
        "the server's certificate is for another host",
        "use a name from its subjectAltName in mongo.url, or reissue it with this one",
    ),
    (
        "certificate expired",
        "the server's certificate has expired",
        "renew it, or fix this host's clock",
    ),
    (
        "invalid peer certificate",
        "the server's certificate is not valid",
        "check that tlsCAFile in mongo.url is its CA and that this host's clock is right, or reissue it",
    ),
    (
        "alert: UnknownCA",
        "the server does not trust the client certificate",
        FIX_CLIENT_CERTIFICATE,
    ),
    (
        "alert: DecryptError",
        "the server cannot verify the client certificate",
        FIX_CLIENT_CERTIFICATE,
    ),
    (
        "alert: Certificate",
        "the server refused the client certificate",
        FIX_CLIENT_CERTIFICATE,
    ),
    (
        "alert: BadCertificate",
        "the server refused the client certificate",
        FIX_CLIENT_CERTIFICATE,
    ),
    (
        "alert: UnsupportedCertificate",
        "the server refused the client certificate",
        FIX_CLIENT_CERTIFICATE,
    ),
];

/// A word in the error of a closed connection, what it means, and the remedy. mongod gives no other
/// answer to a client whose TLS it refuses.
const HANG_UPS: [(&str, &str, &str); 3] = [
    (
        "close_notify",
        "closes the connection after the TLS handshake, as it does for a missing or refused client certificate",
        FIX_CLIENT_CERTIFICATE,
    ),
    (
        "tls handshake eof",
        "closes the connection during the TLS handshake",
        "if the server is up but has no TLS, turn that on or remove the TLS options from mongo.url",
    ),
    (
        "unexpected end of file",
        "closes the connection without an answer",
        "if the server is up and requires TLS, add tls=true to mongo.url",
    ),
];

/// The server's own code for a failed login, which the driver keeps only in the error's source.
fn login_code(error: &mongodb::error::Error) -> Option<i32> {
    let source = std::error::Error::source(error)?;
    match &*source.downcast_ref::<Box<mongodb::error::Error>>()?.kind {
        ErrorKind::Command(failure) => Some(failure.code),
        _ => None,
    }
}

/// The server quotes the whole command that it refused, which says little and can hold records.
fn without_command(message: &str) -> String {
    match message.split_once(" to execute command { ") {
        Some((refusal, command)) => {
            let verb_and_collection = command.split(',').next().unwrap_or_default();
            format!(
                "{refusal} to execute {}",
                text::excerpt(verb_and_collection, 200)
            )
        }
        None => text::excerpt(message, 300),
    }
}

impl From<mongodb::error::Error> for Error {
    fn from(error: mongodb::error::Error) -> Self {
        let is_cut_short = login_code(&error).is_some_and(|code| !LOGIN_REFUSALS.contains(&code));
        let is_passing = PASSING_LABELS
            .iter()
            .any(|label| error.contains_label(label));
        match *error.kind {
            ErrorKind::Authentication { message, .. } if is_cut_short => {
                Self::Other(format!("the login was interrupted: {message}"))
            }
            ErrorKind::Authentication { message, .. } => Self::Credentials(message),
            ErrorKind::ServerSelection { message, .. } => of_selection(&message),
            ErrorKind::ConnectionPoolCleared { message, .. } => of_connection(&message),
            ErrorKind::Io(error) => of_connection(&error.to_string()),
            ErrorKind::InvalidTlsConfig { message, .. } => of_tls_files(&message),
            ErrorKind::Command(failure) if failure.message.contains("requires authentication") => {
                Self::Credentials(failure.message)
            }
            ErrorKind::Command(failure) => {
                let (code, message) = (failure.code, without_command(&failure.message));
                match (Self::Server { code, message }, is_passing) {
                    (error, true) => Self::Passing(error.to_string()),
                    (error, false) => error,
                }
            }
            ErrorKind::InvalidResponse { message, .. } => {
                Self::Unreadable(text::excerpt(&message, 300))
            }
            ErrorKind::Bson(error) => error.into(),
            other => Self::Other(text::excerpt(&other.to_string(), 300)),
        }
    }
}

/// The text after `start`, up to the first `end`.
fn between<'a>(text: &'a str, start: &str, end: &str) -> Option<&'a str> {
    text.split_once(start)?.1.split(end).next()
}

/// The message of a driver error that is quoted in another, without its labels and sources.
fn quoted_error(text: &str) -> Option<&str> {
    between(text, "Kind: ", ", labels: ").map(|kind| kind.trim_start_matches("I/O error: "))
}

fn certificate_fault(message: &str) -> Option<Error> {
    let mut faults = CERTIFICATE_FAULTS.iter();
    let (_, meaning, remedy) = faults.find(|(word, ..)| message.contains(word))?;
    let cause = format!("{meaning} ({})", text::excerpt(message, 200));
    Some(Error::Setup { cause, remedy })
}

/// A connection broke, or could not be made.
fn of_connection(message: &str) -> Error {
    let message = quoted_error(message).unwrap_or(message);
    // The TLS library adds a link to its manual.
    let message = message.split(": https://").next().unwrap_or(message);
    let other = || format!("the connection failed: {}", text::excerpt(message, 200));
    certificate_fault(message).unwrap_or_else(|| Error::Other(other()))
}

/// No server could be chosen. The message describes each one that the driver knows of.
fn of_selection(message: &str) -> Error {
    let servers = message.split("{ Address: ").skip(1).map(|server| {
        let address = server.split(',').next().unwrap_or_default();
        let kind = between(server, "Type: ", ",").unwrap_or_default();
        let state = quoted_error(server).unwrap_or(match kind.trim_end_matches([' ', '}', ']']) {
            "Unknown" => "no answer",
            "RsSecondary" => "a secondary",
            "RsArbiter" => "an arbiter",
            "RsGhost" => "not yet a member of a replica set",
            "RsOther" => "a member that takes no requests",
            other => other,
        });
        (state, address)
    });
    let servers = servers.sorted().collect_vec();
    let Some((first_state, first_address)) = servers.first() else {
        return Error::Other(match between(message, "Set Name: ", ",") {
            Some(set) => format!(
                "no host in mongo.url is a member of the replica set {}; fix replicaSet there",
                set.trim_end_matches([' ', '}'])
            ),
            None => "no host in mongo.url is a member of a replica set or a mongos".into(),
        });
    };
    // While some server fails for another reason, it may yet become usable.
    if servers
        .iter()
        .all(|(state, _)| certificate_fault(state).is_some())
    {
        return of_connection(first_state);
    }
    let is_everywhere = |word| servers.iter().all(|(state, _)| state.contains(word));
    if let Some((_, meaning, remedy)) = HANG_UPS.iter().find(|(word, ..)| is_everywhere(word)) {
        let cause = format!("{first_address} {meaning}");
        return Error::HungUp { cause, remedy };
    }
    let states = servers.chunk_by(|a, b| a.0 == b.0).map(|alike| {
        let addresses = alike.iter().map(|(_, address)| address).join(", ");
        format!("{addresses}: {}", alike[0].0)
    });
    let states = text::excerpt(&states.collect_vec().join("; "), 300);
    Error::Other(if message.contains("Type: Rs") {
        format!("there is no primary: {states}")
    } else {
        format!("cannot reach {states}")
    })
}

/// The driver could not load the files that the URL names.
fn of_tls_files(message: &str) -> Error {
    let (meaning, remedy) = if message.contains("UnsupportedCertVersion") {
        (
            "the client certificate in tlsCertificateKeyFile is X.509 version 1",
            "reissue it as version 3, by giving `openssl x509 -req` an -extfile that says \
             extendedKeyUsage=clientAuth",
        )
    } else if message.contains("crypt") {
        (
            "the key in tlsCertificateKeyFile cannot be decrypted",
            "fix tlsCertificateKeyFilePassword in mongo.url, or remove it for a plain key; \
             `openssl pkcs8 -topk8 -v2 aes256` converts a key in an older format",
        )
    } else {
        (
            "the TLS files in mongo.url cannot be used",
            "give PEM files, with the client certificate and its own key together in \
             tlsCertificateKeyFile, and tlsCertificateKeyFilePassword if the key is encrypted",
        )
    };
    let cause = format!("{meaning} ({})", text::excerpt(message, 200));
    Error::Setup { cause, remedy }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_members_certificate_is_no_reason_to_give_up_on_the_set() {
        let failed = |address, why| {
            format!(
                "{{ Address: {address}, Type: Unknown, Error: Kind: I/O error: {why}, labels: {{}} }}"
            )
        };
        let expired = failed("a:1", "invalid peer certificate: certificate expired");
        let others = [
            failed("c:1", "refused"),
            failed("b:1", "refused"),
            "{ Address: d:1, Type: RsSecondary, Average RTT: 1ms }".into(),
        ];
        assert!(matches!(of_selection(&expired), Error::Setup { .. }));
        assert_eq!(
            of_selection(&format!("{expired}, {}", others.join(", "))).to_string(),
            "MongoDB: there is no primary: d:1: a secondary; \
             a:1: invalid peer certificate: certificate expired; b:1, c:1: refused"
        );
    }
}
