use std::cell::{Cell, RefCell};

use futures_util::future::join_all;
use mongodb::bson::{Document, doc};
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use crate::support::{Load, Mongod, OPENAPI, Process, Scene, assert_mentions, until};

async fn granted(worker: &Process, request: Value) -> Value {
    let (status, grant) = worker.call("/lock", request).await;
    assert_eq!(status, 200, "{grant}");
    grant
}

async fn held(worker: &Process) -> Value {
    worker.call("/locks", Value::Null).await.1["locks"].take()
}

/// A dozen contenders over three processes, each repeating a call whose outcome is unknown.
pub async fn contend(scene: &Scene, turns: usize, meanwhile: impl AsyncFnOnce(&RefCell<Vec<i64>>)) {
    let workers = [
        scene.worker().await,
        scene.worker().await,
        scene.worker().await,
    ];
    let (inside, fences) = (Cell::new(false), RefCell::new(Vec::new()));
    let contender = async |number: usize| {
        let settle = async |path, request: &Value| loop {
            match workers[number % 3].call(path, request.clone()).await {
                (503, _) => {}
                (status, answer) => break (assert_eq!(status, 200, "{answer}"), answer).1,
            }
        };
        for turn in 0..turns {
            let token = format!("{number}/{turn}");
            let request =
                json!({"name": "job", "token": token, "ttl_ms": 600_000, "wait_ms": 300_000});
            let grant = settle("/lock", &request).await;
            assert!(!inside.replace(true), "two holders at once");
            fences.borrow_mut().push(grant["fence"].as_i64().unwrap());
            assert_eq!(settle("/renew", &grant).await["fence"], grant["fence"]);
            inside.set(false);
            // If the first reply is lost and the next grant follows, the repeat is refused.
            while workers[number % 3].call("/unlock", grant.clone()).await.0 == 503 {}
        }
    };
    tokio::join!(join_all((0..12).map(contender)), meanwhile(&fences));
    assert_eq!(
        fences.into_inner(),
        (1..=12 * turns as i64).collect::<Vec<_>>()
    );
}

