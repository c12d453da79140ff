//! What decides the exit code.

use std::process::ExitCode;

/// An error in the arguments or the settings, which exits 2.
#[derive(Debug, thiserror::Error)]
#[error("{0:#}")]
pub struct Usage(pub anyhow::Error);

pub fn success_if(success: bool) -> ExitCode {
    ExitCode::from(u8::from(!success))
}
