//! Wires the daemon together, supervises its tasks, and drains.

mod admission;
mod arrival;
mod budget;
mod consumer;
mod dead_letters;
mod field_watch;
mod hold_off;
pub mod http;
mod index_monitor;
mod ingest;
mod inputs;
mod matcher;
mod message_log;
mod renewal;
mod role;
mod roster;
mod scheduler;
mod session;
mod settings;
pub mod telemetry;
pub mod turns;
mod writer;

use std::sync::Arc;

use anyhow::{anyhow, bail};
use nix::sys::signal::Signal;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use tracing::{error, info};

pub use self::inputs::{Input, InputSettings};
pub use self::roster::{MissingSettings, Roster};
pub use self::settings::WorkerSettings;

use self::ingest::{Ingest, Intake, Tasks};
use crate::daemon::telemetry::{Health, Metrics};
use crate::lock::supervisor::was_ignored;
use crate::lock::{Heartbeat, Locks};
use crate::merge::{Reason, Rules};
use crate::mongo::MongoConfig;
use crate::store::Store;

/// The validated settings that the daemon runs by.
pub struct Config {
    pub inputs: Vec<Input>,
    pub mongo: MongoConfig,
    pub worker: WorkerSettings,
    pub rules: Rules,
    /// There is a settings file or a `record.*` setting.
    pub has_settings: bool,
    pub http: http::HttpConfig,
}

pub async fn run(settings: Config) -> anyhow::Result<()> {
    exit_on_panic();
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let hangup = (!was_ignored(Signal::SIGHUP)).then(|| signal(SignalKind::hangup()));
    let mut hangup = hangup.transpose()?;
    let mut stop_signal = async || {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
            Some(()) = async { hangup.as_mut()?.recv().await } => {}
        }
    };
    let fingerprint = settings.rules.fingerprint();
    info!(version = env!("CARGO_PKG_VERSION"), fingerprint, "starting");
    let listener = settings.http.bind().await?;

    let metrics = Arc::new(Metrics::new(&Reason::ALL.map(Reason::as_str))?);
    metrics.export_rules(&fingerprint)?;
    let (mut health, mut services) = (Health::default(), Tasks::new());
    let stop = CancellationToken::new();
    let tasks = settings.inputs.len() * settings.worker.consumers;
    let roster = Arc::new(Roster::new(
        Heartbeat::new(&settings.mongo, &settings.rules),
        settings.has_settings,
        tasks,
    ));
    let ingest = Ingest {
        settings: settings.worker.clone(),
        inputs: settings.inputs.clone(),
        store: Store::new(settings.mongo.clone(), settings.rules.clone()),
        roster: roster.clone(),
        metrics: metrics.clone(),
    };
    let mut consumers = ingest.start(&mut health, &mut services, &stop);
    if let Some(listener) = listener {
        let locks = http::locks(Locks::new(&settings.mongo), settings.http, stop.clone());
        let routes = http::probes(health, metrics, stop.clone()).merge(locks);
        services.spawn(http::serve(listener, routes));
    }

    let supervise = async {
        tokio::select! {
            () = stop_signal() => {}
            error = first_failure(&mut services) => return Err(error),
            error = first_failure(&mut consumers) => return Err(error),
        }
        info!("draining");
        stop.cancel();
        tokio::select! {
            drained = all_end(consumers) => drained?,
            () = stop_signal() => bail!("stopped by a second signal; the rest will be redelivered"),
            () = tokio::time::sleep(settings.worker.drain_timeout) => {
                bail!("worker.drain_timeout passed; the rest will be redelivered")
            }
        }
        Ok(())
    };
    let outcome = supervise.await;
    // Also after a failure, or its claim would keep other rules waiting.
    roster.leave().await;
    outcome?;
    info!("drained");
    Ok(())
}

/// Exits on a panic in any thread, so that a worker with a dead task cannot pass its probes.
fn exit_on_panic() {
    std::panic::set_hook(Box::new(|panic| {
        error!(%panic, "ending after a panic");
        std::process::exit(1);
    }));
}

/// Waits for the first task that fails. A service that returns `Ok` is ignored: it does so only
/// after its consumers have ended, and their error is the cause.
async fn first_failure(tasks: &mut Tasks) -> anyhow::Error {
    while let Some(ended) = tasks.join_next().await {
        if let Err(error) = ended.unwrap_or_else(|error| Err(error.into())) {
            return error;
        }
    }
    anyhow!("all tasks ended unexpectedly")
}

/// Waits for all tasks, so that one failure does not interrupt the drain of the others.
async fn all_end(tasks: Tasks) -> anyhow::Result<()> {
    tasks.join_all().await.into_iter().collect()
}

#[cfg(test)]
mod model;

#[cfg(test)]
mod tests {
    use std::process::Command;

    #[tokio::test]
    async fn a_panicking_task_ends_the_process() {
        if std::env::var_os("PANIC_IN_A_TASK").is_some() {
            super::exit_on_panic();
            let _ = tokio::spawn(async { panic!("on purpose") }).await;
            return;
        }
        let child = Command::new(std::env::current_exe().unwrap())
            .arg("a_panicking_task_ends_the_process")
            .env("PANIC_IN_A_TASK", "1")
            .output();
        assert_eq!(child.unwrap().status.code(), Some(1));
    }
}
