//! The time from publishing a message until a majority read finds its document.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use mongodb::bson::doc;
use mongodb::options::ReadConcern;
use tokio::time::sleep;

use crate::record::{Record, company};
use crate::report::{header, median, quantile};
use crate::rig::{QUEUE, Rig, open_channel, publish};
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
    /// The mean time from delivery to ack, which is the part that the worker has a say in.
    in_worker: Option<f64>,
}

pub async fn report(rig: &Rig, rounds: u8, top_rate: f64) -> Result<()> {
    let (mut results, [low, high]) = (Vec::new(), [top_rate / 4.0, top_rate / 2.0]);
    for _ in 0..rounds {
        results.push([
            by_hand(rig).await?,
            lone(rig).await?,
            under_load(rig, low).await?,
            under_load(rig, high).await?,
        ]);
    }
    let names = [
        "a client that publishes, gets, reads and inserts".into(),
        "a lone message, idle worker".into(),
        format!("among {low:.0} messages/s"),
        format!("among {high:.0} messages/s"),
    ];
    header(&[
        "publish to readable, ms",
        "median",
        "99th percentile",
        "median ÷ first row",
        "mean from delivery to ack",
    ]);
    for (place, name) in names.iter().enumerate() {
        let at = |delays: &Delays, share| quantile(delays.samples.clone(), share);
        let [middle, tail] = [0.5, 0.99].map(|share| median(&results, |r| at(&r[place], share)));
        let ratio = median(&results, |r| at(&r[place], 0.5) / at(&r[0], 0.5));
        let ours = median(&results, |r| r[place].in_worker.unwrap_or_default());
        let ours = results[0][place]
            .in_worker
            .map_or(String::new(), |_| format!("{ours:.1}"));
        println!("| {name} | {middle:.1} | {tail:.1} | {ratio:.2} | {ours} |");
    }
    Ok(())
}

async fn finish(mut worker: Worker, samples: Vec<f64>) -> Result<Delays> {
    let seconds = worker.exact_metric("delivery_to_ack_seconds_sum")?;
    let in_worker = Some(1000.0 * seconds / worker.exact_metric("delivery_to_ack_seconds_count")?);
    worker.stop().await?;
    Ok(Delays { samples, in_worker })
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
    rig.fill_queue(&[]).await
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
    Ok(Delays {
        samples: sample(|taken| taken < LONE_MESSAGES, trip).await?,
        in_worker: None,
    })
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
    let millis = sample(|taken| taken < LONE_MESSAGES, trip).await?;
    finish(worker, millis).await
}

async fn under_load(rig: &Rig, rate: f64) -> Result<Delays> {
    let bodies = Workload::all_new((rate * LOAD_SECONDS) as usize).bodies;
    let (mut worker, messages) = (idle_worker(rig).await?, bodies.len());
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
    let millis = sample(|_| !load.is_finished(), trip).await?;
    load.await??;
    while worker.metric("messages_acked_total")? < messages + millis.len() {
        sleep(IDLE).await;
    }
    let stored = rig.companies().count_documents(doc! {}).await?;
    ensure!(
        stored as usize == messages + millis.len(),
        "documents are missing"
    );
    finish(worker, millis).await
}
