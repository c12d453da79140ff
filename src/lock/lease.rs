use std::time::Duration;

use mongodb::bson::Document;
use serde::Serialize;
use tokio::time::Instant;
use uuid::Uuid;

/// A request for a lock.
pub struct Claim {
    pub name: String,
    pub owner: Option<String>,
    pub token: String,
    pub ttl: Duration,
}

impl Claim {
    /// 122 bits from the operating system's random source.
    pub fn fresh_token() -> String {
        Uuid::new_v4().simple().to_string()
    }

    pub fn of_this_process(name: String, ttl: Duration) -> Self {
        let host = nix::unistd::gethostname().unwrap_or_default();
        Self {
            name,
            owner: Some(format!("{}:{}", host.to_string_lossy(), std::process::id())),
            token: Self::fresh_token(),
            ttl,
        }
    }
}

pub enum Attempt {
    Granted(Lease),
    /// Someone else holds the lock, with this lease.
    Held(Lease),
}

/// The public state of a held lock, so without its token. A lock set by hand may have no expiry.
#[derive(Serialize)]
pub struct Lease {
    pub name: String,
    pub owner: Option<String>,
    pub fence: i64,
    pub expires_at: Option<String>,
    pub remaining_ms: Option<u64>,
    /// The lease's end on the local clock. It counts from the request, so it is never too late.
    #[serde(skip)]
    pub(super) safe_until: Instant,
}

impl Lease {
    /// Whether the lease may have ended by now.
    pub fn is_over(&self) -> bool {
        self.safe_until <= Instant::now()
    }

    /// `None` unless the lock was held at the document's `checked_at`.
    pub(super) fn read(document: &Document, asked: Instant) -> Option<Self> {
        let now = document.get_datetime("checked_at").ok()?.timestamp_millis();
        let expiry = document.get_datetime("expires_at").ok();
        let remaining = expiry.map(|expiry| expiry.timestamp_millis().saturating_sub(now));
        if !document.get_bool("locked").ok()? || remaining.is_some_and(|millis| millis <= 0) {
            return None;
        }
        let remaining_ms = remaining.map(i64::unsigned_abs);
        Some(Self {
            name: document.get_str("name").ok()?.into(),
            owner: document.get_str("owner").ok().map(Into::into),
            fence: document.get_i64("fence").unwrap_or_default(),
            expires_at: expiry.and_then(|expiry| expiry.try_to_rfc3339_string().ok()),
            remaining_ms,
            safe_until: asked.checked_add(Duration::from_millis(remaining_ms.unwrap_or(0)))?,
        })
    }
}
