use mongodb::IndexModel;
use mongodb::bson::{Document, doc};
use serde_json::json;

use crate::support::{Scene, assert_mentions};

#[tokio::test]
async fn abbs_are_replaced_and_sources_grow_at_any_batch_size() {
    for batch_size in ["1", "1000"] {
        let scene = Scene::new().await.with("worker.batch_size", batch_size);
        scene
            .ingest([
                json!({"name": "a", "abbs": ["old"], "source": ["2", "1"], "_id": 7, "city": "x"}),
                json!({"name": " a\u{200b}", "abbs": ["$source", "new"], "source": ["3", "1"]}),
                json!({"name": "a", "source": ["$$NOW"]}),
                json!({"name": "A"}),
                json!({"name": "e\u{301}", "abbs": ["x"]}),
                json!({"name": "\u{e9}", "abbs": []}),
            ])
            .await;
        assert_eq!(
            scene.documents().await,
            [
                doc! {"name": "A", "abbs": [], "source": []},
                doc! {"name": "a", "abbs": ["$source", "new"], "source": ["2", "1", "3", "$$NOW"], "extra": {"city": "x"}},
                doc! {"name": "\u{e9}", "abbs": [], "source": []},
            ]
        );
        let generated = doc! {"_id": {"$type": "objectId"}};
        assert_eq!(
            scene.companies().count_documents(generated).await.unwrap(),
            3
        );
    }
}

#[tokio::test]
async fn other_writers_fields_stay_and_unchanged_records_are_not_written() {
    let scene = Scene::new().await;
    let stored = |name, abbs: &str, source: &[&str]| doc! {"name": name, "abbs": [abbs], "source": source, "rank": 1};
    let before = ["a", "b", "c", "d"].map(|name| stored(name, "x", &["1"]));
    scene.companies().insert_many(before).await.unwrap();
    let worker = scene.worker().await;
    scene
        .database
        .run_command(doc! {"profile": 2})
        .await
        .unwrap();

    scene
        .publish([json!({"name": "a", "abbs": ["x"], "source": ["1"]})])
        .await;
    worker.acks(1).await;
    let profile = scene.database.collection::<Document>("system.profile");
    assert_eq!(
        profile
            .count_documents(doc! {"nMatched": {"$gt": 0}, "ns": {"$regex": "companies$"}})
            .await
            .unwrap(),
        0
    );

    scene
        .publish([
            json!({"name": "b", "abbs": ["y"]}),
            json!({"name": "c", "abbs": ["x"], "source": ["2"]}),
            json!({"name": "d", "source": ["2"]}),
            json!({"name": "e"}),
        ])
        .await;
    worker.acks(5).await;
    assert_eq!(
        scene.documents().await[..4],
        [
            stored("a", "x", &["1"]),
            stored("b", "y", &["1"]),
            stored("c", "x", &["1", "2"]),
            stored("d", "x", &["1", "2"]),
        ]
    );
    for (outcome, count) in [("inserted", 1), ("updated", 3), ("unchanged", 1)] {
        assert_eq!(
            worker
                .metric(&format!("records_total{{outcome=\"{outcome}\"}}"))
                .await,
            count
        );
    }
    assert_eq!(worker.metric("fields_dropped_total").await, 0);
    assert_eq!(worker.metric("delivery_to_ack_seconds_count").await, 5);
    assert_eq!(worker.metric("messages_in_flight").await, 0);
    assert!(
        worker.stop().await.stderr.lines().count() < 8,
        "no line for a good message"
    );
}

#[tokio::test]
async fn a_refused_record_costs_its_neighbours_nothing_even_under_its_name() {
    let scene = Scene::new().await;
    let validator = doc! {"abbs": {"$ne": "bad"}, "source": {"$ne": "bad"}};
    scene
        .database
        .create_collection("companies")
        .validator(validator)
        .await
        .unwrap();
    // One array message reaches the scheduler at once; the single ones may be split over batches.
    let records = |name| {
        [
            json!({"name": name, "abbs": ["x"], "source": ["1"]}),
            json!({"name": name, "abbs": ["x"], "source": ["bad"]}),
            json!({"name": name, "abbs": ["bad"], "source": ["2"]}),
            json!({"name": name, "abbs": ["y"], "source": ["3"]}),
        ]
    };
    scene
        .ingest(
            records("a")
                .into_iter()
                .chain([json!(records("b")), json!({"name": "c"})]),
        )
        .await;

    assert_eq!(
        scene.documents().await,
        [
            doc! {"name": "a", "abbs": ["y"], "source": ["1", "3"]},
            doc! {"name": "b", "abbs": ["y"], "source": ["1", "3"]},
            doc! {"name": "c", "abbs": [], "source": []},
        ]
    );
    let rejects = scene.rejects().await;
    let bodies: Vec<_> = rejects.iter().map(|(body, _)| body.clone()).collect();
    let expected = [&records("a")[1], &records("a")[2], &json!(records("b"))];
    assert_eq!(
        bodies,
        expected.map(|message| message.to_string().into_bytes())
    );
    assert_mentions(&rejects[0].1, &["refused", "121"]);
    assert_mentions(&rejects[2].1, &["refused", "index 1"]);
}

#[tokio::test]
async fn documents_that_cannot_take_a_record_refuse_only_that_record() {
    let scene = Scene::new().await;
    let mut unique_code = IndexModel::builder().keys(doc! {"abbs": 1}).build();
    unique_code.options.get_or_insert_default().unique = Some(true);
    scene.companies().create_index(unique_code).await.unwrap();
    scene.companies().insert_many([
        doc! {"name": "full", "abbs": ["F"], "source": [], "filler": "x".repeat((16 << 20) - 200)},
        doc! {"name": "scalar", "abbs": ["S"], "source": "1"},
    ]).await.unwrap();
    scene.ingest([
        json!({"name": "full", "source": ["x".repeat(100_000)]}),
        json!({"name": "full", "source": ["x".repeat(100_000)], "abbs": ["F"], "observed_at": 1}),
        json!({"name": "scalar", "source": ["2"]}),
        json!({"name": "scalar", "source": ["2"], "abbs": ["S"], "observed_at": 1}),
        json!({"name": "clash", "abbs": ["S"]}),
        json!({"name": "good", "abbs": ["G"]}),
    ]).await;

    let rejects = scene.rejects().await;
    assert_eq!(rejects.len(), 5);
    assert!(rejects.iter().all(|(_, why)| why.starts_with("refused: ")));
    // Different keys have no order.
    let causes = ["16 MB", "`source` is of type string", "MongoDB error 11000"];
    let count = |cause| {
        rejects
            .iter()
            .filter(|(_, why)| why.contains(cause))
            .count()
    };
    assert_eq!(causes.map(count), [2, 2, 1]);
    let documents = scene.documents().await;
    assert_eq!(
        documents[1..],
        [
            doc! {"name": "good", "abbs": ["G"], "source": []},
            doc! {"name": "scalar", "abbs": ["S"], "source": "1"},
        ]
    );
}

#[tokio::test]
async fn a_batch_larger_than_a_command_is_split() {
    let scene = Scene::new().await;
    let large = |n| json!({"name": format!("{n}"), "source": ["x".repeat(1_000_000)]});
    scene.publish((0..40).map(large)).await;
    scene.worker().await.acks(40).await;
    assert_eq!(
        scene.companies().count_documents(doc! {}).await.unwrap(),
        40
    );
}
