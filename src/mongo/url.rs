//! Reads a connection string as leniently as other drivers do, except where security is at stake.

use std::hash::{DefaultHasher, Hash, Hasher};

use anyhow::{Context, anyhow, bail, ensure};
use itertools::Itertools;
use mongodb::options::{ConnectionString, Tls};

use crate::setting_types;

/// The driver's own message can quote a part of the password.
const MALFORMED: &str = "mongo.url does not parse; write mongodb://user:password@host:port/database?options, \
    with the user, the password and the options' values percent-encoded";

/// An option with one of these in its name is never ignored.
const SECURITY_WORDS: [&str; 11] = [
    "allowedhosts",
    "auth",
    "cert",
    "crypt",
    "gssapi",
    "password",
    "proxy",
    "ssl",
    "tls",
    "tsl",
    "user",
];

#[derive(Clone)]
pub struct Url {
    pub parsed: ConnectionString,
    /// The names of the options that were left out.
    pub ignored: Vec<String>,
    /// Changes with the text, and with the contents of the certificate files.
    pub fingerprint: u64,
}

/// One `name=value` of the query.
struct UrlOption<'a> {
    /// In lower case.
    key: String,
    value: String,
    /// What a message may call it.
    label: &'a str,
}

impl Url {
    pub fn parse(text: &str) -> anyhow::Result<Self> {
        let (base, query) = text.split_once('?').unwrap_or((text, ""));
        let parse = |options: &[UrlOption]| {
            let mut pairs = options.iter().map(|o| format!("{}={}", o.key, o.value));
            ConnectionString::parse(format!("{base}?{}", pairs.join("&")))
        };
        let (mut options, mut ignored) = (split(query)?, Vec::new());
        if options.iter().any(UrlOption::turns_tls_off) {
            options.retain(|option| !option.is_moot_without_tls());
        }
        let verifies_nothing = options.iter().any(UrlOption::turns_verification_off);
        options.retain_mut(|option| option.translate(verifies_nothing));
        ignored.extend(options.extract_if(.., |option| option.is_unused()));
        let mut options = without_repeats(options);

        if parse(&options).is_err() {
            match parse(&[]) {
                Err(error) if !text.contains('@') && base.contains("://") => {
                    bail!("mongo.url does not parse: {}", error.kind)
                }
                parsed => parsed.map_err(|_| anyhow!(MALFORMED))?,
            };
            let is_refused = |option: &mut UrlOption| parse(std::slice::from_ref(option)).is_err();
            ignored.extend(options.extract_if(.., is_refused));
        }
        // An ignored option with an `@` is probably the rest of a password that has a bare `?` in
        // it.
        let has_at = |option: &UrlOption| option.key.contains('@') || option.value.contains('@');
        ensure!(!ignored.iter().any(has_at), MALFORMED);
        if let Some(option) = ignored.iter().find(|option| option.bears_on_security()) {
            bail!(
                "mongo.url: {} is not supported, or not with this value or this login. \
                 It bears on security, so it is not ignored; remove it or fix it",
                option.label
            );
        }
        let parsed = parse(&options)
            .map_err(|error| anyhow!("mongo.url has options that conflict: {}", error.kind))?;
        Ok(Self {
            fingerprint: fingerprint(text, &parsed)?,
            ignored: ignored.iter().map(|option| option.label.into()).collect(),
            parsed,
        })
    }
}

fn split(query: &str) -> anyhow::Result<Vec<UrlOption<'_>>> {
    // Older drivers separate options with semicolons.
    let has_semicolons = !query.contains('&') && query.split(';').all(|pair| pair.contains('='));
    let pairs = query.split(if has_semicolons { ';' } else { '&' });
    let mut options = Vec::<UrlOption>::new();
    for pair in pairs.filter(|pair| !pair.is_empty()) {
        let (name, value) = pair.split_once('=').context(MALFORMED)?;
        // A name that follows a password could be the rest of it, after a bare `&`.
        let label = if options.last().is_some_and(|o| o.key.contains("password")) {
            "the option after the password"
        } else {
            name
        };
        let (key, value) = (name.to_lowercase(), value.into());
        options.push(UrlOption { key, value, label });
    }
    Ok(options)
}

/// The last value wins. Two values that bear on security both stay, for the driver to refuse.
fn without_repeats(options: Vec<UrlOption>) -> Vec<UrlOption> {
    let identity = |o: &UrlOption| {
        (
            o.key.clone(),
            o.bears_on_security().then(|| o.value.clone()),
        )
    };
    let mut last: Vec<_> = options.into_iter().rev().unique_by(identity).collect();
    last.reverse();
    last
}

fn fingerprint(text: &str, url: &ConnectionString) -> anyhow::Result<u64> {
    let mut hasher = DefaultHasher::new();
    text.hash(&mut hasher);
    if let Some(Tls::Enabled(tls)) = &url.tls {
        for path in tls.ca_file_path.iter().chain(&tls.cert_key_file_path) {
            let pem = setting_types::read_text(path).context("mongo.url")?;
            pem.hash(&mut hasher);
        }
    }
    Ok(hasher.finish())
}

