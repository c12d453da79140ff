//! Messages that each have a source of their own, so that the loss of any one shows.

use std::collections::BTreeMap;

use serde_json::json;

use super::{Process, Scene, until};

const NAMES: usize = 400;

#[derive(Default)]
pub struct Load {
    pub sent: usize,
}

fn name(number: usize) -> String {
    format!("公司 {}", number % NAMES)
}

impl Load {
    /// Queues enough for a fault to strike midway, and slows the worker down to make sure.
    pub async fn backlog(scene: &mut Scene) -> Self {
        scene.set("worker.batch_size", "10");
        scene.set("worker.prefetch", "50");
        Self::of(scene, 4000).await
    }

    pub async fn of(scene: &Scene, count: usize) -> Self {
        let mut load = Self::default();
        load.send(scene, count).await;
        load
    }

    pub async fn send(&mut self, scene: &Scene, count: usize) {
        let message = |n| json!({"name": name(n), "abbs": [name(n)], "source": [n.to_string()]});
        scene
            .publish((self.sent..self.sent + count).map(message))
            .await;
        self.sent += count;
    }

    /// Returns while the worker is busy with the backlog.
    pub async fn is_under_way(&self, worker: &Process) {
        worker.acks(worker.acked().await + 100).await;
        assert!(worker.acked().await < self.sent, "the backlog is too small");
    }

    async fn is_stored(&self, scene: &Scene) -> bool {
        let mut expected = BTreeMap::<_, Vec<_>>::new();
        for number in 0..self.sent {
            expected.entry(name(number)).or_default().push(number);
        }
        let stored = scene.documents().await.into_iter().map(|document| {
            let name = document.get_str("name").unwrap().to_owned();
            assert_eq!(document.get_array("abbs").unwrap(), &[name.as_str().into()]);
            let sources = document.get_array("source").unwrap().iter();
            let mut numbers: Vec<usize> = sources
                .map(|s| s.as_str().unwrap().parse().unwrap())
                .collect();
            numbers.sort_unstable();
            (name, numbers)
        });
        stored.eq(expected)
    }

    /// Exactly the expected documents, an empty queue, and no dead letter.
    pub async fn verify(&self, scene: &Scene, worker: Process) {
        until("every source is stored once", async || {
            self.is_stored(scene).await
        })
        .await;
        scene.drain([worker.ready().await]).await;
        assert!(self.is_stored(scene).await);
        assert_eq!(scene.rejects().await, []);
    }
}
