//! The soak. `scripts/soak` runs it, and `docs/guarantees.md` explains it.

#![allow(clippy::print_stdout, reason = "the counts are its result")]
#![allow(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::panic,
    reason = "it fails by panicking"
)]

mod faults;
mod plan;
#[allow(dead_code, unused_imports, reason = "the tests use more of it")]
#[path = "../../tests/system/support/mod.rs"]
mod support;

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::Parser;
use futures_util::TryStreamExt;
use itertools::Itertools;
use lapin::options::BasicPublishOptions;
use lapin::types::AMQPValue;
use lapin::{BasicProperties, Connection};
use mongodb::bson::{Bson, Document, doc};
use tokio::time::{sleep, timeout};

use faults::Faults;
use plan::{Kind, Plan};
use support::{Mongod, Proxy, Rabbit, Scene};

const WINDOW: usize = 1000;
/// The publisher stays only so far ahead, so that faults strike it too.
const MAX_BACKLOG: u32 = 20_000;

#[derive(Parser)]
#[command(name = "scripts/soak")]
struct Args {
    #[arg(long, default_value_t = 1_000_000)]
    messages: usize,
    #[arg(long, default_value_t = 1)]
    seed: u64,
    #[arg(long, hide = true)]
    bench: bool,
}

#[tokio::main]
async fn main() -> ExitCode {
    let Args { messages, seed, .. } = Args::parse();
    let (plan, faults, began) = (Plan { messages, seed }, Faults::default(), Instant::now());
    // The members know each other by their links, so that workers cannot go round those.
    let (mut members, mut links) = (Vec::new(), Vec::new());
    for _ in 0..3 {
        let member = Mongod::standalone(&["--replSet", "set"]).await;
        links.push(Proxy::to(member.port).await);
        members.push(member);
    }
    let ports: Vec<_> = links.iter().map(|link| link.port).collect();
    support::initiate("set", &ports).await;
    let hosts: Vec<_> = ports
        .iter()
        .map(|port| format!("127.0.0.1:{port}"))
        .collect();
    let mongo_url = format!("mongodb://{}/?replicaSet=set", hosts.join(","));
    let mut rabbit = Rabbit::started(&[]).await;
    let (amqp_url, mut scene) = (
        rabbit.url(),
        Scene::on(Some(rabbit.url()), Some(mongo_url)).await,
    );
    let queues = plan::QUEUES.map(|suffix| format!("{}{suffix}", scene.name));
    // As a producer declares them, with the broker's default delivery limit.
    let quorum = [("x-queue-type", AMQPValue::LongString("quorum".into()))];
    for queue in &queues {
        scene.declare(queue, &quorum).await;
    }
    scene.set_config(&plan::SETTINGS.replace("QUEUE", &scene.name));
    let link = Proxy::to(rabbit.port).await;
    scene.set("amqp.url", &format!("amqp://127.0.0.1:{}", link.port));
    links.push(link);
    let broken =
        doc! {"insert": "companies", "documents": [{"name": plan::BROKEN_NAME, "source": "text"}]};
    let index = doc! {"createIndexes": "companies", "indexes": [{"key": {"name": "text"}, "name": "words"}]};
    for command in [broken, index] {
        scene.database.run_command(command).await.unwrap();
    }
    let mut workers = vec![
        scene.worker().await,
        scene.worker().await,
        scene.worker().await,
    ];

    let random = |part| fastrand::Rng::with_seed(seed * 4 + part);
    tokio::join!(
        async {
            publish(&plan, &amqp_url, &queues).await;
            faults.stop.cancel();
        },
        faults.of_workers(random(0), &mut workers, &scene),
        faults.of_mongodb(random(1), &mut members),
        faults.of_broker(random(2), &mut rabbit),
        faults.of_links(random(3), &links),
    );

    // With the faults over, the workers must finish by themselves.
    let mut quiet_since = Instant::now();
    let settled = timeout(Duration::from_mins(5), async {
        while quiet_since.elapsed() < Duration::from_secs(15) {
            sleep(Duration::from_secs(1)).await;
            let mut is_busy = backlog(&amqp_url, &queues).await.ok() != Some(0);
            for worker in &mut workers {
                faults.tend(worker, &scene);
                let (status, _) = worker.get("/readyz").await;
                is_busy |= status != 200 || worker.metric("messages_in_flight").await > 0;
            }
            quiet_since = if is_busy { Instant::now() } else { quiet_since };
        }
    });
    if settled.await.is_err() {
        faults.restarts_by_hand.update(|count| count + 1);
        for worker in &workers {
            println!("a worker says: {}", worker.get("/readyz").await.1);
        }
    }

    // The first client may be stuck on a link that was silenced.
    scene.database = Mongod::primary(&mut members)
        .await
        .client()
        .await
        .database(&scene.name);
    let mut counts = count_stored(&plan, &scene).await;
    counts.extend(count_dead(&plan, &scene, &queues).await);
    counts.push(("restarts by hand", faults.restarts_by_hand.get()));
    println!(
        "{messages} messages, seed {seed}, in {} s",
        began.elapsed().as_secs()
    );
    println!("faults: {:?}", faults.counts.borrow());
    counts
        .iter()
        .for_each(|(what, count)| println!("{what:<40}{count}"));
    println!("{:<40}{}", "peak MiB of a replica", faults.peak_mib.get());
    ExitCode::from(u8::from(counts.iter().any(|(_, count)| *count > 0)))
}

