mod run;

use std::ffi::OsString;
use std::io::ErrorKind;
use std::process::ExitCode;

use anyhow::ensure;
use serde_json::json;

use super::locking::describe;
use super::output::{Format, note, printable};
use crate::lock::Locks;
use crate::lock::supervisor::{gate, watchdog};
use crate::settings::Settings;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Run a command while holding a lock; exits 75 if the lock was not obtained or was lost
    #[command(after_help = "Example:\n  company-worker lock run nightly --wait 5m -- ./crawl.sh")]
    Run(run::Args),
    /// Print the locks that are held
    #[command(after_help = "Example:\n  company-worker lock list --json")]
    List(Format),
    /// Free a lock by force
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
        Command::Run(args) => return run::run(args, locks).await,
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
