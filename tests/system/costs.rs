//! Memory, statements and CPU time stay in line with the work, however many sources and fields there are.

use futures_util::StreamExt;
use itertools::Itertools;
use mongodb::bson::{Document, doc};
use serde_json::json;

use crate::merge_rules::at;
use crate::multi_updates::{start_profiling, statements};
use crate::support::{Process, Scene, until};

fn sites(count: usize) -> Vec<String> {
    (0..count).map(|number| format!("site{number}")).collect()
}

/// Takes the queue's messages and gives them back, as a worker that is killed does.
async fn mark_as_redelivered(scene: &Scene, count: usize) {
    let (channel, queue) = (scene.channel().await, scene.name.as_str().into());
    let consumer = channel.basic_consume(queue, "".into(), Default::default(), Default::default());
    let mut consumer = consumer.await.unwrap();
    assert_eq!(consumer.by_ref().take(count).count().await, count);
    channel.close(200, "".into()).await.unwrap();
    scene.reaches_depth(&scene.name, count).await;
}

#[tokio::test]
async fn redelivered_records_of_many_sources_and_lists_stay_within_the_memory_limit_at_a_distance()
{
    const RECORDS: usize = 4000;
    let sites = sites(30);
    let mut scene = Scene::new().await.with("record.sources", &sites.join(","));
    let lists = (0..10).map(|number| format!("list{number}")).collect_vec();
    for list in &lists {
        scene.set(&format!("record.merge.{list}"), "current");
    }
    let crawl = |time: i64| {
        let (sites, lists) = (&sites, &lists);
        (0..RECORDS).map(move |n| {
            let mut record =
                json!({"name": n.to_string(), "source": sites[n % 30], "observed_at": time});
            for list in lists {
                record[list] = json!([time.to_string()]);
            }
            record
        })
    };
    scene.ingest(crawl(1)).await;
    scene.publish(crawl(2)).await;
    mark_as_redelivered(&scene, RECORDS).await;

    let network = scene.proxy_mongo().await;
    network.make_distant();
    let worker = scene.spawn(&["run"]);
    until("all are acked", async || {
        let is_done = worker.acked().await == RECORDS;
        assert!(worker.peak_mib() < Some(256), "{:?}", worker.peak_mib());
        is_done
    })
    .await;
    let recrawled = scene
        .companies()
        .count_documents(doc! {"list9": ["2"]})
        .await;
    assert_eq!(recrawled.unwrap(), RECORDS as u64);
}

#[tokio::test]
async fn a_large_value_of_eight_listed_sources_is_stored_and_replaced_since_its_document_fits() {
    let sites = sites(8);
    let scene = Scene::new().await.with("record.sources", &sites.join(","));
    let scene = scene.with("record.merge.text", "newest");
    let worker = scene.worker().await;
    // The document has the value nine times, so neither it nor the old one can be sent twice.
    for ((letter, length), time) in [("a", 1), ("b", 1_000_000), ("c", 1_000_000)]
        .into_iter()
        .zip(1..)
    {
        let text = letter.repeat(length);
        scene
            .publish([json!({"name": "a", "source": sites, "text": text, "observed_at": time})])
            .await;
        worker.acks(time).await;
        let rejects = scene.rejects().await.into_iter().map(|(_, why)| why);
        assert_eq!(rejects.collect_vec(), [""; 0]);
        let document = scene.documents().await.remove(0);
        let by_source = document.get_document("by_source").unwrap();
        let parts = sites
            .iter()
            .map(|site| by_source.get_document(site).unwrap());
        assert!(
            parts
                .chain([&document])
                .all(|part| part.get_str("text").unwrap() == text)
        );
    }
}

#[tokio::test]
async fn records_for_one_name_from_two_listed_sources_in_turn_take_a_few_statements() {
    let scene = Scene::new().await.with("record.sources", "site0,site1");
    let record = |n: usize| json!({"name": "hot", "source": format!("site{}", n % 2), "abbs": [n.to_string()], "observed_at": n + 1});
    scene.ingest([record(0)]).await;
    start_profiling(&scene).await;
    scene.ingest([(1..=1000).map(record).collect()]).await;
    let last =
        doc! {"abbs": ["1000"], "by_source.site0.abbs": ["1000"], "by_source.site1.abbs": ["999"]};
    assert_eq!(scene.companies().count_documents(last).await.unwrap(), 1);
    let count = statements(&scene, true).await + statements(&scene, false).await;
    assert!((1..=20).contains(&count), "{count}");
}

/// The CPU seconds in which `retract` works out 20,000 values, in companies of so many fields.
async fn cost_of_retract(fields: usize) -> f64 {
    let mut scene = Scene::new().await.with("record.sources", "good,bad");
    for field in 0..fields {
        scene.set(&format!("record.merge.f{field}"), "newest");
    }
    let said = |value: &str, time| -> Document {
        let field = |n| doc! {format!("f{n}"): value, format!("f{n}_observed_at"): at(time)};
        (0..fields).flat_map(field).collect()
    };
    let mut company = doc! {
        "abbs": [], "source": ["good", "bad"],
        "by_source": {"good": said("right", 1), "bad": said("wrong", 2)},
    };
    company.extend(said("wrong", 2));
    let count = 20_000 / fields;
    let named = |n: usize| {
        Document::from_iter(
            doc! {"name": n.to_string()}
                .into_iter()
                .chain(company.clone()),
        )
    };
    (scene.companies().insert_many((0..count).map(named)).await).unwrap();

    let binary = scene.command(&[]).as_std().get_program().to_owned();
    let script = r#"TIMEFORMAT=%U; time "$0" retract bad"#;
    let timed = scene.command_of("bash", &["-c", script, binary.to_str().unwrap()]);
    let output = Process::spawn(timed).output().await.exits(0);
    assert!(
        output.stdout.contains(&format!("from {count} companies")),
        "{output:?}"
    );
    output.stderr.lines().last().unwrap().parse().unwrap()
}

#[tokio::test]
async fn a_value_costs_retract_no_more_in_a_company_of_many_fields() {
    let (narrow, wide) = (cost_of_retract(25).await, cost_of_retract(500).await);
    // A cost that grows with the square of the fields would make it twenty times as much.
    assert!(wide < 4.0 * narrow, "{wide} s against {narrow} s");
}
