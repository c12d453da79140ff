//! What `record.sources` costs: the same records, with and without it.

use anyhow::Result;

use crate::report::{header, median, ratio};
use crate::rig::{Rig, Run};
use crate::worker::{self, Setup};
use crate::workload::Workload;

pub const SITES: &[&str] = &["registry.example", "exchange.example", "jobs.example"];

const EARLIER_CRAWLS: usize = 10;

pub async fn report(rig: &Rig, rounds: u8, messages: usize) -> Result<()> {
    let [without, mut with] = [&[], SITES].map(|sources| {
        let setup = Setup {
            sources,
            ..Setup::default()
        };
        (
            Workload::of_sites(messages, SITES, !sources.is_empty()),
            setup,
        )
    });
    worker::run(rig, &with.0.earlier_crawls(EARLIER_CRAWLS), &with.1).await?;
    with.0.stored = Some(rig.documents().await?);
    let mut runs = Vec::new();
    for _ in 0..rounds {
        runs.push([
            worker::run(rig, &with.0, &with.1).await?,
            worker::run(rig, &without.0, &without.1).await?,
        ]);
    }
    header(&[
        "a stamped recrawl by three sites",
        "messages/s",
        "÷ without the setting (range)",
        "worker's CPU µs/message",
        "mongod's",
        "bytes a document",
    ]);
    for (index, (workload, _)) in [with, without].iter().enumerate() {
        let of = |measure: fn(&Run) -> f64| median(&runs, |round| measure(&round[index]));
        let [rate, worker, mongod] = [of(|r| r.rate), of(|r| r.worker_cpu), of(|r| r.mongod_cpu)];
        let ratio = ratio(&runs, |round| round[index].rate / round[1].rate);
        let name = &workload.name;
        let bytes = match &workload.stored {
            Some(stored) => stored.iter().map(|d| d.as_bytes().len()).sum::<usize>() / stored.len(),
            None => workload.before[0].document().to_vec()?.len(),
        };
        println!("| {name} | {rate:.0} | {ratio} | {worker:.0} | {mongod:.0} | {bytes} |");
    }
    Ok(())
}
