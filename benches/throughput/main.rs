//! The benchmark. `scripts/bench` runs it, and `docs/performance.md` explains it.

#![allow(clippy::print_stdout, reason = "the tables are its result")]

mod baselines;
mod chart;
mod delay;
mod pacer;
mod quota;
mod record;
mod relay;
mod report;
mod rig;
mod scaling;
mod sources;
mod worker;
mod workload;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};
use mongodb::bson::doc;

use report::{header, median, ratio};
use rig::{Rig, Run};
use worker::Setup;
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
    /// Of the built-in workloads, only those with one of these in their name
    #[arg(long, value_delimiter = ',')]
    workloads: Vec<String>,
    /// Draw the rates into this SVG file
    #[arg(long)]
    chart: Option<PathBuf>,
    /// Only compare the rates with those of this other build of the worker
    #[arg(long, value_name = "BINARY")]
    against: Option<PathBuf>,
    /// Measure this build of the worker, such as an installed one
    #[arg(long)]
    binary: Option<PathBuf>,
    /// Measure even on a debug build of MongoDB, which is much slower
    #[arg(long)]
    allow_debug_server: bool,
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    Rates,
    Sources,
    Fields,
    Size,
    Identifiers,
    Scale,
    Distance,
    Delay,
}

#[tokio::main]
async fn main() -> Result<()> {
    let args = Args::parse();
    let binary = args.binary.as_ref().map(|path| caller().join(path));
    let rig = Rig::connect(binary.unwrap_or(env!("CARGO_BIN_EXE_company-worker").into())).await?;
    let build = rig.database.run_command(doc! {"buildInfo": 1}).await?;
    let (version, is_debug) = (build.get_str("version")?, build.get_bool("debug")?);
    ensure!(
        !is_debug || args.allow_debug_server,
        "MongoDB {version} is a debug build; set MONGODB_VERSION=7.0, or pass --allow-debug-server"
    );
    let kind = if is_debug { "a debug" } else { "an optimized" };
    println!("MongoDB {version}, {kind} build");
    let wanted = |part| args.only.is_empty() || args.only.contains(&part);
    // The first run pays for cold caches, whichever contender it is.
    let top_rate = worker::run(&rig, &Workload::all_new(args.messages), &Setup::default())
        .await?
        .rate;
    if let Some(other) = &args.against {
        return against(&rig, &args, other).await;
    }
    let top_rate = if wanted(Part::Rates) {
        rates(&rig, &args).await?
    } else {
        top_rate
    };
    if wanted(Part::Sources) {
        sources::report(&rig, args.rounds, args.messages).await?;
    }
    if wanted(Part::Fields) {
        scaling::fields(&rig, args.rounds, args.messages).await?;
    }
    if wanted(Part::Size) {
        scaling::collection_size(&rig, args.rounds).await?;
    }
    if wanted(Part::Identifiers) {
        scaling::identifiers(&rig, args.rounds, args.messages).await?;
    }
    if wanted(Part::Scale) {
        scaling::replicas(&rig, args.rounds, args.messages).await?;
    }
    if wanted(Part::Distance) {
        scaling::distance(&rig, args.rounds, args.messages).await?;
    }
    if wanted(Part::Delay) {
        delay::report(&rig, args.rounds, top_rate).await?;
    }
    Ok(())
}

/// The folder in which the script was called.
fn caller() -> PathBuf {
    std::env::var_os("BENCH_CALLER_DIR")
        .unwrap_or_default()
        .into()
}

fn is_chosen(workload: &Workload, args: &Args) -> bool {
    let is_in_name = |part: &String| workload.name.contains(part);
    args.workloads.is_empty() || args.workloads.iter().any(is_in_name)
}

fn workloads(args: &Args) -> Result<Vec<Workload>> {
    let mut workloads = Workload::standard(args.messages);
    workloads.retain(|workload| is_chosen(workload, args));
    for file in &args.files {
        workloads.push(Workload::of_file(&caller().join(file))?);
    }
    Ok(workloads)
}

