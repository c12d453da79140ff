//! `lock run`.

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitCode;
use std::time::Duration;

use crate::cli::locking::obtain;
use crate::cli::output::note;
use crate::lock::supervisor::supervise;
use crate::lock::{self, Claim, Locks, TTLS};

/// `EX_TEMPFAIL` of sysexits.h.
const NO_LOCK: u8 = 75;

#[derive(clap::Args)]
pub struct Args {
    #[arg(value_parser = parse_name)]
    name: String,
    /// How long the lock outlives a holder that died
    #[arg(long, default_value = "30s", value_name = "DURATION", value_parser = parse_ttl)]
    ttl: Duration,
    /// How long to wait for the lock
    #[arg(long, default_value = "0s", value_name = "DURATION", value_parser = humantime::parse_duration)]
    wait: Duration,
    /// Leave the lock held until this long after its grant, even if the command ends sooner
    #[arg(long, default_value = "0s", value_name = "DURATION", value_parser = parse_hold)]
    hold_at_least: Duration,
    /// The command, which gets LOCK_FENCE in its environment
    #[arg(last = true, required = true, value_name = "CMD")]
    command: Vec<OsString>,
}

fn parse_name(name: &str) -> Result<String, String> {
    let why = || {
        format!(
            "a name has 1 to {} bytes and no control character",
            lock::MAX_TEXT_BYTES
        )
    };
    lock::is_usable(name).then(|| name.into()).ok_or_else(why)
}

fn parse_ttl(text: &str) -> Result<Duration, &'static str> {
    let ttl = humantime::parse_duration(text)
        .ok()
        .filter(|ttl| TTLS.contains(ttl));
    ttl.ok_or("give a duration from 100ms to 24h")
}

fn parse_hold(text: &str) -> Result<Duration, &'static str> {
    let hold = humantime::parse_duration(text).ok();
    (hold.filter(|hold| hold <= TTLS.end())).ok_or("give a duration of at most 24h")
}

pub async fn run(args: Args, locks: Locks) -> anyhow::Result<ExitCode> {
    let claim = Claim::of_this_process(args.name, args.ttl);
    let guard = match obtain(locks, claim, args.wait).await {
        Ok(guard) => guard,
        Err(error) => {
            note(format_args!("the lock was not obtained: {error:#}"));
            return Ok(NO_LOCK.into());
        }
    };
    // The process group gets SIGTERM when the notice period starts, and SIGKILL halfway through.
    // The watchdog also kills it shortly before the lease ends, in case this process cannot.
    let grace = guard.notice() / 2;
    let status = match supervise(&args.command, &guard, grace).await {
        Ok(status) => status,
        Err(error) => {
            note(format_args!("{error:#}"));
            let _ = tokio::time::timeout(grace, guard.release()).await;
            return Ok(NO_LOCK.into());
        }
    };
    if !guard.release_after(args.hold_at_least).await {
        note("the lock was lost before the command ended");
        return Ok(NO_LOCK.into());
    }
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    if code == Some(NO_LOCK.into()) {
        note("the command itself exited with 75; the lock was held throughout");
    }
    Ok((code.unwrap_or(1) as u8).into())
}
