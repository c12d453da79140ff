//! Merges company records from RabbitMQ into MongoDB. Start with `docs/architecture.md`.

mod amqp;
mod backfill;
mod backoff;
mod cli;
mod daemon;
mod dedupe;
mod file;
mod finding;
mod http;
mod ingest;
mod input;
mod lock;
mod mongo;
mod record;
mod retract;
mod rewrite;
mod setting_types;
mod settings;
mod store;
mod telemetry;

fn main() -> std::process::ExitCode {
    cli::main()
}