/// Returns the worker's rate on the first workload.
async fn rates(rig: &Rig, args: &Args) -> Result<f64> {
    let workloads = workloads(args)?;
    header(&[
        "messages/s",
        "worker",
        "peer",
        "worker ÷ peer (range)",
        "one by one",
        "ack only",
    ]);
    let (mut bars, mut costs) = (Vec::new(), Vec::new());
    for workload in &workloads {
        let mut rounds: Vec<[Run; 2]> = Vec::new();
        for _ in 0..args.rounds {
            rounds.push([
                worker::run(rig, workload, &Setup::default()).await?,
                baselines::peer(rig, workload).await?,
            ]);
        }
        let [ours, peer] = [0, 1].map(|index| median(&rounds, |round| round[index].rate));
        let ratio = ratio(&rounds, |round| round[0].rate / round[1].rate);
        let one_by_one = baselines::one_by_one(rig, workload).await?.rate;
        let (limit, name) = (
            baselines::ack_only(rig, workload).await?.rate,
            &workload.name,
        );
        println!("| {name} | {ours:.0} | {peer:.0} | {ratio} | {one_by_one:.0} | {limit:.0} |");
        bars.push((name.as_str(), [ours, peer, one_by_one]));
        costs.push((name, rounds));
    }

    header(&[
        "CPU µs/message",
        "worker",
        "mongod",
        "broker",
        "worker ÷ broker (range)",
        "peer",
        "mongod under the peer",
        "worker's peak MiB",
    ]);
    for (name, rounds) in &costs {
        let of = |measure: fn(&[Run; 2]) -> f64| median(rounds, measure);
        let (worker, mongod, broker) = (
            of(|r| r[0].worker_cpu),
            of(|r| r[0].mongod_cpu),
            of(|r| r[0].broker_cpu),
        );
        let share = ratio(rounds, |r| r[0].worker_cpu / r[0].broker_cpu);
        let (peer, under_peer, memory) = (
            of(|r| r[1].worker_cpu),
            of(|r| r[1].mongod_cpu),
            of(|r| r[0].peak_mib),
        );
        println!(
            "| {name} | {worker:.0} | {mongod:.0} | {broker:.0} | {share} | {peer:.0} | {under_peer:.0} | {memory:.1} |"
        );
    }
    if let Some(path) = &args.chart {
        std::fs::write(caller().join(path), chart::draw(&bars))?;
    }
    Ok(bars.first().context("no workload has such a name")?.1[0])
}

/// The workloads that `--against` compares, each with the settings that it needs.
fn comparisons(args: &Args) -> Result<Vec<(Workload, Setup)>> {
    const FIELDS: usize = 200;
    let wide = (
        Workload::wide(10 * args.messages / FIELDS, FIELDS, false),
        Setup {
            numbered_fields: FIELDS,
            ..Setup::default()
        },
    );
    let listed = (
        Workload::of_sites(args.messages, sources::SITES, true),
        Setup {
            sources: sources::SITES,
            ..Setup::default()
        },
    );
    let plain = workloads(args)?
        .into_iter()
        .map(|workload| (workload, Setup::default()));
    let brackets = [Workload::all_new, Workload::recrawl]
        .map(|plain| (plain(args.messages).with_brackets(), Setup::default()));
    let special = [listed, wide]
        .into_iter()
        .chain(brackets)
        .filter(|(workload, _)| is_chosen(workload, args));
    Ok(plain.chain(special).collect())
}

/// Whether a change has made the worker slower: the two builds take turns on each workload.
async fn against(rig: &Rig, args: &Args, other: &Path) -> Result<()> {
    header(&[
        "messages/s",
        "this build",
        "the other",
        "this ÷ other (range)",
        "CPU µs of worker and mongod, this",
        "other",
    ]);
    for (workload, ours) in &comparisons(args)? {
        let other = Setup {
            binary: Some(caller().join(other)),
            ..ours.clone()
        };
        let mut rounds = Vec::new();
        for round in 0..args.rounds {
            // They take turns at going first, since that one may meet the last workload's checkpoint.
            let (mut setups, mut runs) = ([ours, &other], Vec::new());
            let turn = usize::from(round % 2);
            setups.rotate_left(turn);
            for setup in setups {
                runs.push(worker::run(rig, workload, setup).await?);
            }
            runs.rotate_right(turn);
            rounds.push(runs);
        }
        let [ours, other_rate] = [0, 1].map(|index| median(&rounds, |round| round[index].rate));
        let [our_cpu, other_cpu] = [0, 1].map(|index| {
            let of = |measure: fn(&Run) -> f64| median(&rounds, |round| measure(&round[index]));
            format!(
                "{:.0} + {:.0}",
                of(|run| run.worker_cpu),
                of(|run| run.mongod_cpu)
            )
        });
        let ratio = ratio(&rounds, |round| round[0].rate / round[1].rate);
        println!(
            "| {} | {ours:.0} | {other_rate:.0} | {ratio} | {our_cpu} | {other_cpu} |",
            workload.name
        );
    }
    Ok(())
}