impl UrlOption<'_> {
    fn bears_on_security(&self) -> bool {
        SECURITY_WORDS.iter().any(|word| self.key.contains(word))
    }

    fn turns_tls_off(&self) -> bool {
        ["tls", "ssl"].contains(&&*self.key) && self.value == "false"
    }

    /// Tools write these switches with their defaults, whether or not TLS is on.
    fn is_moot_without_tls(&self) -> bool {
        let switches = [
            "tlsinsecure",
            "tlsallowinvalidcertificates",
            "tlsallowinvalidhostnames",
            "tlsdisableocspendpointcheck",
        ];
        switches.contains(&&*self.key) && self.value == "false"
    }

    fn turns_verification_off(&self) -> bool {
        ["tlsinsecure", "tlsallowinvalidcertificates"].contains(&&*self.key) && self.value == "true"
    }

    /// Rewrites an option that the driver would refuse although it can do what is asked. `false` if
    /// the option is to be dropped.
    fn translate(&mut self, verifies_nothing: bool) -> bool {
        match (&*self.key, &*self.value) {
            ("authmechanism", "DEFAULT") => return false,
            ("tlsallowinvalidhostnames", "true") if !verifies_nothing => {}
            // These ask for what the driver does anyway, but like any TLS option they turn TLS on.
            ("tlsallowinvalidhostnames", "true" | "false")
            | ("tlsdisableocspendpointcheck", "true") => {
                (self.key, self.value) = ("tls".into(), "true".into());
            }
            ("compressors", names) => {
                let is_known = |name: &&str| ["snappy", "zlib", "zstd"].contains(name);
                let names = names.to_lowercase().replace("%2c", ",");
                self.value = names.split(',').filter(is_known).join(",");
            }
            _ => {}
        }
        true
    }

    /// Whether to leave it out although the driver would parse it.
    fn is_unused(&self) -> bool {
        match &*self.key {
            // Each command has a deadline of its own, and no UUID is written.
            "sockettimeoutms" | "uuidrepresentation" => true,
            // Every read decides a write, so it goes to the primary.
            "readpreference" => !self.value.eq_ignore_ascii_case("primary"),
            "readpreferencetags" | "maxstalenessseconds" => true,
            // Other drivers take it for "no limit".
            "maxpoolsize" => self.value == "0",
            _ => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(query: &str) -> anyhow::Result<Url> {
        Url::parse(&format!("mongodb://u:hunter2@h/db?{query}"))
    }

    #[test]
    fn each_query_means_what_a_plain_one_does() {
        for (query, plain, ignored) in [
            ("w=1&", "w=1", ""),
            ("w=1;appName=a", "w=1&appName=a", ""),
            ("appName=a;b", "appName=a%3Bb", ""),
            ("appName=@a@&x=1", "appName=%40a%40", "x"),
            ("w=1&W=2", "w=2", ""),
            (
                "authMechanism=DEFAULT&readPreference=primary",
                "readPreference=primary",
                "",
            ),
            ("compressors=lz4%2Czstd,zlib", "compressors=zstd,zlib", ""),
            ("compressors=lz4", "", "compressors"),
            (
                "timeoutMS=1&socketTimeoutMS=1",
                "",
                "socketTimeoutMS timeoutMS",
            ),
            ("uuidRepresentation=standard", "", "uuidRepresentation"),
            ("maxPoolSize=0&retryReads=no", "", "maxPoolSize retryReads"),
            ("tlsAllowInvalidHostnames=false", "tls=true", ""),
            ("tls=false&tlsAllowInvalidHostnames=false", "tls=false", ""),
            ("tlsInsecure=false&ssl=false", "tls=false", ""),
            (
                "tls=false&tlsAllowInvalidCertificates=false",
                "tls=false",
                "",
            ),
            ("tls=true&tlsDisableOCSPEndpointCheck=true", "tls=true", ""),
            (
                "tlsInsecure=true&tlsAllowInvalidHostnames=true",
                "tlsInsecure=true",
                "",
            ),
        ] {
            let url = parse(query).unwrap();
            let plain = ConnectionString::parse(format!("mongodb://u:hunter2@h/db?{plain}"));
            let texts = [url.parsed, plain.unwrap()].map(|url| url.to_unredacted_string());
            assert_eq!(texts[0], texts[1], "{query}");
            assert_eq!(url.ignored.join(" "), ignored, "{query}");
        }
    }

    #[test]
    fn what_bears_on_security_is_refused_by_name_and_no_secret_is_quoted() {
        for (query, mention) in [
            ("tlsCRLFile=hunter2", "tlsCRLFile"),
            ("tlsAllowInvalidHostnames=true", "tlsAllowInvalidHostnames"),
            ("ssl_ca_certs=hunter2", "ssl_ca_certs"),
            ("tls=hunter2", ": tls is"),
            ("authMechanism=hunter2", "authMechanism"),
            ("proxyPassword=hunter2", "proxyPassword"),
            ("tls=true&tls=false", "conflict"),
            ("tls=false&tlsCAFile=ca.pem", "conflict"),
            (
                "tlsCertificateKeyFilePassword=a&hunter2tls=b",
                "after the password",
            ),
            ("hunter2", "percent-encoded"),
        ] {
            let error = parse(query).err().unwrap().to_string();
            assert!(
                error.contains(mention) && !error.contains("hunter2"),
                "{error}"
            );
        }
        let error = Url::parse("mongodb://u:12?hunter2=x@h").err().unwrap();
        assert_eq!(error.to_string(), MALFORMED);
    }
}
