//! The benchmark. `scripts/bench` runs it, and `docs/performance.md` explains it.

#![allow(clippy::print_stdout, reason = "the tables are its result")]

mod baselines;
mod chart;
mod delay;
mod rig;
mod worker;
mod workload;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::{Parser, ValueEnum};

use rig::{Rig, Run};
use workload::Workload;

#[derive(Parser)]
#[command(
    name = "scripts/bench",
    after_help = "COMPANY_WORKER__WORKER__* variables reach the worker."
)]
struct Args {
    /// JSON Lines files to measure as further workloads
    files: Vec<PathBuf>,
    #[arg(long, default_value_t = 40_000)]
    messages: usize,
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
    /// Run only these parts
    #[arg(long, value_delimiter = ',')]
    only: Vec<Part>,
    /// Of the standard workloads, only those with one of these in their name
    #[arg(long, value_delimiter = ',')]
    workloads: Vec<String>,
    /// Draw the rates into this SVG file
    #[arg(long)]
    chart: Option<PathBuf>,
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    Rates,
    Scale,
    Delay,
}

/// The value below which `share` of the values lie.
fn quantile(values: impl IntoIterator<Item = f64>, share: f64) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values[((values.len() - 1) as f64 * share).round() as usize]
}

fn median<T>(rounds: &[T], measure: impl Fn(&T) -> f64) -> f64 {
    quantile(rounds.iter().map(measure), 0.5)
}

fn header(columns: &[&str]) {
    println!(
        "\n| {} |\n|{}",
        columns.join(" | "),
        "---|".repeat(columns.len())
    );
}

#[tokio::main]
async fn main() -> Result<()> {
    let args = Args::parse();
    let rig = Rig::connect().await?;
    let wanted = |part| args.only.is_empty() || args.only.contains(&part);
    // The first run pays for cold caches, whichever contender it is.
    let top_rate = worker::run(&rig, &Workload::all_new(args.messages), 1)
        .await?
        .rate;
    let top_rate = if wanted(Part::Rates) {
        rates(&rig, &args).await?
    } else {
        top_rate
    };
    if wanted(Part::Scale) {
        scale(&rig, &args).await?;
    }
    if wanted(Part::Delay) {
        delay::report(&rig, args.rounds, top_rate / 2.0).await?;
    }
    Ok(())
}

/// Returns the worker's rate on the first workload.
async fn rates(rig: &Rig, args: &Args) -> Result<f64> {
    let caller = PathBuf::from(std::env::var_os("BENCH_CALLER_DIR").unwrap_or_default());
    let mut workloads = Workload::standard(args.messages);
    workloads.retain(|w| {
        args.workloads.is_empty() || args.workloads.iter().any(|part| w.name.contains(part))
    });
    for file in &args.files {
        workloads.push(Workload::of_file(&caller.join(file))?);
    }

    header(&[
        "messages/s",
        "worker",
        "bulk upsert",
        "worker ÷ bulk (range)",
        "recipe",
        "ack only",
    ]);
    let (mut bars, mut costs) = (Vec::new(), Vec::new());
    for workload in &workloads {
        let mut rounds: Vec<[Run; 4]> = Vec::new();
        for _ in 0..args.rounds {
            rounds.push([
                worker::run(rig, workload, 1).await?,
                baselines::bulk_upsert(rig, workload).await?,
                baselines::recipe(rig, workload).await?,
                baselines::ack_only(rig, workload).await?,
            ]);
        }
        let [ours, bulk, recipe, limit] =
            [0, 1, 2, 3].map(|place| median(&rounds, |round| round[place].rate));
        let [low, ratio, high] = [0.0, 0.5, 1.0]
            .map(|share| quantile(rounds.iter().map(|r| r[0].rate / r[1].rate), share));
        let name = &workload.name;
        println!(
            "| {name} | {ours:.0} | {bulk:.0} | {ratio:.1}× ({low:.1} to {high:.1}) | {recipe:.0} | {limit:.0} |"
        );
        bars.push((name.as_str(), [ours, bulk, recipe]));
        costs.push((name, rounds));
    }

    header(&[
        "CPU µs/message",
        "worker",
        "mongod",
        "broker",
        "mongod under bulk upsert",
        "worker's peak MiB",
    ]);
    for (name, rounds) in &costs {
        let of = |measure: fn(&[Run; 4]) -> f64| median(rounds, measure);
        let (worker, mongod, broker) = (
            of(|r| r[0].worker_cpu),
            of(|r| r[0].mongod_cpu),
            of(|r| r[0].broker_cpu),
        );
        let (bulk, memory) = (of(|r| r[1].mongod_cpu), of(|r| r[0].peak_mib));
        println!("| {name} | {worker:.0} | {mongod:.0} | {broker:.0} | {bulk:.0} | {memory:.1} |");
    }
    if let Some(path) = &args.chart {
        std::fs::write(Path::new(&caller).join(path), chart::draw(&bars))?;
    }
    Ok(bars.first().context("no workload has such a name")?.1[0])
}

async fn scale(rig: &Rig, args: &Args) -> Result<()> {
    let cases = [(1, 1), (1, 2), (1, 4), (10, 1)];
    let mut rounds = Vec::new();
    for _ in 0..args.rounds {
        let mut round = Vec::new();
        for (factor, replicas) in cases {
            round.push(
                worker::run(rig, &Workload::all_new(args.messages * factor), replicas).await?,
            );
        }
        rounds.push(round);
    }
    header(&[
        "queued, all new",
        "replicas",
        "messages/s",
        "÷ first row",
        "peak MiB a replica",
    ]);
    for (place, (factor, replicas)) in cases.into_iter().enumerate() {
        let rate = median(&rounds, |round| round[place].rate);
        let ratio = median(&rounds, |round| round[place].rate / round[0].rate);
        let memory = median(&rounds, |round| round[place].peak_mib);
        println!(
            "| {} | {replicas} | {rate:.0} | {ratio:.2} | {memory:.1} |",
            args.messages * factor
        );
    }
    Ok(())
}