async fn backlog(url: &str, queues: &[String]) -> anyhow::Result<u32> {
    let connection = Connection::connect(&format!("{url}%2f"), Default::default()).await?;
    let (channel, mut total) = (connection.create_channel().await?, 0);
    for queue in queues {
        let passive = lapin::options::QueueDeclareOptions::default().passive();
        total += channel
            .queue_declare(queue.as_str().into(), passive, Default::default())
            .await?
            .message_count();
    }
    Ok(total)
}

/// Sends each window again until the broker has confirmed all of it.
async fn publish(plan: &Plan, url: &str, queues: &[String]) {
    let send = async |numbers: Range<usize>| {
        anyhow::ensure!(backlog(url, queues).await? < MAX_BACKLOG);
        let connection = Connection::connect(&format!("{url}%2f"), Default::default()).await?;
        let channel = connection.create_channel().await?;
        channel.confirm_select(Default::default()).await?;
        let mut confirms = Vec::new();
        for number in numbers {
            let queue = queues[plan.queue(number)].as_str().into();
            let options = BasicPublishOptions {
                mandatory: true,
                ..Default::default()
            };
            let properties = BasicProperties::default()
                .with_delivery_mode(2)
                .with_message_id(number.to_string().into());
            confirms.push(
                channel
                    .basic_publish("".into(), queue, options, &plan.body(number), properties)
                    .await?,
            );
        }
        for confirm in confirms {
            let confirmation = confirm.await?;
            anyhow::ensure!(confirmation.is_ack() && confirmation.take_message().is_none());
        }
        Ok(())
    };
    for start in (0..plan.messages).step_by(WINDOW) {
        let numbers = start..plan.messages.min(start + WINDOW);
        while !matches!(
            timeout(Duration::from_secs(30), send(numbers.clone())).await,
            Ok(Ok(()))
        ) {
            sleep(Duration::from_millis(300)).await;
        }
        if numbers.end % 100_000 == 0 {
            println!("{} confirmed", numbers.end);
        }
    }
}

async fn count_stored(plan: &Plan, scene: &Scene) -> Vec<(&'static str, usize)> {
    let good = (0..plan.messages).filter(|number| plan.kind(*number) == Kind::Good);
    let by_name = good.into_group_map_by(|number| plan.name_of(*number));
    let mut expected: HashMap<_, _> = by_name
        .into_iter()
        .map(|(name, numbers)| (format!("公司 {name}"), (name, numbers)))
        .collect();
    let (mut lost, mut duplicates, mut wrong, mut misordered) = (0, 0, 0, 0);
    let companies = scene.companies();
    let mut documents = companies
        .find(doc! {"source": {"$type": "array"}})
        .projection(doc! {"_id": 0})
        .await
        .unwrap();
    while let Some(mut document) = documents.try_next().await.unwrap() {
        let Some((name, numbers)) = expected.remove(document.get_str("name").unwrap()) else {
            duplicates += 1;
            continue;
        };
        let sources = document.remove("source").unwrap();
        let sources = sources.as_array().unwrap();
        let sent = numbers.iter().flat_map(|number| plan.sources(*number));
        let sent = sent.unique().map(Bson::from).collect_vec();
        let missing = sent.iter().filter(|s| !sources.contains(s)).count();
        let mut has_times = normalize(&mut document, &["created_at", "updated_at"]);
        for (_, subdocument) in document.get_document_mut("by_source").unwrap().iter_mut() {
            let times = ["changed_at", "_history"];
            has_times &= normalize(subdocument.as_document_mut().unwrap(), &times);
        }
        let is_untimed = plan.queue(numbers[0]) == plan::UNTIMED;
        if is_untimed {
            has_times &= document.contains_key("abbs_observed_at");
            plan::remove_stamps(&mut document);
        }
        let is_right = has_times
            && sources.len() + missing == sent.len()
            && document == plan.document(name, &numbers);
        lost += missing;
        wrong += usize::from(!is_right && !is_untimed);
        misordered += usize::from(!is_right && is_untimed);
    }
    lost += expected
        .values()
        .map(|(_, numbers)| numbers.len())
        .sum::<usize>();
    vec![
        ("lost sources", lost),
        ("duplicate documents", duplicates),
        ("documents with a wrong value", wrong),
        ("the same, from the untimed queue", misordered),
    ]
}

/// Sorts the phones and removes these times. Returns whether it had them all.
fn normalize(fields: &mut Document, times: &[&str]) -> bool {
    let phones = fields.get_array_mut("phones").unwrap();
    phones.sort_by_key(Bson::as_i32);
    times.iter().all(|time| fields.remove(time).is_some())
}

async fn count_dead(plan: &Plan, scene: &Scene, queues: &[String]) -> [(&'static str, usize); 2] {
    let mut dead = HashSet::new();
    for queue in queues {
        for letter in scene.take(&format!("{queue}.dead")).await {
            let number: usize = letter
                .properties
                .message_id()
                .as_ref()
                .unwrap()
                .as_str()
                .parse()
                .unwrap();
            dead.extend((letter.data == plan.body(number)).then_some(number));
        }
    }
    let bad: HashSet<_> = (0..plan.messages)
        .filter(|number| plan.kind(*number) != Kind::Good)
        .collect();
    println!("{} of the messages were bad", bad.len());
    [
        (
            "good messages in the dead queue",
            dead.difference(&bad).count(),
        ),
        (
            "bad messages missing from it",
            bad.difference(&dead).count(),
        ),
    ]
}
