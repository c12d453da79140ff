use std::io::IsTerminal;

use anyhow::{Context, anyhow};
use serde::Deserialize;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{EnvFilter, fmt};

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct LogSettings {
    /// `off`, `error`, `warn`, `info`, `debug` or `trace`. `RUST_LOG` overrides it.
    level: String,
    /// `text` or `json`. By default, text on a terminal and JSON elsewhere.
    format: Option<LogFormat>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum LogFormat {
    Text,
    Json,
}

impl Default for LogSettings {
    fn default() -> Self {
        Self {
            level: "info".into(),
            format: None,
        }
    }
}

impl LogSettings {
    pub fn install(&self) -> anyhow::Result<()> {
        let level: LevelFilter = self
            .level
            .parse()
            .map_err(|_| anyhow!("log.level must be off, error, warn, info, debug or trace"))?;
        let filter = EnvFilter::builder()
            .with_default_directive(level.into())
            .from_env()
            .context("RUST_LOG")?;
        // Log only this crate's events: client libraries trace their frames, including the login.
        let ours = filter_fn(|event| event.target().starts_with(env!("CARGO_CRATE_NAME")));

        let terminal = std::io::stderr().is_terminal();
        let lines = fmt::layer()
            .with_writer(std::io::stderr)
            .with_target(false)
            .log_internal_errors(false);
        let lines = match (self.format, terminal) {
            (Some(LogFormat::Text), _) | (None, true) => lines.with_ansi(terminal).boxed(),
            (Some(LogFormat::Json), _) | (None, false) => lines.json().flatten_event(true).boxed(),
        };
        let subscriber = tracing_subscriber::registry().with(lines);
        Ok(subscriber.with(filter).with(ours).try_init()?)
    }
}
