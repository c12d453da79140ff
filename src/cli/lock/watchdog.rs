//! A second process that kills the command's group if `lock run` itself is killed or paused.
//!
//! It reads how many milliseconds the group may still live, a line at each renewal.

use std::convert::Infallible;
use std::io::Write;
use std::process::Stdio;
use std::sync::mpsc;
use std::time::Duration;

use anyhow::Context;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use tokio::process::Command;
use tokio::sync::watch;
use tokio::time::Instant;

/// Starts the watchdog and keeps it informed. Dropping the future ends the watchdog.
pub async fn feed(
    group: Pid,
    mut safe_until: watch::Receiver<Instant>,
    margin: Duration,
) -> anyhow::Result<Infallible> {
    let (reader, mut pipe) = std::io::pipe()?;
    let _watchdog = Command::new(std::env::current_exe()?)
        .args(["lock", "watchdog", &group.to_string()])
        .stdin(reader)
        .stdout(Stdio::null())
        .process_group(0)
        .kill_on_drop(true)
        .spawn()
        .context("cannot start the watchdog")?;
    loop {
        let left = safe_until
            .borrow_and_update()
            .duration_since(Instant::now());
        let line = format!("{}\n", left.saturating_sub(margin).as_millis());
        pipe.write_all(line.as_bytes())
            .context("the watchdog is gone")?;
        if safe_until.changed().await.is_err() {
            std::future::pending::<()>().await;
        }
    }
}

pub fn watch(group: i32) {
    let (sender, allowances) = mpsc::channel();
    std::thread::spawn(move || {
        let lines = std::io::stdin().lines().map_while(Result::ok);
        lines
            .flat_map(|line| line.parse())
            .try_for_each(|millis| sender.send(millis))
    });
    let mut allowance = Duration::MAX;
    while let Ok(millis) = allowances.recv_timeout(allowance) {
        allowance = Duration::from_millis(millis);
    }
    let _ = killpg(Pid::from_raw(group), Signal::SIGKILL);
}
