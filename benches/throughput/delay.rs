//! How long a message takes: from publishing until its document can be read, and in the worker.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use mongodb::bson::doc;
use mongodb::options::ReadConcern;
use tokio::time::sleep;

use crate::pacer::Pacer;
use crate::record::{Record, company};
use crate::report::{header, median, quantile};
use crate::rig::{QUEUE, Rig, machine_ticks, open_channel, publish};
use crate::worker::{Setup, Worker};
use crate::workload::Workload;

const LONE_MESSAGES: usize = 300;
const IDLE: Duration = Duration::from_millis(10);
const LOAD_SECONDS: f64 = 5.0;
/// Past the numbers of the background load.
const FIRST_PROBE: usize = 1 << 40;

/// In milliseconds.
struct Delays {
    samples: Vec<f64>,
    /// The mean time from delivery to ack, by the worker's own metric.
    in_worker: Option<f64>,
    /// The share of all cores that was in use meanwhile.
    busy: f64,
}

pub async fn report(rig: &Rig, rounds: u8, top_rate: f64) -> Result<()> {
    let (mut results, [low, high]) = (Vec::new(), [top_rate / 4.0, top_rate / 2.0]);
    for _ in 0..rounds {
        results.push([
            by_hand(rig).await?,
            lone(rig).await?,
            under_load(rig, low).await?,
            under_load(rig, high).await?,
            paced(rig, low).await?,
            paced(rig, high).await?,
        ]);
    }
    let names = [
        "a client that publishes, gets, reads and inserts".into(),
        "a lone message, idle worker".into(),
        format!("among {low:.0} published a second"),
        format!("among {high:.0} published a second"),
        format!("among {low:.0} paced a second"),
        format!("among {high:.0} paced a second"),
    ];
    header(&[
        "delay in ms",
        "median",
        "99th percentile",
        "mean in the worker",
        "cores busy",
    ]);
    for (index, name) in names.iter().enumerate() {
        let at = |delays: &Delays, share| quantile(delays.samples.clone(), share);
        let [middle, tail] = [0.5, 0.99].map(|share| median(&results, |r| at(&r[index], share)));
        let ours = median(&results, |r| r[index].in_worker.unwrap_or_default());
        let ours = results[0][index]
            .in_worker
            .map_or(String::new(), |_| format!("{ours:.1}"));
        let busy = 100.0 * median(&results, |r| r[index].busy);
        println!("| {name} | {middle:.1} | {tail:.1} | {ours} | {busy:.0}% |");
    }
    Ok(())
}

async fn measure(sampling: impl Future<Output = Result<Vec<f64>>>) -> Result<Delays> {
    let (before, samples, after) = (machine_ticks()?, sampling.await?, machine_ticks()?);
    Ok(Delays {
        samples,
        in_worker: None,
        busy: (after[0] - before[0]) / (after[1] - before[1]),
    })
}

/// Waits for the last acks, and checks that each message has made a document.
async fn finish(rig: &Rig, mut worker: Worker, messages: usize, delays: Delays) -> Result<Delays> {
    while worker.metric("messages_acked_total")? < messages {
        sleep(IDLE).await;
    }
    let stored = rig.companies().count_documents(doc! {}).await?;
    ensure!(stored as usize == messages, "documents are missing");
    let seconds = worker.exact_metric("delivery_to_ack_seconds_sum")?;
    let in_worker = Some(1000.0 * seconds / messages as f64);
    worker.stop().await?;
    Ok(Delays {
        in_worker,
        ..delays
    })
}

async fn is_readable(rig: &Rig, record: &Record) -> Result<bool> {
    let companies = rig.companies();
    let found = companies
        .find_one(doc! {"name": &record.name})
        .read_concern(ReadConcern::majority());
    Ok(found.await?.is_some())
}

async fn reset(rig: &Rig) -> Result<()> {
    rig.fill_collection(&[]).await?;
    rig.fill_queue(&[], false).await
}

