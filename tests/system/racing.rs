use mongodb::bson::doc;
use serde_json::{Value, json};

use crate::support::{Mongod, Process, Scene, until};

const NAMES: usize = 600;
const COPIES: usize = 12;

/// Three replicas that write at the same time. Each has a queue of its own, since on one queue two
/// of them would stand by.
pub struct Racers<'a> {
    scene: &'a Scene,
    queues: [String; 3],
    pub workers: Vec<Process>,
}

impl<'a> Racers<'a> {
    pub async fn start(scene: &'a Scene) -> Self {
        let queues = [0, 1, 2].map(|number| format!("{}.{number}", scene.name));
        let workers = queues.iter().map(|queue| scene.worker_on(queue));
        let workers = futures_util::future::join_all(workers).await;
        Self {
            scene,
            queues,
            workers,
        }
    }

    /// Deals the messages out in turn.
    pub async fn publish(&self, messages: impl IntoIterator<Item = Value>) {
        let channel = self.scene.channel().await;
        channel.confirm_select(Default::default()).await.unwrap();
        let mut confirms = Vec::new();
        for (message, queue) in messages.into_iter().zip(self.queues.iter().cycle()) {
            let body = message.to_string();
            let sent = channel.basic_publish(
                "".into(),
                queue.as_str().into(),
                Default::default(),
                body.as_bytes(),
                Default::default(),
            );
            confirms.push(sent.await.unwrap());
        }
        for confirm in confirms {
            assert!(confirm.await.unwrap().is_ack());
        }
    }

    pub async fn have_taken_all(&self) {
        for queue in &self.queues {
            self.scene.reaches_depth(queue, 0).await;
        }
    }

    /// Like `Scene::drain`, and expects no dead letter.
    pub async fn drain(self) {
        self.have_taken_all().await;
        for (worker, queue) in self.workers.into_iter().zip(&self.queues) {
            worker.stop().await;
            assert_eq!(self.scene.depth(queue).await, Some(0));
            assert_eq!(self.scene.depth(&format!("{queue}.dead")).await, Some(0));
        }
    }
}

/// Three replicas, and a writer of the classic kind, all on the same new names.
pub async fn race(scene: Scene) {
    let scene = scene.with("worker.prefetch", "40");
    let racers = Racers::start(&scene).await;

    let name = |number| format!("{number:04}");
    let copies = |n| (0..COPIES).map(move |copy| json!({"name": name(n), "source": [name(copy)]}));
    let outsider = async {
        for number in 0..NAMES {
            // It keeps pace with the workers; ahead of them, it would leave them no new name.
            let reached =
                doc! {"name": {"$gte": name(number.saturating_sub(1))}, "source": name(0)};
            until("the workers are near", async || {
                scene
                    .companies()
                    .find_one(reached.clone())
                    .await
                    .unwrap()
                    .is_some()
            })
            .await;
            let new = doc! {"name": name(number), "abbs": [], "source": ["outside"]};
            if scene.companies().insert_one(new).await.is_err() {
                let add = doc! {"$addToSet": {"source": "outside"}};
                scene
                    .companies()
                    .update_one(doc! {"name": name(number)}, add)
                    .await
                    .unwrap();
            }
        }
    };
    tokio::join!(racers.publish((0..NAMES).flat_map(copies)), outsider);
    racers.have_taken_all().await;
    let mut races = 0;
    for worker in &racers.workers {
        races += worker.metric("duplicate_key_races_total").await;
    }
    assert!(races > 0, "the duplicate-key path never ran");
    racers.drain().await;

    let documents = scene.documents().await;
    assert_eq!(documents.len(), NAMES);
    let expected: Vec<_> = (0..COPIES).map(name).chain(["outside".into()]).collect();
    for document in documents {
        let sources = document.get_array("source").unwrap().iter();
        let mut sources: Vec<_> = sources.map(|source| source.as_str().unwrap()).collect();
        sources.sort_unstable();
        assert_eq!(sources, expected);
    }
}

#[tokio::test]
async fn racing_writers_leave_one_document_with_every_source() {
    race(Scene::new().await).await;
}

#[tokio::test]
async fn a_document_removed_between_the_read_and_the_update_is_made_again() {
    let mongod = Mongod::standalone(&[]).await;
    let scene = Scene::on_mongo(mongod.url()).await;
    scene
        .ingest(["a", "b"].map(|name| json!({"name": name, "source": ["1"]})))
        .await;
    let worker = scene.worker().await;
    scene
        .database
        .run_command(doc! {"profile": 2})
        .await
        .unwrap();
    mongod.fail("hangDuringBatchUpdate", Some(doc! {})).await;

    scene
        .publish([json!([{"name": "a", "source": ["2"]}, {"name": "b", "abbs": ["x"]}])])
        .await;
    let profile = scene
        .database
        .collection::<mongodb::bson::Document>("system.profile");
    until("the worker has read", async || {
        profile
            .count_documents(doc! {"command.find": "companies"})
            .await
            .unwrap()
            > 0
    })
    .await;
    scene.companies().delete_many(doc! {}).await.unwrap();
    mongod.fail("hangDuringBatchUpdate", None).await;

    scene.drain([worker]).await;
    assert_eq!(
        scene.documents().await,
        [
            doc! {"name": "a", "abbs": [], "source": ["2"]},
            doc! {"name": "b", "abbs": ["x"], "source": []},
        ]
    );
}

#[tokio::test]
async fn a_newer_stamp_written_between_the_read_and_the_update_wins() {
    let mut scene = Scene::new().await;
    scene
        .ingest([json!({"name": "a", "abbs": ["first"], "observed_at": 1})])
        .await;
    let network = scene.proxy_mongo().await;
    let worker = scene.worker().await;
    network.hold(b"overtaken");
    scene
        .publish([json!({"name": "a", "abbs": ["overtaken"], "source": ["s"], "observed_at": 2})])
        .await;
    network.is_holding().await;
    let stamp = mongodb::bson::DateTime::from_millis(3000);
    let newest = doc! {"$set": {"abbs": ["newest"], "abbs_observed_at": stamp}};
    scene.companies().update_one(doc! {}, newest).await.unwrap();
    network.heal();

    scene.drain([worker]).await;
    let merged = doc! {"name": "a", "abbs": ["newest"], "source": ["s"], "abbs_observed_at": stamp};
    assert_eq!(scene.documents().await, [merged]);
}

#[tokio::test]
async fn known_names_after_a_run_of_new_ones_are_merged_even_with_the_index_just_dropped() {
    for drop_index in [false, true] {
        let scene = Scene::new().await;
        let worker = scene.worker().await;
        let batch = |source: &str| {
            (0..1000)
                .map(|n| json!({"name": n.to_string(), "source": source}))
                .collect()
        };
        scene.publish([batch("1")]).await;
        worker.acks(1).await;
        if drop_index {
            scene.companies().drop_indexes().await.unwrap();
        }
        scene.publish([batch("2")]).await;
        worker.acks(2).await;
        let documents = scene.documents().await;
        assert_eq!(documents.len(), 1000);
        assert!(
            documents
                .iter()
                .all(|document| document.get_array("source").unwrap().len() == 2)
        );
    }
}
