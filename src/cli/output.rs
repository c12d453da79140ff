//! Results go to standard output, and everything else to standard error.

use std::fmt::{self, Display};
use std::io::{self, BufWriter, ErrorKind, Write};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use itertools::Itertools;
use serde::Serialize;
use serde_json::ser::{Formatter, Serializer};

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
    pub fn report(self, json: impl Serialize, text: impl Display) -> anyhow::Result<()> {
        match if self.json {
            json_line(json)
        } else {
            line(text)
        } {
            // The command goes on, so that its exit code still tells its outcome.
            Err(error) if error.is::<ReaderLeft>() => Ok(()),
            written => written,
        }
    }
}

pub fn line(text: impl Display) -> anyhow::Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    explain(writeln!(out, "{text}").and_then(|()| out.flush()))
}

pub fn json_line(json: impl Serialize) -> anyhow::Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    let written = json.serialize(&mut Serializer::with_formatter(&mut out, PrintableJson));
    explain(written.map_err(io::Error::from))?;
    explain(writeln!(out).and_then(|()| out.flush()))
}

fn explain(written: io::Result<()>) -> anyhow::Result<()> {
    match written {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Err(ReaderLeft.into()),
        written => Ok(written?),
    }
}

/// Also escapes what JSON allows in text but a terminal would act on.
struct PrintableJson;

impl Formatter for PrintableJson {
    fn write_string_fragment<W: Write + ?Sized>(
        &mut self,
        out: &mut W,
        text: &str,
    ) -> io::Result<()> {
        for c in text.chars() {
            if acts_on_terminal(c) {
                write!(out, "\\u{:04x}", u32::from(c))?;
            } else {
                out.write_all(c.encode_utf8(&mut [0; 4]).as_bytes())?;
            }
        }
        Ok(())
    }
}

fn acts_on_terminal(c: char) -> bool {
    c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

pub fn note(text: impl Display) {
    let _ = writeln!(io::stderr(), "{}", printable(&text.to_string()));
}

/// Escapes control and bidirectional characters, so that untrusted text is safe on a terminal.
pub struct Printable<T>(pub T);

impl<T: Display> Display for Printable<T> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        for c in self.0.to_string().chars() {
            if acts_on_terminal(c) {
                c.escape_default().fmt(out)?;
            } else {
                c.fmt(out)?;
            }
        }
        Ok(())
    }
}

pub fn printable(text: &str) -> String {
    Printable(text).to_string()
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
