//! A write changes only what its records say, whoever else writes between its read and its landing.

use std::cell::Cell;
use std::time::Duration;

use mongodb::bson::{Bson, DateTime, Document, doc};
use serde_json::{Value, json};

use crate::merge_rules::{at, configured};
use crate::support::{PROMPTLY, Scene, within};

/// A lone document has a statement of its own, and eight share one.
const GROUP_SIZES: [usize; 2] = [1, 8];
const DISTANT_WRITES: usize = 5;

async fn stored(scene: &Scene, name: &str) -> Document {
    let companies = scene.companies();
    let found = companies
        .find_one(doc! {"name": name})
        .projection(doc! {"_id": 0});
    let mut document = found.await.unwrap().unwrap();
    scene.remove_clock_stamps(&mut document);
    document
}

async fn edit(scene: &Scene, name: &str, update: Document) {
    let companies = scene.companies();
    (companies.update_one(doc! {"name": name}, update).await).unwrap();
}

/// A near replica writes one name without pause until a distant one, which has a queue of its own,
/// has landed its writes. Returns the document, and how many records the near one had.
async fn contend(mut scene: Scene, record: impl Fn(&str, usize) -> Value) -> (Document, usize) {
    let near_queue = format!("{}.near", scene.name);
    let near = scene.worker_on(&near_queue).await;
    let network = scene.proxy_mongo().await;
    network.make_distant();
    let far = scene.worker().await;

    let (sent, has_landed) = (Cell::new(0), Cell::new(false));
    let keep_hot = async {
        let channel = scene.channel().await;
        let mut pace = tokio::time::interval(Duration::from_millis(2));
        while !has_landed.get() {
            let body = record("near", sent.get()).to_string();
            let (queue, options) = (near_queue.as_str().into(), Default::default());
            let publish = channel.basic_publish(
                "".into(),
                queue,
                options,
                body.as_bytes(),
                Default::default(),
            );
            publish.await.unwrap();
            sent.set(sent.get() + 1);
            pace.tick().await;
        }
        // The channel has to outlive the last message's way to the broker.
        near.acks(sent.get()).await;
    };
    let write_from_afar = async {
        near.acks(20).await;
        for number in 0..DISTANT_WRITES {
            scene.publish([record("far", number)]).await;
            within(PROMPTLY, "the distant write lands", async || {
                far.acked().await > number
            })
            .await;
        }
        has_landed.set(true);
    };
    tokio::join!(keep_hot, write_from_afar);
    assert_eq!(scene.rejects().await, []);
    (stored(&scene, "hot").await, sent.get())
}

pub async fn distant_replica_with_plain_messages(scene: Scene) {
    let record = |site: &str, number| {
        let label = format!("{site} {number}");
        json!({"name": "hot", "abbs": [label], "source": [label]})
    };
    let (document, near_count) = contend(scene, record).await;
    let sources = document.get_array("source").unwrap();
    for (site, count) in [("near", near_count), ("far", DISTANT_WRITES)] {
        let labels = sources.iter().filter_map(Bson::as_str);
        let expected = (0..count).map(|number| format!("{site} {number}"));
        assert_eq!(
            Vec::from_iter(labels.filter(|label| label.starts_with(site))),
            Vec::from_iter(expected)
        );
    }
}

pub async fn distant_replica_with_sources(scene: Scene) {
    let scene = configured(
        scene,
        "[record]\nsources = ['near', 'far']\nmerge.phones = 'current'",
    );
    // The clock's time, but never the same twice, so that no tie decides.
    let clock = Cell::new(0);
    let record = |site: &str, number| {
        clock.set(DateTime::now().timestamp_millis().max(clock.get() + 1));
        let label = format!("{site} {number}");
        json!({"name": "hot", "source": site, "abbs": [label], "phones": [label], "observed_at": clock.get()})
    };
    let (document, near_count) = contend(scene, record).await;
    let last = [("near", near_count), ("far", DISTANT_WRITES)]
        .map(|(site, count)| (site, Bson::from(format!("{site} {}", count - 1))));
    let by_source = document.get_document("by_source").unwrap();
    for (site, label) in &last {
        let said = by_source.get_document(site).unwrap();
        for field in ["abbs", "phones"] {
            assert_eq!(said.get_array(field).unwrap(), std::slice::from_ref(label));
        }
    }
    assert_eq!(
        document.get_array("phones").unwrap(),
        &last.map(|(_, label)| label)
    );
}

