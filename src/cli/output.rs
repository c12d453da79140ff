//! Results go to standard output, and everything else to standard error.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use itertools::Itertools;
use serde_json::Value;

#[derive(clap::Args, Clone, Copy)]
pub struct Format {
    /// Print one JSON object a line
    #[arg(long)]
    pub json: bool,
}

/// Standard output was closed, as by `head`.
#[derive(Debug, thiserror::Error)]
#[error("standard output is closed")]
pub struct ReaderLeft;

impl Format {
    pub fn report(self, json: Value, text: impl Display) -> anyhow::Result<()> {
        match if self.json { line(json) } else { line(text) } {
            // The command goes on, so that its exit code still tells its outcome.
            Err(error) if error.is::<ReaderLeft>() => Ok(()),
            written => written,
        }
    }
}

pub fn line(text: impl Display) -> anyhow::Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Err(ReaderLeft.into()),
        written => Ok(written?),
    }
}

pub fn note(text: impl Display) {
    let _ = writeln!(io::stderr(), "{}", printable(&text.to_string()));
}

/// Escapes control and bidirectional characters, so that untrusted text is safe on a terminal.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            safe.extend(c.escape_default());
        } else {
            safe.push(c);
        }
    }
    safe
}

/// Joins the lines, each made `printable`, so that a value cannot start a line of its own.
pub fn printable_lines(lines: &[String]) -> String {
    lines.iter().map(|line| printable(line)).join("\n")
}

/// Drawn on a terminal only. A spinner if the length is unknown.
pub fn progress(length: Option<u64>) -> ProgressBar {
    let (bar, template) = match length {
        Some(length) => (
            ProgressBar::new(length),
            "{msg} {wide_bar} {percent}% {eta}",
        ),
        None => (ProgressBar::new_spinner(), "{spinner} {msg}"),
    };
    let style = ProgressStyle::with_template(template).unwrap_or_else(|_| bar.style());
    bar.with_style(style).with_finish(ProgressFinish::AndClear)
}
