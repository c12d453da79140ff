//! Delays the start of a command until its watchdog is running.
//!
//! The watchdog must know the command's process id before the command does anything. So that
//! process starts as this program, waits for a byte on a pipe, and only then becomes the command.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, ErrorKind, PipeWriter, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::process::CommandExt;

use tokio::process::{Child, Command};

/// Dropping it without calling `open` ends the process before the command runs.
pub struct Gate(PipeWriter);

impl Gate {
    /// Starts the process, as the leader of a new group.
    pub fn start(command: &[OsString], fence: i64) -> io::Result<(Self, Child)> {
        let (reader, writer) = io::pipe()?;
        // The pipe closes on exec, but a duplicate of it is inherited by the new process.
        let inherited = nix::unistd::dup(reader)?;
        let child = Command::new(std::env::current_exe()?)
            .args(["lock", "gate", &inherited.as_raw_fd().to_string(), "--"])
            .args(command)
            .env("LOCK_FENCE", fence.to_string())
            .process_group(0)
            .spawn()?;
        Ok((Self(writer), child))
    }

    pub fn open(mut self) {
        // If the process is gone, its exit status says so.
        let _ = self.0.write_all(b"\n");
    }
}

/// Returns only if the command was not run: with the reason, or `None` if the gate never opened.
pub fn pass(pipe: RawFd, command: &[OsString]) -> io::Result<Option<io::Error>> {
    let (program, arguments) = command.split_first().ok_or(ErrorKind::NotFound)?;
    if File::open(format!("/dev/fd/{pipe}"))?.read(&mut [0])? == 0 {
        return Ok(None);
    }
    nix::unistd::close(pipe)?;
    let error = std::process::Command::new(program).args(arguments).exec();
    let reason = format!("cannot run {}: {error}", program.display());
    Ok(Some(io::Error::new(error.kind(), reason)))
}
