//! `lock`, and the lock around the commands that must not run twice at once.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{bail, ensure};
use serde_json::json;
use tokio_util::sync::CancellationToken;

use super::output::{Format, note, printable};
use crate::lock::supervisor::{gate, supervise, watchdog};
use crate::lock::{self, Attempt, Claim, Guard, Lease, Locks, TTLS};
use crate::settings::Settings;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Run a command while holding a lock; exits 75 if the lock was not obtained or was lost
    ///
    /// It renews the lease, forwards signals, and exits with the command's code. Standard error gives
    /// the reason for every 75, including one that the command itself returned.
    ///
    /// If renewals fail, the command's process group gets SIGTERM a third of the TTL (at most 10 s)
    /// before the lease can expire, and SIGKILL when half of that time is left. Processes that the
    /// command leaves in its group are stopped before the lock is released.
    ///
    /// If `lock run` is killed or paused, a watchdog process kills the group before the lease expires,
    /// and if the watchdog dies, `lock run` stops the command. Killing both at once leaves the command
    /// running, and only its fence then protects a write.
    ///
    /// Interactive commands work, but Ctrl-Z does not suspend them.
    #[command(after_help = "Example:\n  company-worker lock run nightly --wait 5m -- ./crawl.sh")]
    Run(RunArgs),
    /// Print the locks that are held
    #[command(after_help = "Example:\n  company-worker lock list --json")]
    List(Format),
    /// Free a lock by force
    ///
    /// The old holder keeps running until its next renewal, so use this only when it is gone.
    #[command(after_help = "Example:\n  company-worker lock break nightly")]
    Break {
        name: String,
        #[command(flatten)]
        format: Format,
    },
    #[command(flatten)]
    Helper(Helper),
}

/// The processes that `lock run` starts.
#[derive(clap::Subcommand)]
pub enum Helper {
    #[command(hide = true)]
    Gate {
        pipe: i32,
        #[arg(last = true)]
        command: Vec<OsString>,
    },
    #[command(hide = true)]
    Watchdog { group: i32 },
}

impl Helper {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Gate { pipe, command } => {
                let Some(error) = gate::pass(pipe, &command)? else {
                    return Ok(ExitCode::FAILURE);
                };
                note(&error);
                // The shell's exit codes for "not found" and "cannot execute".
                Ok(match error.kind() {
                    ErrorKind::NotFound => 127.into(),
                    _ => 126.into(),
                })
            }
            Self::Watchdog { group } => {
                watchdog::watch(group)?;
                Ok(ExitCode::SUCCESS)
            }
        }
    }
}

pub async fn run(command: Command, settings: &Settings) -> anyhow::Result<ExitCode> {
    let locks = Locks::new(&settings.mongo);
    match command {
        Command::Run(args) => return run_command(args, locks).await,
        Command::Helper(helper) => return helper.run(),
        Command::List(format) => {
            let leases = locks.list().await?;
            if leases.is_empty() && !format.json {
                note("no lock is held");
            }
            for lease in leases {
                format.report(json!(lease), printable(&describe(&lease)))?;
            }
        }
        Command::Break { name, format } => {
            ensure!(locks.break_open(&name).await?, "no lock is called {name}");
            format.report(
                json!({"name": name, "locked": false}),
                format_args!("{name} is free"),
            )?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// `EX_TEMPFAIL` of sysexits.h.
const NO_LOCK: u8 = 75;

#[derive(clap::Args)]
pub struct RunArgs {
    #[arg(value_parser = parse_name)]
    name: String,
    /// How long the lock outlives a holder that died
    #[arg(long, default_value = "30s", value_name = "DURATION", value_parser = parse_ttl)]
    ttl: Duration,
    /// How long to wait for the lock
    #[arg(long, default_value = "0s", value_name = "DURATION", value_parser = humantime::parse_duration)]
    wait: Duration,
    /// Leave the lock held until this long after its grant, even if the command ends sooner
    ///
    /// Without it, a short job can end before another host's cron has started, and then runs there too.
    /// Choose a duration longer than the difference between the hosts' clocks and shorter than the
    /// job's period, up to 24 hours. `lock run` still exits when the command does.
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
    humantime::parse_duration(text)
        .ok()
        .filter(|hold| hold <= TTLS.end())
        .ok_or("give a duration of at most 24h")
}

async fn run_command(args: RunArgs, locks: Locks) -> anyhow::Result<ExitCode> {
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

fn describe(lease: &Lease) -> String {
    let Lease { name, fence, .. } = lease;
    let owner = lease.owner.as_deref().unwrap_or("an unnamed owner");
    let end = lease.expires_at.as_deref().unwrap_or("`lock break`");
    format!("{name} is held by {owner} until {end}, with fence {fence}")
}

async fn obtain(locks: Locks, claim: Claim, wait: Duration) -> anyhow::Result<Guard> {
    match locks
        .acquire(&claim, wait, &CancellationToken::new())
        .await?
    {
        Attempt::Granted(lease) if lease.is_over() => {
            bail!("the grant took longer than its lease lasts")
        }
        Attempt::Granted(lease) => Ok(Guard::new(Arc::new(locks), claim, &lease)),
        Attempt::Held(holder) => bail!("{}", describe(&holder)),
    }
}

/// Runs `job` under a lock, and cancels it if the lock is lost.
pub async fn exclusively<T>(
    name: String,
    settings: &Settings,
    job: impl Future<Output = anyhow::Result<T>>,
) -> anyhow::Result<T> {
    // The wait below exceeds the TTL, so a rerun outlasts the lease of a job that was killed.
    const TTL: Duration = Duration::from_secs(15);
    let claim = Claim::of_this_process(format!("{}{name}", lock::OWN_PREFIX), TTL);
    let guard = obtain(
        Locks::new(&settings.mongo),
        claim,
        TTL + Duration::from_secs(2),
    )
    .await?;
    let outcome = tokio::select! {
        outcome = job => outcome,
        () = guard.lost() => bail!("the lock was lost, but no data was; run this again"),
    };
    guard.release().await;
    outcome
}
