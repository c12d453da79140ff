//! A second process that kills the command's group if `lock run` itself is killed or paused.
//!
//! It reads the group's deadline, a line at each renewal. That is a time on the monotonic clock,
//! in milliseconds, because a span would grow by any pause between its writing and its reading.

use std::io::{self, PipeWriter, Write};
use std::process::Stdio;
use std::sync::mpsc;
use std::time::Duration;

use nix::sys::signal::{Signal, killpg};
use nix::time::ClockId;
use nix::unistd::Pid;
use tokio::process::{Child, Command};
use tokio::time::Instant;

/// Dropping it ends the watchdog.
pub struct Watchdog {
    _process: Child,
    pipe: PipeWriter,
}

impl Watchdog {
    pub fn start(group: Pid, deadline: Instant) -> io::Result<Self> {
        let (reader, mut pipe) = io::pipe()?;
        send(&mut pipe, deadline)?;
        let process = Command::new(std::env::current_exe()?)
            .args(["lock", "watchdog", &group.to_string()])
            .stdin(reader)
            .stdout(Stdio::null())
            .process_group(0)
            .kill_on_drop(true)
            .spawn()?;
        Ok(Self {
            _process: process,
            pipe,
        })
    }

    /// Fails if the watchdog is gone.
    pub fn extend(&mut self, deadline: Instant) -> io::Result<()> {
        send(&mut self.pipe, deadline)
    }
}

fn monotonic_now() -> io::Result<Duration> {
    Ok(ClockId::CLOCK_MONOTONIC.now()?.into())
}

fn send(pipe: &mut PipeWriter, deadline: Instant) -> io::Result<()> {
    // In this order, a pause between the two readings can only make the deadline earlier.
    let deadline = monotonic_now()? + deadline.duration_since(Instant::now());
    pipe.write_all(format!("{}\n", deadline.as_millis()).as_bytes())
}

pub fn watch(group: i32) {
    let (sender, deadlines) = mpsc::channel();
    std::thread::spawn(move || {
        let lines = io::stdin().lines().map_while(Result::ok);
        lines
            .flat_map(|line| line.parse().map(Duration::from_millis))
            .try_for_each(|deadline| sender.send(deadline))
    });
    let mut allowance = Duration::MAX;
    while let Ok(deadline) = deadlines.recv_timeout(allowance) {
        allowance = monotonic_now().map_or(Duration::ZERO, |now| deadline.saturating_sub(now));
    }
    let _ = killpg(Pid::from_raw(group), Signal::SIGKILL);
}
