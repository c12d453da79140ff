//! A second process that kills the command's group if `lock run` itself is killed or paused.
//!
//! It receives a new deadline at each renewal. That is an absolute time on the monotonic clock,
//! because a duration would be extended by any pause between writing and reading it.

use std::io::{self, PipeWriter, Write};
use std::os::fd::AsFd;
use std::process::Stdio;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal, killpg};
use nix::time::ClockId;
use nix::unistd::{Pid, read, write};
use tokio::io::AsyncReadExt;
use tokio::process::{Child, Command};
use tokio::time::Instant;

/// Dropping it ends the watchdog.
pub struct Watchdog {
    process: Child,
    deadlines: PipeWriter,
}

impl Watchdog {
    /// Returns once the watchdog is ready. It has no deadline until `kill_at` is called.
    pub async fn start(group: Pid) -> io::Result<Self> {
        let (reader, deadlines) = io::pipe()?;
        let mut process = Command::new(std::env::current_exe()?)
            .args(["lock", "watchdog", &group.to_string()])
            .stdin(reader)
            .stdout(Stdio::piped())
            .process_group(0)
            .kill_on_drop(true)
            .spawn()?;
        let mut ready = process.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?;
        ready.read_u8().await?;
        Ok(Self { process, deadlines })
    }

    pub fn kill_at(&mut self, deadline: Instant) -> io::Result<()> {
        // The two clocks are read in this order so that a pause between them can only make the
        // deadline earlier.
        let deadline = monotonic_now()? + deadline.duration_since(Instant::now());
        let millis = deadline.as_millis() as u64;
        self.deadlines.write_all(&millis.to_ne_bytes())
    }

    /// Returns if the watchdog process ends. Cancel-safe.
    pub async fn ended(&mut self) {
        let _ = self.process.wait().await;
    }
}

fn monotonic_now() -> io::Result<Duration> {
    Ok(ClockId::CLOCK_MONOTONIC.now()?.into())
}

pub fn watch(group: i32) -> io::Result<()> {
    let waited = wait_for_deadline();
    let _ = killpg(Pid::from_raw(group), Signal::SIGKILL);
    waited
}

/// Returns at the deadline, or when `lock run` ends and so closes the pipe.
fn wait_for_deadline() -> io::Result<()> {
    // Block signals: a service manager may signal all our processes, and this one must end last.
    SigSet::all().thread_block()?;
    write(io::stdout(), b"\n")?;
    let stdin = io::stdin();
    let (mut allowance, mut millis) = (PollTimeout::NONE, [0; 8]);
    let mut pipe = [PollFd::new(stdin.as_fd(), PollFlags::POLLIN)];
    while poll(&mut pipe, allowance)? > 0 && read(&stdin, &mut millis)? == millis.len() {
        let deadline = Duration::from_millis(u64::from_ne_bytes(millis));
        let left = deadline.saturating_sub(monotonic_now()?);
        allowance = left.try_into().map_err(io::Error::other)?;
    }
    Ok(())
}
