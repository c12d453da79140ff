//! Faults at random. Workers, MongoDB, the broker and the links each fail on their own schedule, so
//! their faults overlap.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use mongodb::bson::doc;
use nix::sys::signal::Signal;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::support::{Mongod, Process, Proxy, Rabbit, Scene};

#[derive(Default)]
pub struct Faults {
    pub stop: CancellationToken,
    pub counts: RefCell<BTreeMap<&'static str, usize>>,
    /// Workers that ended though nothing was done to them, or did not come back by themselves.
    pub restarts_by_hand: Cell<usize>,
    pub peak_mib: Cell<usize>,
}

fn seconds(random: &mut Rng, range: std::ops::Range<u64>) -> Duration {
    Duration::from_millis(random.u64(range.start * 1000..range.end * 1000))
}

impl Faults {
    /// Waits, and picks the next fault. `None` at the end.
    async fn next(
        &self,
        random: &mut Rng,
        pause: std::ops::Range<u64>,
        kinds: &[&'static str],
    ) -> Option<&'static str> {
        self.stop
            .run_until_cancelled(sleep(seconds(random, pause)))
            .await?;
        let kind = *random.choice(kinds)?;
        *self.counts.borrow_mut().entry(kind).or_default() += 1;
        Some(kind)
    }

    /// Notes its memory, and replaces it if it has ended by itself.
    pub fn tend(&self, worker: &mut Process, scene: &Scene) {
        if worker.has_ended() {
            println!("a worker ended by itself:\n{}", worker.log());
            self.restarts_by_hand.update(|count| count + 1);
            *worker = scene.spawn(&["run"]);
        }
        self.peak_mib
            .update(|peak| peak.max(worker.peak_mib().unwrap_or(0)));
    }

    pub async fn of_workers(&self, mut random: Rng, workers: &mut [Process], scene: &Scene) {
        let kinds = ["worker killed", "worker paused", "worker drained"];
        while let Some(kind) = self.next(&mut random, 5..25, &kinds).await {
            workers
                .iter_mut()
                .for_each(|worker| self.tend(worker, scene));
            let worker = &mut workers[random.usize(..workers.len())];
            if kind == "worker paused" {
                worker.signal(Signal::SIGSTOP);
                sleep(seconds(&mut random, 1..15)).await;
                worker.signal(Signal::SIGCONT);
                continue;
            }
            let old = std::mem::replace(worker, scene.spawn(&["run"]));
            old.signal(if kind == "worker killed" {
                Signal::SIGKILL
            } else {
                Signal::SIGTERM
            });
            old.output().await;
        }
    }

    pub async fn of_mongodb(&self, mut random: Rng, members: &mut [Mongod]) {
        let kinds = ["primary killed", "primary stepped down", "writes failing"];
        while let Some(kind) = self.next(&mut random, 20..60, &kinds).await {
            let primary = Mongod::primary(members).await;
            if kind == "primary killed" {
                primary.kill().await;
                sleep(seconds(&mut random, 1..10)).await;
                primary.start().await;
            } else if kind == "writes failing" {
                // Single statements, with InternalError, which is on no list. Some of these spells
                // last longer than `worker.stuck_after`.
                let often = doc! {"activationProbability": random.choice([0.2, 0.6, 0.9])};
                let points = ["failAllInserts", "failAllUpdates"];
                for point in points {
                    (primary.admin(doc! {"configureFailPoint": point, "mode": &often})).await;
                }
                sleep(seconds(&mut random, 10..50)).await;
                for point in points {
                    primary.fail(point, None).await;
                }
            } else {
                let admin = primary.client().await.database("admin");
                let _ = admin.run_command(doc! {"replSetStepDown": 10, "force": true, "secondaryCatchUpPeriodSecs": 0}).await;
            }
        }
    }

    pub async fn of_broker(&self, mut random: Rng, rabbit: &mut Rabbit) {
        while self
            .next(&mut random, 60..180, &["broker killed"])
            .await
            .is_some()
        {
            rabbit.kill().await;
            rabbit.start().await;
        }
    }

    pub async fn of_links(&self, mut random: Rng, links: &[Proxy]) {
        while let Some(kind) = self
            .next(&mut random, 15..45, &["link cut", "link silenced"])
            .await
        {
            let link = &links[random.usize(..links.len())];
            if kind == "link cut" {
                link.cut()
            } else {
                link.silence()
            }
            sleep(seconds(&mut random, 1..8)).await;
            link.heal();
        }
    }
}