/// Times `trip` for one new company after another, with a rest between, while `more` says so.
async fn sample(
    more: impl Fn(usize) -> bool,
    trip: impl AsyncFn(&Record) -> Result<()>,
) -> Result<Vec<f64>> {
    let mut millis = Vec::new();
    while more(millis.len()) {
        sleep(IDLE).await;
        let (record, began) = (company(FIRST_PROBE + millis.len()), Instant::now());
        trip(&record).await?;
        millis.push(began.elapsed().as_secs_f64() * 1000.0);
    }
    Ok(millis)
}

async fn by_hand(rig: &Rig) -> Result<Delays> {
    reset(rig).await?;
    let trip = async |record: &Record| {
        publish(&rig.channel, &serde_json::to_vec(record)?)
            .await?
            .await?;
        let got = rig
            .channel
            .basic_get(QUEUE.into(), Default::default())
            .await?
            .context("no message")?;
        ensure!(!is_readable(rig, record).await?, "the name is not new");
        rig.companies().insert_one(record.document()).await?;
        got.ack(Default::default()).await?;
        Ok(())
    };
    measure(sample(|taken| taken < LONE_MESSAGES, trip)).await
}

async fn through_worker(rig: &Rig, record: &Record, poll: Duration) -> Result<()> {
    publish(&rig.channel, &serde_json::to_vec(record)?)
        .await?
        .await?;
    while !is_readable(rig, record).await? {
        // Tokio's timer cannot wait less than a millisecond.
        std::thread::sleep(poll);
    }
    Ok(())
}

async fn idle_worker(rig: &Rig) -> Result<Worker> {
    reset(rig).await?;
    let mut worker = Worker::start(rig, &Setup::default(), false)?;
    while worker.metric("ready")? == 0 {
        sleep(IDLE).await;
    }
    Ok(worker)
}

async fn lone(rig: &Rig) -> Result<Delays> {
    let worker = idle_worker(rig).await?;
    let trip =
        async |record: &Record| through_worker(rig, record, Duration::from_micros(100)).await;
    let delays = measure(sample(|taken| taken < LONE_MESSAGES, trip)).await?;
    finish(rig, worker, LONE_MESSAGES, delays).await
}

async fn under_load(rig: &Rig, rate: f64) -> Result<Delays> {
    let bodies = Workload::all_new((rate * LOAD_SECONDS) as usize).bodies;
    let (worker, messages) = (idle_worker(rig).await?, bodies.len());
    let channel = open_channel(&rig.amqp_url).await?;
    let load = tokio::spawn(async move {
        let began = tokio::time::Instant::now();
        for (chunk, number) in bodies.chunks(50).zip(0..) {
            tokio::time::sleep_until(began + Duration::from_secs_f64(50.0 / rate) * number).await;
            futures_util::future::try_join_all(chunk.iter().map(|body| publish(&channel, body)))
                .await?;
        }
        let seconds = began.elapsed().as_secs_f64();
        ensure!(
            seconds < LOAD_SECONDS * 1.1,
            "the load took {seconds:.1} s, so it missed its rate"
        );
        Ok(())
    });
    let trip = async |record: &Record| through_worker(rig, record, Duration::from_millis(1)).await;
    let delays = measure(sample(|_| !load.is_finished(), trip)).await?;
    load.await??;
    finish(rig, worker, messages + delays.samples.len(), delays).await
}

/// From when each message of a full queue is due at the worker until its ack.
async fn paced(rig: &Rig, rate: f64) -> Result<Delays> {
    let bodies = Workload::all_new((rate * LOAD_SECONDS) as usize).bodies;
    rig.fill_collection(&[]).await?;
    rig.fill_queue(&bodies, false).await?;
    let (pacer, address) = Pacer::start(rig.amqp_host.clone(), rate).await?;
    let setup = Setup {
        amqp_url: Some(rig.amqp_url.replace(&rig.amqp_host, &address)),
        ..Setup::default()
    };
    let mut worker = Worker::start(rig, &setup, false)?;
    let all_acked = async {
        while pacer.acked() < bodies.len() {
            worker.ensure_running()?;
            sleep(IDLE).await;
        }
        Ok(pacer.millis_to_ack())
    };
    let delays = measure(all_acked).await?;
    finish(rig, worker, bodies.len(), delays).await
}
