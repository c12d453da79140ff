//! The `http.*` settings.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use anyhow::Context;
use secrecy::SecretString;
use serde::Deserialize;
use tokio::net::TcpListener;
use tracing::info;

use crate::setting_types;

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct HttpSettings {
    /// The address of the probes, metrics and lock routes. `off` or blank turns them off.
    #[serde(deserialize_with = "setting_types::optional")]
    listen: Option<String>,
    /// The bearer token of the lock routes.
    token: Option<SecretString>,
    /// A file that holds `token`, and is read at each request. Set only one of the two.
    #[serde(deserialize_with = "setting_types::optional")]
    token_file: Option<PathBuf>,
}

impl Default for HttpSettings {
    fn default() -> Self {
        Self {
            listen: Some("127.0.0.1:8080".into()),
            token: None,
            token_file: None,
        }
    }
}

/// The validated `http.*` settings.
pub struct HttpConfig {
    pub listen: Option<SocketAddr>,
    /// The last token that could be read.
    token: Mutex<Option<SecretString>>,
    token_file: Option<PathBuf>,
}

impl HttpSettings {
    pub fn validate(self) -> anyhow::Result<HttpConfig> {
        let resolve = |listen: String| {
            let address = listen.to_socket_addrs().ok().and_then(|mut all| all.next());
            address
                .with_context(|| format!("http.listen must be like 0.0.0.0:8080, not {listen:?}"))
        };
        let token =
            setting_types::secret("http.token", self.token.as_ref(), self.token_file.as_ref())?;
        let listen = self.listen.filter(|listen| listen != "off");
        Ok(HttpConfig {
            listen: listen.map(resolve).transpose()?,
            token: Mutex::new(token),
            // A pipe can be read only once.
            token_file: self.token_file.filter(|path| path.is_file()),
        })
    }
}

impl HttpConfig {
    /// Reads the file each time, so that a replaced token is revoked at once. A file that is
    /// missing or empty, as it can be while it is being replaced, leaves the last token in force.
    pub(super) fn token(&self) -> Option<SecretString> {
        let mut token = self.token.lock().unwrap_or_else(PoisonError::into_inner);
        if let Ok(Some(read)) = setting_types::secret("http.token", None, self.token_file.as_ref())
        {
            *token = Some(read);
        }
        token.clone()
    }

    pub async fn bind(&self) -> anyhow::Result<Option<TcpListener>> {
        let Some(address) = self.listen else {
            return Ok(None);
        };
        let listener = TcpListener::bind(address).await.with_context(|| {
            format!("cannot listen on {address}; set http.listen to a free address, or to off")
        })?;
        info!(address = %listener.local_addr()?, "listening");
        Ok(Some(listener))
    }
}
