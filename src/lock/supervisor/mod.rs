//! Runs a command that must not outlive a lease.

pub mod gate;
mod group;
pub mod watchdog;

use std::ffi::OsString;
use std::process::ExitStatus;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use futures_util::stream::{self, Stream, StreamExt};
use nix::sys::signal::Signal;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::Instant;

use self::group::Group;
use self::watchdog::Watchdog;
use super::Guard;

const FORWARDED: [Signal; 6] = [
    Signal::SIGHUP,
    Signal::SIGINT,
    Signal::SIGQUIT,
    Signal::SIGTERM,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
];

/// Runs the command while the lease lasts, and then ends its whole process group. A process that
/// leaves the group is not stopped.
pub async fn supervise(
    command: &[OsString],
    guard: &Guard,
    grace: Duration,
) -> anyhow::Result<ExitStatus> {
    let mut signals = forwarded_signals()?;
    let (mut group, gate) = Group::start(command, guard.fence).context("cannot start a process")?;
    let mut watchdog = Watchdog::start(group.id)
        .await
        .context("cannot start the watchdog")?;
    let mut safe_until = guard.safe_until();
    let shortly_before = |end: Instant| end.checked_sub(grace / 2).unwrap_or(end);
    watchdog.kill_at(shortly_before(*safe_until.borrow_and_update()))?;
    // The watchdog now covers a pause of this process, but an earlier one may have cost the lease.
    ensure!(
        !guard.is_lost(),
        "the lock was lost before the command started"
    );
    gate.open();

    let ending = loop {
        tokio::select! {
            biased;
            () = guard.lost() => break Err(anyhow!("the lock was lost")),
            () = watchdog.ended() => break Err(anyhow!("the lock's watchdog has ended")),
            Ok(()) = safe_until.changed() => {
                // This fails only if the watchdog has ended, which the branch above reports.
                let _ = watchdog.kill_at(shortly_before(*safe_until.borrow()));
            }
            status = group.wait() => break status.map_err(Into::into),
            Some(signal) = signals.next() => group.signal(signal),
        }
    };
    group.stop(grace).await;
    ending.context("the command was stopped")
}

fn forwarded_signals() -> std::io::Result<impl Stream<Item = Signal> + Unpin> {
    let mut streams = Vec::new();
    for kind in FORWARDED.into_iter().filter(|kind| !was_ignored(*kind)) {
        let mut arrivals = signal(SignalKind::from_raw(kind as i32))?;
        streams.push(stream::poll_fn(move |cx| {
            arrivals.poll_recv(cx).map(|got| got.map(|()| kind))
        }));
    }
    Ok(stream::select_all(streams))
}

/// Whether the process was started to ignore the signal, as by nohup. Setting a handler would undo
/// that, for this process and for any command that it starts.
pub fn was_ignored(signal: Signal) -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let mask = mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok());
    mask.is_some_and(|mask| mask >> (signal as i32 - 1) & 1 == 1)
}
