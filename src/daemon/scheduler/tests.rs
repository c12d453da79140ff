//! The scheduler on a scripted store, with paused time.

use std::sync::{Mutex, MutexGuard};

use fastrand::Rng;
use futures_util::future::join_all;
use mongodb::bson::{DateTime, rawbson};
use serde_json::json;
use tokio::time::{sleep, timeout};

use super::script::{ODD_CODE, Pattern, Script, has_source};
use super::*;
use crate::daemon::telemetry::Health;
use crate::merge::tests::{after, comparable, rules};
use crate::merge::{Arrival, Reason, Record, Rule, Update};

const STUCK_AFTER: Duration = Duration::from_secs(30);
const MOMENT: Duration = Duration::from_secs(1);
const LONG: Duration = Duration::from_mins(5);

struct Rig {
    scheduler: Scheduler,
    script: Arc<Mutex<Script>>,
    rules: Rules,
    health: Health,
}

impl Rig {
    fn new(seed: u64, settings: WorkerSettings) -> Self {
        let number = |rule| json!({"rule": rule, "type": "number"});
        let merge = json!({
            "a": "newest", "b": "union", "c": "first", "d": number("min"), "e": number("max"),
        });
        let rules = rules(json!({"merge": merge}));
        let script = Script::new(&rules, seed);
        let mut health = Health::default();
        let (metrics, writes) = (Metrics::new(&[]).unwrap().into(), health.holding("writes"));
        let (scheduler, task) =
            Scheduler::new(script.clone(), &settings, rules.clone(), metrics, writes);
        tokio::spawn(task);
        Self {
            scheduler,
            script,
            rules,
            health,
        }
    }

    fn plain() -> Self {
        Self::new(0, WorkerSettings::default())
    }

    fn script(&self) -> MutexGuard<'_, Script> {
        self.script.lock().unwrap()
    }

    fn record(&self, name: &str, source: &str, stamp: Option<i64>) -> Record {
        let observed_at = stamp.map(DateTime::from_millis);
        let update = |row| Update {
            row,
            value: rawbson!([source]),
        };
        Record {
            key: [name.into()].into(),
            observed_at,
            updates: vec![update(0), update(Rules::SOURCE_ROW)],
            ..Record::default()
        }
    }

    /// With some of the fields of every rule.
    fn random_record(&self, random: &mut Rng, source: &str, received: i64) -> Record {
        let stamp = random.bool().then(|| random.i64(0..20) * 3);
        let mut record = self.record(&random.u8(..5).to_string(), source, stamp);
        record.arrival = Some(Arrival {
            time: DateTime::from_millis(received),
            is_by_worker: true,
            is_shared: false,
        });
        for (row, field) in self.rules.table.iter().enumerate().skip(2) {
            let number = random.i32(0..9);
            let value = if field.rule == Rule::Union {
                rawbson!([number])
            } else {
                number.into()
            };
            if random.bool() {
                record.set(row, value);
            }
        }
        record
    }

    fn submit_all(&self, input: usize, records: Vec<Record>) -> Verdict {
        self.scheduler.submit(input, records)
    }

    fn submit(&self, name: &str, source: &str) -> Verdict {
        self.submit_all(0, vec![self.record(name, source, None)])
    }

    fn holds(&self, key: &[String], source: &str) -> bool {
        let script = self.script();
        let sources = script
            .documents
            .get(key)
            .and_then(|stored| stored.get("source").unwrap());
        has_source(sources, source)
    }
}

async fn is_refused(verdict: &mut Verdict, within: Duration) -> Option<bool> {
    let verdict = timeout(within, verdict).await.ok()?.unwrap();
    Some(verdict.is_err_and(|rejection| rejection.reason == Reason::Refused))
}

const PATTERNS: [Pattern; 8] = [
    Pattern::Random(0.2),
    Pattern::Random(0.6),
    Pattern::Random(0.9),
    Pattern::Random(1.0),
    Pattern::RealChanges(0.9),
    Pattern::Bursts(Duration::from_millis(300)),
    Pattern::Bursts(Duration::from_secs(70)),
    Pattern::EverySecondCommand,
];

