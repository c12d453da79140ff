//! What a user gets with no settings.

use std::path::Path;

use mongodb::bson::{Bson, Document, doc};
use serde_json::{Map, Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::{Process, Scene};

#[tokio::test]
async fn fields_with_no_rule_are_kept_until_they_get_one() {
    let mut scene = Scene::new().await;
    scene
        .ingest([
            json!({"name": "a", "city": "Leeds", "staff": 7, "contact": {"fax": "1"}}),
            json!({"name": "a", "city": "York", "staff": "N/A", "contact": {}}),
        ])
        .await;
    let extra = doc! {"city": "York", "staff": 7, "contact": {"fax": "1"}};
    assert_eq!(
        scene.documents().await[0].get_document("extra").unwrap(),
        &extra
    );

    scene.set("record.merge.city", "newest");
    scene.run(&["dedupe", "--apply"]).await.exits(0);
    let company = scene.documents().await.remove(0);
    assert_eq!(company.get_str("city").unwrap(), "York");
    let extra = doc! {"staff": 7, "contact": {"fax": "1"}};
    assert_eq!(company.get_document("extra").unwrap(), &extra);
}

#[tokio::test]
async fn no_name_and_no_shape_of_a_further_field_gets_its_record_refused() {
    let scene = Scene::new().await;
    let deep = (0..120).fold(json!(1), |inner, _| json!({"d": inner}));
    let wide: Map<_, _> = (0..5000).map(|n| (format!("f{n}"), n.into())).collect();
    let worker = scene.worker().await;
    // The first round inserts, and the second patches.
    for round in 1..=2 {
        let mut wide = wide.clone();
        wide.insert("name".into(), "wide".into());
        let odd = json!({"name": "odd", "a.b": round, "$set": {"$x.y": "$name"}, "n\0": round, "": round});
        let deep = json!({"name": "deep", "d": deep, "round": round});
        scene.publish([odd, deep, Value::from(wide)]).await;
        worker.acks(3 * round).await;
    }
    assert!(worker.metric("fields_dropped_total").await >= 2 * 4800);
    assert_eq!(scene.rejects().await, []);
    let extra = |company: &Document| company.get_document("extra").unwrap().clone();
    let extras: Vec<_> = scene.documents().await.iter().map(extra).collect();
    assert_eq!(extras[0].get_i32("round").unwrap(), 2);
    let names: Vec<_> = extras[1].keys().collect();
    assert_eq!(names, ["a%2Eb", "%24set", "n%00", "%"]);
    assert_eq!(extras[1].get_i32("a%2Eb").unwrap(), 2);
    assert_eq!(extras[2].len(), 200);
}

async fn lock_status(worker: &Process, headers: &str, name: &str) -> String {
    let body = json!({"name": name}).to_string();
    let request = format!(
        "POST /lock HTTP/1.1\r\n{headers}\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    );
    let mut stream = TcpStream::connect(worker.address().await).await.unwrap();
    stream.write_all(request.as_bytes()).await.unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).await.unwrap();
    response.split(' ').nth(1).unwrap().into()
}

#[tokio::test]
async fn a_web_page_cannot_take_a_lock_and_no_client_the_workers_own() {
    let scene = Scene::new().await;
    let worker = scene.worker().await;
    for (headers, name, status) in [
        (
            "Host: localhost\r\nOrigin: https://site.example",
            "a",
            "403",
        ),
        ("Host: site.example:8080", "a", "403"),
        ("Host: 127.0.0.1.site.example", "a", "403"),
        ("Host: localhost", "company-worker/dedupe/companies", "400"),
        ("Host: LOCALHOST:8080", "a", "200"),
        ("Host: [::1]:8080", "b", "200"),
    ] {
        assert_eq!(
            lock_status(&worker, headers, name).await,
            status,
            "{headers}"
        );
    }
}

#[tokio::test]
async fn a_blank_variable_leaves_the_files_value_and_a_path_starts_at_the_file() {
    let scene = Scene::new()
        .await
        .with("http.token", "")
        .with("worker.consumers", " ");
    std::fs::create_dir(scene.dir.path().join("settings")).unwrap();
    scene.file("settings/c.csv", "field,from,to\nname,a,b\n");
    let toml = "http.token = 'secret'\nrecord.corrections_file = 'c.csv'";
    let file = scene.file("settings/s.toml", toml);
    let worker = scene.spawn(&["--config", &file, "run"]).ready().await;
    assert_eq!(worker.get("/locks").await.0, 401);
    scene.publish([json!({"name": "a"})]).await;
    worker.acks(1).await;
    assert_eq!(scene.documents().await[0].get_str("name").unwrap(), "b");
}

#[tokio::test]
async fn the_shipped_settings_files_mean_the_defaults() {
    let scene = Scene::new().await;
    let _worker = scene.worker().await;
    for folder in ["deploy/compose", "deploy/kubernetes/base/settings"] {
        let file = Path::new(env!("CARGO_MANIFEST_DIR"))
            .join(folder)
            .join("company-worker.toml");
        let arguments = ["--config", file.to_str().unwrap(), "dedupe", "--apply"];
        scene.run(&arguments).await.exits(0);
    }
}

#[tokio::test]
async fn json_output_escapes_what_a_terminal_would_act_on() {
    let scene = Scene::new().await;
    let abb = "x\u{9b}31m\u{202e}y\u{7f}z";
    let record = json!({"name": "a", "abbs": [abb]});
    let file = scene.file("a.jsonl", record.to_string());
    scene.ingest([record]).await;
    for command in [["show", "a", "--json"], ["publish", &file, "--dry-run"]] {
        let output = scene.run(&command).await.exits(0);
        assert!(
            output.stdout.contains(r"x\u009b31m\u202ey\u007fz"),
            "{output:?}"
        );
        assert_eq!(output.rows()[0]["abbs"], json!([abb]));
    }
}

#[tokio::test]
async fn show_stays_within_the_memory_bound_on_a_full_document() {
    let scene = Scene::new().await.with("record.sources", "site");
    let entries = vec![Bson::Document(doc! {"a": true}); 900_000];
    let company = doc! {"name": "a", "abbs": entries};
    scene.companies().insert_one(company).await.unwrap();
    for options in [&[][..], &["--json"], &["--why"], &["--why", "--json"]] {
        let script = "import resource, subprocess, sys
size = len(subprocess.run(sys.argv[1:], stdout=subprocess.PIPE, check=True).stdout)
print(size, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss // 1024)";
        let show = [
            "-c",
            script,
            env!("CARGO_BIN_EXE_company-worker"),
            "show",
            "a",
        ];
        let command = scene.command_of("python3", &[&show, options].concat());
        let output = Process::spawn(command).output().await.exits(0).stdout;
        let figures: Vec<usize> = output
            .split_whitespace()
            .map(|n| n.parse().unwrap())
            .collect();
        assert!(
            figures[0] > 9_000_000 && figures[1] < 256,
            "{options:?}: {output}"
        );
    }
}

#[tokio::test]
async fn an_unread_field_stays_apart_and_an_object_can_follow_a_single_value() {
    let mut scene = Scene::new().await.with("record.fields.source", "site");
    scene
        .ingest([json!({"name": "a", "site": "x", "source": "footer", "addr": "1 High St"})])
        .await;
    scene.set("record.merge.addr.city", "newest");
    scene.run(&["dedupe", "--apply"]).await.exits(0);
    scene
        .ingest([json!({"name": "a", "addr": {"city": "L", "zip": "Z"}})])
        .await;
    let file = scene.file("a.json", r#"{"info": {"name": "a", "town": "T"}}"#);
    let more = scene.file("b.json", r#"{"info": {"name": "a", "fax": "1"}}"#);
    scene
        .run(&["publish", &file, &more, "--field", "name=info.name"])
        .await
        .exits(0);
    scene.ingest([]).await;
    let company = scene.documents().await.remove(0);
    assert_eq!(company.get_array("source").unwrap(), &["x".into()]);
    let extra =
        doc! {"source_unread": "footer", "addr": {"zip": "Z"}, "info": {"town": "T", "fax": "1"}};
    assert_eq!(company.get_document("extra").unwrap(), &extra);
}