#[tokio::test]
async fn contenders_never_overlap_and_cause_no_duplicate_key_error() {
    let mongod = Mongod::replica_set("set", 1, &["--slowms", "0"])
        .await
        .remove(0);
    contend(&Scene::on_mongo(mongod.url()).await, 5, async |_| {}).await;
    let log = mongod.log();
    assert!(log.contains("findAndModify"));
    // MongoDB 8.3 warns when two upserts create one document, though it then retries by itself.
    let mut lines = log
        .lines()
        .filter(|line| !line.contains(r#""id":7267501,"#));
    assert_eq!(lines.find(|line| line.contains("E11000")), None);
}

#[tokio::test]
async fn a_lease_answers_only_to_its_token_and_works_without_rabbitmq() {
    let mut scene = Scene::new().await;
    let network = scene.proxy_rabbit().await;
    network.cut();
    let worker = scene.spawn(&["run"]);
    let grant = granted(
        &worker,
        json!({"name": "$job", "owner": "$owner", "ttl_ms": 600_000}),
    )
    .await;
    assert_eq!(
        (&grant["owner"], &grant["remaining_ms"]),
        (&json!("$owner"), &json!(600_000))
    );

    let (status, holder) = worker.call("/lock", json!({"name": "$job"})).await;
    assert_eq!((status, &holder["expires_at"]), (409, &grant["expires_at"]));
    let repeated = granted(&worker, json!({"name": "$job", "token": grant["token"]})).await;
    assert_eq!(
        (&repeated["fence"], &repeated["expires_at"]),
        (&grant["fence"], &grant["expires_at"])
    );
    assert_eq!(held(&worker).await[0]["owner"], "$owner");
    for path in ["/renew", "/unlock"] {
        assert_eq!(
            worker
                .call(path, json!({"name": "$job", "token": "$token"}))
                .await
                .0,
            409
        );
    }
    assert_eq!(
        worker.call("/renew", grant.clone()).await.1["remaining_ms"],
        600_000
    );

    for (path, status) in [("/unlock", 200), ("/unlock", 200), ("/renew", 409)] {
        assert_eq!(worker.call(path, grant.clone()).await.0, status);
    }
    assert_eq!(held(&worker).await, json!([]));
    let next = granted(&worker, json!({"name": "$job"})).await;
    assert!(next["fence"] == 2 && next["token"] != grant["token"]);
    assert_eq!(worker.call("/unlock", grant).await.0, 409);
}

#[tokio::test]
async fn a_paused_holders_late_renew_and_unlock_are_refused() {
    let scene = Scene::new().await;
    let worker = scene.worker().await;
    let late = granted(&worker, json!({"name": "job", "ttl_ms": 100})).await;
    until("the lease runs out", async || {
        held(&worker).await == json!([])
    })
    .await;
    for successor in [false, true] {
        if successor {
            granted(&worker, json!({"name": "job"})).await;
        }
        for path in ["/renew", "/unlock"] {
            assert_eq!(worker.call(path, late.clone()).await.0, 409);
        }
    }
    assert_eq!(held(&worker).await[0]["fence"], 2);
}

#[tokio::test]
async fn a_database_error_is_unknown_and_the_same_token_recovers_the_grant() {
    let mongod = Mongod::replica_set("set", 1, &[]).await.remove(0);
    let scene = Scene::on_mongo(mongod.url() + "&w=1").await;
    let worker = scene.worker().await;
    scene
        .database
        .collection("locks")
        .insert_one(doc! {"name": "job", "locked": false})
        .await
        .unwrap();
    scene
        .database
        .run_command(doc! {"profile": 2})
        .await
        .unwrap();
    let unconfirmed =
        doc! {"failCommands": ["findAndModify"], "writeConcernError": {"code": 64, "errmsg": "x"}};
    mongod.fail("failCommand", Some(unconfirmed)).await;
    let request = json!({"name": "job", "token": "mine"});
    for path in ["/lock", "/renew"] {
        assert_eq!(worker.call(path, request.clone()).await.0, 503);
    }
    assert_eq!(worker.call("/lock", json!({"name": "job"})).await.0, 503);
    assert_eq!(
        worker
            .call("/unlock", json!({"name": "job", "token": "other"}))
            .await
            .0,
        503
    );
    mongod.fail("failCommand", None).await;
    assert_eq!(granted(&worker, request).await["fence"], 1);

    let profile = scene.database.collection::<Document>("system.profile");
    let steps = |w: mongodb::bson::Bson| {
        profile
            .count_documents(doc! {"command.findAndModify": "locks", "command.writeConcern.w": w})
    };
    assert_eq!(
        (
            steps("majority".into()).await.unwrap(),
            steps(1.into()).await.unwrap()
        ),
        (5, 0)
    );
}

#[tokio::test]
async fn hand_made_documents_are_adopted_and_duplicates_name_their_remedy() {
    let scene = Scene::new().await;
    let locks = scene.database.collection::<Document>("locks");
    locks
        .insert_many([
            doc! {"name": "free", "locked": false, "note": "mine"},
            doc! {"name": "taken", "locked": true},
            doc! {"name": "twice", "locked": true},
            doc! {"name": "twice", "locked": true, "fence": 7},
        ])
        .await
        .unwrap();
    let worker = scene.worker().await;
    let (status, answer) = worker.call("/lock", json!({"name": "twice"})).await;
    assert_eq!(status, 500);
    assert_mentions(&answer.to_string(), &["twice", "lock break"]);
    scene.publish([json!({"name": "ingest goes on"})]).await;
    worker.acks(1).await;

    scene.run(&["lock", "break", "twice"]).await.exits(0);
    assert_eq!(granted(&worker, json!({"name": "twice"})).await["fence"], 8);
    granted(&worker, json!({"name": "free"})).await;
    let adopted =
        doc! {"name": "free", "locked": true, "note": "mine", "created_at": {"$type": "date"}};
    assert_eq!(locks.count_documents(adopted).await.unwrap(), 1);
    assert_eq!(worker.call("/lock", json!({"name": "taken"})).await.0, 409);
    assert_eq!(scene.run(&["lock", "list", "--json"]).await.rows().len(), 3);
    scene.run(&["lock", "break", "taken"]).await.exits(0);
    granted(&worker, json!({"name": "taken"})).await;
    scene.run(&["lock", "break", "unknown"]).await.exits(1);
}

#[tokio::test]
async fn waiters_are_bounded_starve_nothing_and_leave_when_they_hang_up() {
    let scene = Scene::new().await;
    let worker = scene.worker().await;
    let grant = granted(&worker, json!({"name": "job", "ttl_ms": 600_000})).await;
    let body = json!({"name": "job", "wait_ms": 300_000, "ttl_ms": 600_000}).to_string();
    let request = format!(
        "POST /lock HTTP/1.1\r\nHost: localhost\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    );
    let mut waiters = Vec::new();
    let one_more = async || {
        worker
            .call("/lock", json!({"name": "job", "wait_ms": 1}))
            .await
            .0
    };
    while waiters.len() < 128 || one_more().await != 429 {
        assert!(waiters.len() < 500, "the waiters are not bounded");
        let mut waiter = TcpStream::connect(worker.address().await).await.unwrap();
        waiter.write_all(request.as_bytes()).await.unwrap();
        waiters.push(waiter);
    }
    assert_eq!(worker.call("/renew", grant.clone()).await.0, 200);
    Load::of(&scene, 200).await;
    worker.acks(200).await;
    assert_eq!(worker.get("/readyz").await.0, 200);

    drop(waiters);
    until("they have left", async || one_more().await == 409).await;
    worker.call("/unlock", grant).await;
    granted(&worker, json!({"name": "job", "wait_ms": 60_000})).await;
}

#[tokio::test]
async fn requests_are_held_to_the_documented_bounds() {
    let scene = Scene::new().await;
    let worker = scene.worker().await;
    for (path, operations) in OPENAPI["paths"].as_object().unwrap() {
        let schema = &operations["post"]["requestBody"]["content"]["application/json"]["schema"];
        for (field, rule) in schema["properties"].as_object().into_iter().flatten() {
            let mut cases = vec![(json!({"$ne": 1}), true)];
            cases.push((
                Value::Null,
                schema["required"]
                    .as_array()
                    .unwrap()
                    .contains(&json!(field)),
            ));
            match (rule["minimum"].as_i64(), rule["maximum"].as_i64()) {
                (Some(min), Some(max)) => cases.extend(
                    [(min - 1, true), (min, false), (max, false), (max + 1, true)]
                        .map(|(n, bad)| (json!(n), bad)),
                ),
                _ => cases.extend(
                    [(0, true), (256, false), (257, true)]
                        .map(|(n, bad)| (json!("x".repeat(n)), bad)),
                ),
            }
            for (value, is_bad) in cases {
                let mut request = json!({"name": uuid::Uuid::new_v4().to_string(), "token": "t"});
                request[field] = value;
                assert_eq!(
                    worker.call(path, request.clone()).await.0 == 400,
                    is_bad,
                    "{path} {request}"
                );
            }
        }
    }
    let (status, answer) = worker.get("/lock").await;
    assert!(status == 405 && answer.contains("\"error\""), "{answer}");
    for (body, status) in [
        (json!([]), 400),
        (json!({"name": "a", "ttl": 5}), 400),
        (json!("x".repeat(5000)), 413),
    ] {
        assert_eq!(worker.call("/lock", body).await.0, status);
    }
}

#[tokio::test]
async fn the_lock_routes_need_the_token_and_the_probes_do_not() {
    let scene = Scene::new().await.with("http.listen", "0.0.0.0:0");
    let open = scene.worker().await;
    let token_file = scene.file("token", "hunter2\n");
    let scene = scene
        .with("http.token_file", &token_file)
        .with("log.level", "trace");
    let guarded = scene.worker().await;
    for path in OPENAPI["paths"].as_object().unwrap().keys() {
        let body = (path != "/locks").then(|| json!({"name": "a", "token": "t"}).to_string());
        assert_eq!(
            open.request(path, body.clone(), Some("hunter2")).await.0,
            403
        );
        for (token, status) in [
            (None, 401),
            (Some("hunter"), 401),
            (Some("hunter3"), 401),
            (Some("hunter2"), 200),
        ] {
            assert_eq!(
                guarded.request(path, body.clone(), token).await.0,
                status,
                "{path}"
            );
        }
    }
    assert!(!guarded.stop().await.stderr.contains("hunter"));
}

#[tokio::test]
async fn a_replaced_token_counts_at_once_and_a_missing_file_opens_nothing() {
    let mut scene = Scene::new().await;
    let file = scene.file("token", "old");
    scene.set("http.token_file", &file);
    let worker = scene.worker().await;
    let statuses = async || {
        let asks = [None, Some("old"), Some("new")].map(|t| worker.request("/locks", None, t));
        let answers = join_all(asks).await;
        Vec::from_iter(answers.into_iter().map(|(status, _)| status))
    };
    assert_eq!(statuses().await, [401, 200, 401]);
    scene.file("token", "new\n");
    assert_eq!(statuses().await, [401, 401, 200]);
    scene.file("token", "");
    assert_eq!(statuses().await, [401, 401, 200]);
    std::fs::remove_file(file).unwrap();
    assert_eq!(statuses().await, [401, 401, 200]);
}

#[tokio::test]
async fn another_librarys_locks_are_named_with_a_remedy_that_works() {
    let theirs = [
        doc! {"_id": "a", "resource": "a"},
        doc! {"_id": "b", "resource": "b"},
    ];
    let index = doc! {"key": {"resource": 1}, "name": "resource_1", "unique": true};
    for (set_up, mention) in [
        (
            doc! {"insert": "locks", "documents": theirs.to_vec()},
            "documents",
        ),
        (
            doc! {"createIndexes": "locks", "indexes": [index]},
            "unique index",
        ),
    ] {
        let scene = Scene::new().await;
        scene.database.run_command(set_up).await.unwrap();
        let words = [mention, "mongo.locks_collection"];
        assert_mentions(&scene.run(&["check"]).await.exits(0).stdout, &words);
        let worker = scene.worker().await;
        until("the warning", async || worker.log().contains(words[1])).await;
        assert_mentions(&worker.log(), &words);
        worker.call("/lock", json!({"name": "first"})).await;
        let (status, answer) = worker.call("/lock", json!({"name": "second"})).await;
        assert_eq!(status, 500);
        assert_mentions(&answer.to_string(), &words);

        let scene = scene.with("mongo.locks_collection", "ours");
        granted(&scene.worker().await, json!({"name": "second"})).await;
    }
}

#[tokio::test]
async fn names_and_tokens_are_exact_in_a_collection_that_ignores_case() {
    let scene = Scene::new().await;
    let create = doc! {"create": "locks", "collation": {"locale": "en", "strength": 2}};
    scene.database.run_command(create).await.unwrap();
    let (worker, other) = (scene.worker().await, scene.worker().await);
    granted(&worker, json!({"name": "job", "token": "t"})).await;
    granted(&worker, json!({"name": "JOB", "token": "u"})).await;
    for (token, status) in [("T", 409), ("t", 200)] {
        let request = json!({"name": "job", "token": token});
        assert_eq!(other.call("/unlock", request).await.0, status);
    }
}

#[tokio::test]
async fn the_python_example_renews_its_lock_and_releases_it() {
    let scene = Scene::new().await.with("http.token", "hunter2");
    let worker = scene.worker().await;
    let url = format!("http://{}", worker.address().await);
    let example = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/lock.py");
    let mut command = scene.command_of("python3", &[example, &url]);
    command.env("LOCK_TOKEN", "hunter2");
    let holder = Process::spawn(command);
    let locks = scene.database.collection::<Document>("locks");
    let mut ends = std::collections::HashSet::new();
    until("the lease is extended", async || {
        let lock = locks.find_one(doc! {"locked": true}).await.unwrap();
        ends.extend(lock.map(|lock| *lock.get_datetime("expires_at").unwrap()));
        ends.len() > 1
    })
    .await;
    assert_mentions(&holder.output().await.exits(0).stdout, &["fence 1"]);
    assert_eq!(
        locks
            .count_documents(doc! {"locked": false, "fence": 1})
            .await
            .unwrap(),
        1
    );
}
