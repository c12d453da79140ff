//! Arguments, output and exit codes.

mod check;
mod dead;
mod dedupe;
mod diff;
mod health;
mod lock;
mod other_rules;
mod output;
mod publish;
mod retract;
mod rewriting;
mod roles;
mod show;
mod status;
mod suggest;
mod undo;
mod why;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::daemon;
use crate::settings::Settings;
use crate::tools::publish::file::workbook;

#[derive(Parser)]
#[command(version, about, after_help = SETTINGS_HELP)]
struct Cli {
    /// A TOML settings file
    #[arg(
        long,
        global = true,
        env = "COMPANY_WORKER_CONFIG",
        value_name = "FILE"
    )]
    config: Option<String>,
    #[command(subcommand)]
    command: Command,
}

const SETTINGS_HELP: &str = "\
Settings come from the defaults, then the file, then the environment:
  COMPANY_WORKER__AMQP__URL   amqp://guest:guest@127.0.0.1:5672/%2f by default
  COMPANY_WORKER__MONGO__URL  mongodb://127.0.0.1:27017 by default
The file config/company-worker.toml, in the source, lists every setting with its default.

Example:
  company-worker check && company-worker run";

#[derive(Subcommand)]
enum Command {
    /// Merge messages from the queue into the collection, until stopped
    #[command(after_help = "Example:\n  company-worker --config settings.toml run")]
    Run,
    /// Publish the records of JSON Lines, JSON, CSV or TSV files, or of workbooks
    #[command(
        after_help = "Examples:\n  company-worker publish companies.jsonl\n  company-worker publish --dry-run --field \"name=Company name\" --source registry.example list.xlsx"
    )]
    Publish(publish::Args),
    /// Print each queue's depth, consumers and dead letters, and the number of companies
    ///
    /// The depth leaves out messages that workers hold, which show as unacked with amqp.management_url.
    /// If one server is down, it prints the other's figures and exits 1. With several inputs, --json
    /// lists each under `inputs`, and repeats the default input's figures at the top level.
    ///
    /// The number of companies is MongoDB's estimate, which can be far too low after a crash.
    /// db.companies.validate() corrects it, and blocks writes while it runs.
    #[command(after_help = "Example:\n  company-worker status --wait --json")]
    Status(status::Args),
    /// Print one company
    ///
    /// If several match, it lists them. Beyond 200,000 companies it searches only fields that have an
    /// index, and says which it lacks.
    #[command(after_help = "Example:\n  company-worker show \"Example Freight Ltd\"")]
    Show(show::Args),
    /// Try the settings, both servers, the index and the queues; changes nothing
    ///
    /// It exits 0 if there are only warnings. It cannot check the permission to bind to an exchange.
    #[command(after_help = "Example:\n  company-worker --config settings.toml check")]
    Check(output::Format),
    /// Report what stands between the collection and its unique index, or fix it
    #[command(
        after_help = "Examples:\n  company-worker dedupe\n  company-worker dedupe --apply\n  company-worker dedupe --suggest stock_code > renames.csv"
    )]
    Dedupe(dedupe::Args),
    /// Take back what one source has said, or report what that would change
    #[command(
        after_help = "Examples:\n  company-worker retract jobs.example --since 2026-03-01T14:00:00Z\n  company-worker retract jobs.example --field city --apply"
    )]
    Retract(retract::Args),
    /// List, replay or drop rejected messages
    #[command(subcommand)]
    #[command(
        after_help = "Examples:\n  company-worker dead list --summary\n  company-worker dead replay --reason invalid"
    )]
    Dead(dead::Command),
    /// Run a command under a lock, or inspect locks
    #[command(subcommand)]
    #[command(
        after_help = "Examples:\n  company-worker lock run nightly -- ./crawl.sh\n  company-worker lock list"
    )]
    Lock(lock::Command),
    /// Ask this replica whether it is ready, as a container's health check
    #[command(after_help = "Example:\n  company-worker health")]
    Health(output::Format),
    #[command(name = workbook::COMMAND, hide = true)]
    OpenWorkbook(workbook::Request),
}

pub fn main() -> ExitCode {
    match execute(Cli::parse()) {
        Ok(code) => code,
        Err(error) if error.is::<output::ReaderLeft>() => ExitCode::SUCCESS,
        Err(error) => {
            output::note(format_args!("error: {error:#}"));
            ExitCode::from(
                if error.is::<Usage>() || error.is::<daemon::MissingSettings>() {
                    2
                } else {
                    1
                },
            )
        }
    }
}

fn execute(cli: Cli) -> anyhow::Result<ExitCode> {
    // Helper processes run before settings are loaded: they need none, and may lack access.
    if let Command::Lock(lock::Command::Helper(helper)) = cli.command {
        return helper.run();
    } else if let Command::OpenWorkbook(request) = &cli.command {
        return workbook::child::run(request).map(|()| ExitCode::SUCCESS);
    }
    let file = cli
        .config
        .filter(|path| !path.is_empty())
        .map(PathBuf::from);
    let mut settings = Settings::load(file.as_deref()).map_err(Usage)?;
    settings.log.install().map_err(Usage)?;
    // These commands need no corrections, so a broken file of them must not stop them.
    if !matches!(
        cli.command,
        Command::Health(_) | Command::Lock(_) | Command::Status(_) | Command::Dead(_)
    ) {
        settings.load_corrections().map_err(Usage)?;
    }
    let runtime = tokio::runtime::Runtime::new()?;
    let outcome = runtime.block_on(async {
        match cli.command {
            Command::Run => Ok(run(settings).await),
            Command::Publish(args) => publish::run(args, settings).await,
            Command::Status(args) => status::run(args, &settings).await,
            Command::Show(args) => show::run(args, &settings).await,
            Command::Check(format) => check::run(format, &settings).await,
            Command::Dedupe(args) => dedupe::run(args, &settings).await,
            Command::Retract(args) => retract::run(args, &settings).await,
            Command::Dead(command) => dead::run(command, &settings).await,
            Command::Lock(command) => lock::run(command, &settings).await,
            Command::Health(format) => health::run(format, &settings),
            // Handled above.
            Command::OpenWorkbook(_) => Ok(ExitCode::SUCCESS),
        }
    });
    // Shutting the runtime down would wait for, or break, the client libraries' own threads.
    std::mem::forget(runtime);
    outcome
}

/// Runs the daemon. A fatal error goes to the log, so that it has the log's format.
async fn run(settings: Settings) -> ExitCode {
    let outcome = daemon::run(daemon::Config {
        inputs: settings.inputs,
        mongo: settings.mongo,
        worker: settings.worker,
        rules: settings.rules,
        has_settings: settings.has_settings,
        http: settings.http,
    })
    .await;
    if let Err(error) = &outcome {
        tracing::error!("{error:#}");
    }
    match outcome {
        Err(error) if error.is::<daemon::MissingSettings>() => ExitCode::from(2),
        outcome => success_if(outcome.is_ok()),
    }
}

/// An error in the arguments or the settings, which exits 2.
#[derive(Debug, thiserror::Error)]
#[error("{0:#}")]
struct Usage(anyhow::Error);

fn success_if(success: bool) -> ExitCode {
    ExitCode::from(u8::from(!success))
}
