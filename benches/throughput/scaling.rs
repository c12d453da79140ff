//! How the rate follows the number of replicas, the records' fields, the collection's size, and the distance to MongoDB.

use std::time::Duration;

use anyhow::Result;

use crate::report::{header, median};
use crate::rig::{Rig, Run};
use crate::worker::{self, Setup};
use crate::workload::Workload;
use crate::{quota, relay};

/// Runs each case in turn, round after round, and prints their rates beside that of the first.
async fn compare(
    rig: &Rig,
    rounds: u8,
    title: &str,
    cases: &[(String, &Workload, Setup)],
) -> Result<()> {
    let mut results: Vec<Vec<Run>> = Vec::new();
    for _ in 0..rounds {
        let mut round = Vec::new();
        for (_, workload, setup) in cases {
            round.push(worker::run(rig, workload, setup).await?);
        }
        results.push(round);
    }
    header(&[
        title,
        "messages/s",
        "÷ first row",
        "worker's CPU µs/message",
        "mongod's",
        "peak MiB a replica",
    ]);
    for (index, (name, ..)) in cases.iter().enumerate() {
        let rate = median(&results, |round| round[index].rate);
        let ratio = median(&results, |round| round[index].rate / round[0].rate);
        let memory = median(&results, |round| round[index].peak_mib);
        let cpu = median(&results, |round| round[index].worker_cpu);
        let mongod = median(&results, |round| round[index].mongod_cpu);
        println!("| {name} | {rate:.0} | {ratio:.2} | {cpu:.0} | {mongod:.0} | {memory:.1} |");
    }
    Ok(())
}

pub async fn replicas(rig: &Rig, rounds: u8, messages: usize) -> Result<()> {
    let (usual, long) = (
        Workload::all_new(messages).with_brokers_time(),
        Workload::all_new(10 * messages).with_brokers_time(),
    );
    let case = |replicas, image: Option<&'static str>| {
        let setup = Setup {
            replicas,
            image,
            ..Setup::default()
        };
        (format!("{replicas} × {messages}"), &usual, setup)
    };
    let backlog = (format!("1 × {}", 10 * messages), &long, Setup::default());
    compare(
        rig,
        rounds,
        "replicas × queued, all new",
        &[case(1, None), case(4, None), backlog],
    )
    .await?;
    cost_of_sharing(rig, rounds, 5 * messages).await?;
    match quota::image() {
        Ok(image) => {
            let cases = [case(1, Some(image)), case(4, Some(image))];
            compare(rig, rounds, "the same, each held to 5% of a core", &cases).await
        }
        Err(error) => {
            println!("\nSkipped: replicas with a CPU quota, which need Docker ({error:#}).");
            Ok(())
        }
    }
}

/// In a shared queue an unchanged record is written too, for its stamp. The backlog must be long,
/// since the replicas take a second or two to join.
async fn cost_of_sharing(rig: &Rig, rounds: u8, messages: usize) -> Result<()> {
    let recrawl = Workload::recrawl(messages).with_brokers_time();
    let cases = [("1 replica", 1), ("4 replicas that share", 4)].map(|(name, replicas)| {
        let setup = Setup {
            replicas,
            ..Setup::default()
        };
        (name.to_owned(), &recrawl, setup)
    });
    compare(rig, rounds, "a recrawl with the broker's times", &cases).await
}

pub async fn fields(rig: &Rig, rounds: u8, messages: usize) -> Result<()> {
    let mut ten = Workload::standard(messages);
    ten.retain(Workload::has_details);
    let cases = Vec::from_iter(ten.iter().map(|w| (w.name.clone(), w, Setup::default())));
    compare(rig, rounds, "optional fields", &cases).await?;

    let [ruled, extra] = [false, true].map(|has_extra| Workload::wide(messages, 10, has_extra));
    let setup = Setup {
        numbered_fields: 10,
        ..Setup::default()
    };
    let cases = [
        ("under newest".into(), &ruled, setup),
        ("under extra".into(), &extra, Setup::default()),
    ];
    compare(rig, rounds, "ten further fields", &cases).await?;

    let wide = [20, 200].map(|fields| {
        (
            fields,
            Workload::wide(10 * messages / fields, fields, false),
        )
    });
    let cases = wide.each_ref().map(|(fields, workload)| {
        let setup = Setup {
            numbered_fields: *fields,
            ..Setup::default()
        };
        (workload.name.clone(), workload, setup)
    });
    compare(rig, rounds, "a stamped recrawl of wide records", &cases).await
}

pub async fn collection_size(rig: &Rig, rounds: u8) -> Result<()> {
    let sizes = [100_000, 1_000_000].map(Workload::recrawl);
    let cases =
        (sizes.each_ref()).map(|w| (format!("{} documents", w.before.len()), w, Setup::default()));
    compare(rig, rounds, "a recrawl of all", &cases).await
}

pub async fn identifiers(rig: &Rig, rounds: u8, messages: usize) -> Result<()> {
    let workloads = [true, false].map(|names| Workload::with_codes(messages, 1_000_000, names));
    let setup = Setup {
        has_identifier: true,
        ..Setup::default()
    };
    let cases = workloads
        .each_ref()
        .map(|w| (w.name.clone(), w, setup.clone()));
    compare(rig, rounds, "a recrawl among 1,000,000 documents", &cases).await
}

pub async fn distance(rig: &Rig, rounds: u8, messages: usize) -> Result<()> {
    let (recrawl, mut cases) = (Workload::recrawl(messages), Vec::new());
    for millis in [0, 50] {
        let address = relay::start(rig.mongo_host.clone(), Duration::from_millis(millis)).await?;
        let mongo_url = Some(rig.mongo_url.replace(&rig.mongo_host, &address));
        let setup = Setup {
            mongo_url,
            ..Setup::default()
        };
        cases.push((format!("{millis} ms round trip"), &recrawl, setup));
    }
    compare(rig, rounds, "recrawl, through a relay to MongoDB", &cases).await
}