pub async fn edits_by_hand(scene: Scene) {
    const EMAIL: &str = "held@example";
    let rules = "[record.merge]\n'contact.email' = 'newest'\ncode = 'first'\n\
        staff = { rule = 'max', type = 'number' }";
    let mut scene = configured(scene, rules);
    let network = scene.proxy_mongo().await;
    let worker = scene.worker().await;
    // One at a time, since the retry that one causes would hide the loss of another.
    // Each comes with the fields in which the result then differs.
    let edits = [
        (doc! {"note": "by hand"}, doc! {"note": "by hand"}),
        (
            doc! {"contact.fax": "by hand"},
            doc! {"contact": {"email": EMAIL, "fax": "by hand"}},
        ),
        (
            doc! {"rank": 1_i64, "staff": 10.0},
            doc! {"rank": 1_i64, "staff": 10.0},
        ),
        (doc! {"code": "by hand"}, doc! {"code": "by hand"}),
    ];
    let cases = itertools::iproduct!(GROUP_SIZES, edits);
    for ((size, (by_hand, difference)), case) in cases.zip(1..) {
        let names = Vec::from_iter((0..size).map(|number| format!("{case}/{number}")));
        let before = |name| {
            doc! {
                "name": name, "abbs": [], "source": [], "rank": 1, "staff": 10,
                "contact": {"email": "old", "fax": "old"},
            }
        };
        (scene
            .companies()
            .insert_many(names.iter().map(before))
            .await)
            .unwrap();
        let record = |name| json!({"name": name, "source": "s", "contact": {"email": EMAIL}, "code": "ours", "staff": 5});
        network.hold(EMAIL.as_bytes());
        scene.publish([names.iter().map(record).collect()]).await;
        network.is_holding().await;
        edit(&scene, &names[0], doc! {"$set": by_hand}).await;
        network.heal();
        worker.acks(case).await;

        for name in &names {
            let mut expected = before(name);
            expected.extend(
                doc! {"source": ["s"], "contact": {"email": EMAIL, "fax": "old"}, "code": "ours"},
            );
            if *name == names[0] {
                expected.extend(difference.clone());
            }
            assert_eq!(stored(&scene, name).await, expected);
        }
    }
    assert_eq!(scene.rejects().await, []);
}

pub async fn late_write(scene: Scene) {
    let mut scene = scene.with("record.merge.city", "newest");
    let network = scene.proxy_mongo().await;
    for size in GROUP_SIZES {
        let names = Vec::from_iter((0..size).map(|number| format!("{size}/{number}")));
        let before = |name| doc! {"name": name, "abbs": [], "source": [], "city": "before", "city_observed_at": at(1)};
        (scene
            .companies()
            .insert_many(names.iter().map(before))
            .await)
            .unwrap();
        let worker = scene.worker().await;
        let record = |name| json!({"name": name, "source": "s", "city": "held on its way", "observed_at": 2});
        network.hold(b"held on its way");
        scene.publish([names.iter().map(record).collect()]).await;
        network.is_holding().await;
        worker.kill().await;
        let successor = scene.worker().await;
        successor.acks(1).await;
        successor.stop().await;
        assert_eq!(
            stored(&scene, &names[0]).await.get_str("city").unwrap(),
            "held on its way"
        );

        // Back to the value that the late write has read, so that only the stamp tells them apart.
        edit(&scene, &names[0], doc! {"$set": {"city": "before"}}).await;
        let edited = scene.documents().await;
        network.land().await;
        assert_eq!(scene.documents().await, edited);
    }
}

#[tokio::test]
async fn a_distant_replica_lands_plain_writes_on_a_hot_name() {
    distant_replica_with_plain_messages(Scene::new().await).await;
}

#[tokio::test]
async fn a_distant_replica_lands_its_sources_current_list_on_a_hot_name() {
    distant_replica_with_sources(Scene::new().await).await;
}

#[tokio::test]
async fn an_edit_by_hand_between_the_read_and_the_write_stays() {
    edits_by_hand(Scene::new().await).await;
}

#[tokio::test]
async fn a_stamped_write_that_lands_after_its_retry_and_an_edit_changes_nothing() {
    late_write(Scene::new().await).await;
}