#[tokio::test(start_paused = true)]
async fn under_any_faults_only_bad_records_are_refused_and_each_key_keeps_its_order() {
    for seed in 0..64 {
        let mut random = Rng::with_seed(seed);
        let settings = WorkerSettings {
            batch_size: random.choice([1, 7, 500]),
            ..WorkerSettings::default()
        };
        let rig = Rig::new(seed, settings);
        rig.script().pattern = random.choice(PATTERNS).unwrap();
        rig.script().code = random.choice([123_456, ODD_CODE]).unwrap();
        rig.script().outage_share = random.choice([0.0, 0.3]).unwrap();
        rig.script().may_refuse = random.bool();

        let (mut records, bad_in) = (Vec::new(), random.choice([5, 30]).unwrap());
        for number in 0..60 {
            let bad = ["refused", "odd", "huge"].get(random.usize(..bad_in));
            let source = bad.map_or(format!("{}.{number}", random.u8(..)), |b| b.to_string());
            records.push((
                rig.random_record(&mut random, &source, number),
                source,
                bad.is_some(),
            ));
        }
        let arrivals = records.iter().scan(0, |time, entry| {
            *time += random.u64(1..8);
            Some((Duration::from_millis(*time), entry))
        });
        let checks = join_all(arrivals.map(async |(time, (record, source, is_bad))| {
            sleep(time).await;
            let is_stored = rig
                .submit_all(0, vec![record.clone()])
                .await
                .unwrap()
                .is_ok();
            assert_eq!(is_stored, !is_bad, "seed {seed}");
            assert_eq!(rig.holds(&record.key, source), is_stored, "seed {seed}");
        }));
        let recovery = async {
            sleep(4 * STUCK_AFTER).await;
            rig.script().pattern = Pattern::Never;
            rig.script().outage_share = 0.0;
            // A code stays the server's for ten minutes, and then ten messages go each minute.
            sleep(Duration::from_mins(15)).await;
        };
        tokio::select! { _ = checks => {}, () = recovery => panic!("seed {seed} does not end") }

        assert!(rig.script().writes < 4000, "seed {seed} does not back off");
        for name in (0..5).map(|name| name.to_string()) {
            let of_key = || records.iter().filter(|(record, ..)| record.key[0] == name);
            let good = of_key().filter(|(.., is_bad)| !is_bad).map(|(r, ..)| r);
            let stored = rig.script().documents.remove(&[name.clone()][..]);
            let stored = stored.unwrap_or_else(|| after([], &rig.rules));
            let are_bad = Vec::from_iter(of_key().map(|(.., is_bad)| *is_bad));
            let sorts = are_bad.windows(3).any(|three| three == [true; 3]);
            let expected = comparable(&after(good, &rig.rules), sorts);
            assert_eq!(comparable(&stored, sorts), expected, "seed {seed}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_lone_good_record_survives_any_pattern_of_faults() {
    for (seed, pattern) in (0..80).zip(PATTERNS.iter().cycle()) {
        let rig = Rig::new(seed, WorkerSettings::default());
        rig.script().pattern = *pattern;
        let mut verdict = rig.submit("a", "1");
        let early = is_refused(&mut verdict, LONG).await;
        assert_ne!(early, Some(true), "{pattern:?}, seed {seed}");
        if early.is_none() {
            assert_ne!(rig.health.causes(), [""; 0]);
            rig.script().pattern = Pattern::Never;
            assert_eq!(is_refused(&mut verdict, 5 * MOMENT).await, Some(false));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn an_odd_record_is_refused_with_no_other_traffic_and_then_its_code_is_known_for_a_while() {
    let rig = Rig::plain();
    let [mut before, mut odd, mut after] = ["1", "odd", "2"].map(|s| rig.submit("a", s));
    assert_eq!(is_refused(&mut before, MOMENT).await, Some(false));
    assert_eq!(is_refused(&mut odd, STUCK_AFTER - MOMENT).await, None);
    assert!(!rig.holds(&["a".into()], "2") && rig.health.causes().is_empty());
    assert_eq!(is_refused(&mut odd, 2 * MOMENT).await, Some(true));
    assert_eq!(is_refused(&mut after, MOMENT).await, Some(false));

    let mut known = rig.submit("b", "odd");
    assert_eq!(is_refused(&mut known, MOMENT).await, Some(true));
    sleep(Duration::from_mins(11)).await;
    let mut forgotten = rig.submit("a", "odd");
    assert_eq!(is_refused(&mut forgotten, STUCK_AFTER - MOMENT).await, None);
}

#[tokio::test(start_paused = true)]
async fn a_code_that_a_stored_record_once_failed_with_refuses_nothing_for_ten_minutes() {
    for records in [1, 3] {
        let rig = Rig::plain();
        rig.script().code = ODD_CODE;
        rig.script().pattern = Pattern::RealChanges(1.0);
        let mut good = rig.submit_all(0, vec![rig.record("a", "1", None); records]);
        assert_eq!(is_refused(&mut good, MOMENT).await, None);
        rig.script().pattern = Pattern::Never;
        assert_eq!(is_refused(&mut good, MOMENT).await, Some(false));

        let mut odd = rig.submit("b", "odd");
        assert_eq!(is_refused(&mut odd, 2 * LONG).await, None);
        assert_eq!(rig.health.causes(), ["writes: scripted"]);
        assert_eq!(is_refused(&mut odd, 2 * STUCK_AFTER).await, Some(true));
    }
}

#[tokio::test(start_paused = true)]
async fn a_record_that_fails_whole_commands_with_the_servers_code_holds_up_no_other() {
    let rig = Rig::plain();
    rig.script().code = ODD_CODE;
    rig.script().pattern = Pattern::RealChanges(1.0);
    let mut first = rig.submit("first", "1");
    assert_eq!(is_refused(&mut first, MOMENT).await, None);
    rig.script().pattern = Pattern::Never;
    first.await.unwrap().unwrap();

    let mut poison = rig.submit("a", "poison");
    let mut good = rig.submit_all(
        0,
        (0..99)
            .map(|n| rig.record(&n.to_string(), "1", None))
            .collect(),
    );
    assert_eq!(is_refused(&mut good, 5 * MOMENT).await, Some(false));
    assert_eq!(is_refused(&mut poison, 3 * LONG).await, Some(true));
}

#[tokio::test(start_paused = true)]
async fn while_nothing_else_is_written_ten_messages_a_minute_are_refused() {
    let rig = Rig::plain();
    let odd = |name: usize| rig.record(&name.to_string(), "odd", None);
    let mut array = rig.submit_all(0, (100..200).map(odd).collect());
    sleep(MOMENT).await;
    let verdicts = Vec::from_iter((0..40).map(|name| rig.submit_all(0, vec![odd(name)])));
    let refused = || {
        verdicts
            .iter()
            .filter(|verdict| !verdict.is_empty())
            .count()
    };
    assert_eq!(is_refused(&mut array, STUCK_AFTER).await, Some(true));
    sleep(Duration::from_secs(55)).await;
    assert_eq!(refused(), 9);
    let causes = rig.health.causes().concat();
    assert!(
        causes.contains("987654 to worker.permanent_codes"),
        "{causes}"
    );
    sleep(Duration::from_secs(60)).await;
    assert_eq!(refused(), 19);

    rig.submit("other", "1").await.unwrap().unwrap();
    sleep(5 * MOMENT).await;
    assert_eq!((refused(), rig.health.causes().len()), (40, 0));
}

#[tokio::test(start_paused = true)]
async fn a_flood_of_odd_records_shares_its_rounds_even_under_one_name() {
    for names in [1, 1000] {
        let rig = Rig::plain();
        rig.submit("first", "odd").await.unwrap().unwrap_err();
        let writes = rig.script().writes;
        let odd = |n: usize| rig.record(&(n % names).to_string(), "odd", None);
        let flood = rig.submit_all(0, (0..1000).map(odd).collect());
        flood.await.unwrap().unwrap_err();
        assert!(rig.script().writes - writes < 150);
    }
}

#[tokio::test(start_paused = true)]
async fn an_operators_code_refuses_at_once() {
    let settings = WorkerSettings {
        permanent_codes: vec![ODD_CODE],
        ..WorkerSettings::default()
    };
    let rig = Rig::new(0, settings);
    assert_eq!(
        is_refused(&mut rig.submit("a", "odd"), MOMENT).await,
        Some(true)
    );
}

#[tokio::test(start_paused = true)]
async fn the_work_of_a_lost_channel_is_not_tried_again() {
    let rig = Rig::plain();
    rig.script().pattern = Pattern::Random(1.0);
    let mut verdict = rig.submit("a", "1");
    assert_eq!(is_refused(&mut verdict, LONG).await, None);
    drop(verdict);
    sleep(MOMENT).await;
    let writes = rig.script().writes;
    sleep(LONG).await;
    assert_eq!(
        (rig.script().writes, rig.health.causes()),
        (writes, Vec::new())
    );
}

#[tokio::test(start_paused = true)]
async fn a_hot_name_takes_few_writes_under_a_validator_even_if_it_is_refused() {
    // 128 statements a write, after three single refusals have shown that their order is of no use.
    // Each refusal must repeat.
    for (is_bad, writes) in [(false, 8), (true, 2 * (3 + 8))] {
        let rig = Rig::plain();
        rig.script().may_refuse = true;
        let record = |n: i64| {
            let mut record = rig.record("hot", &n.to_string(), Some(n));
            if is_bad {
                record.set(Rules::SOURCE_ROW, rawbson!(["refused"]));
            }
            record
        };
        let verdicts = join_all((0..1000).map(|n| rig.submit_all(0, vec![record(n)]))).await;
        assert!(verdicts.into_iter().all(|v| v.unwrap().is_err() == is_bad));
        assert_eq!(rig.script().writes, writes);
    }
}

#[tokio::test(start_paused = true)]
async fn a_backlog_on_one_input_holds_up_no_other() {
    let settings = WorkerSettings {
        batch_size: Some(500),
        ..WorkerSettings::default()
    };
    let rig = Rig::new(0, settings);
    let backlog = (0..20_000).map(|n| rig.record(&n.to_string(), "1", None));
    let _backlog = rig.submit_all(0, backlog.collect());
    sleep(Duration::from_millis(1)).await;
    let live = rig.submit_all(1, vec![rig.record("live", "1", None)]);
    live.await.unwrap().unwrap();
    assert!(rig.script().documents.len() < 6000);
}

#[tokio::test(start_paused = true)]
async fn a_message_whose_rest_cannot_be_read_again_is_rejected() {
    let rig = Rig::plain();
    let (reply, verdict) = tokio::sync::oneshot::channel();
    let mut submission = Submission::new(0, 3, false, reply);
    rig.scheduler
        .submit_jobs(submission.jobs(vec![rig.record("a", "1", None)], None));
    let rejection = Reason::Invalid.because("record at index 1");
    submission.reject_rest(rejection.clone());
    assert_eq!(verdict.await.unwrap(), Err(rejection));
}
