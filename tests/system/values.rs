//! Values as sites write them, in messages, and `publish --diff`.

use lapin::BasicProperties;
use mongodb::bson::doc;
use serde_json::{Value, json};

use crate::merge_rules::{at, configured, day};
use crate::support::{Scene, assert_mentions};

const RULES: &str = r#"
[record]
absent = ["-"]
on_invalid = "skip"
date_formats = ["%d/%m/%Y"]

[record.merge]
email = "newest"
code = { rule = "first", pattern = '^\d{6}$', on_invalid = "reject" }
listed = { rule = "min", type = "date" }
"#;

fn series(input: &str, field: &str, outcome: &str) -> String {
    format!(r#"field_values_total{{field="{field}",input="{input}",outcome="{outcome}"}}"#)
}

#[tokio::test]
async fn a_mark_erases_nothing_and_each_value_is_counted() {
    let scene = configured(Scene::new().await, RULES);
    let worker = scene.worker().await;
    // Large enough to be decoded apart from small messages.
    let filler = (0..3000).map(|_| json!({"name": "a", "email": "-", "listed": "soon"}));
    let messages = [
        json!({"name": "a", "email": "a@example.com", "code": [null], "listed": "02/01/2024"}),
        json!({"name": "\u{200e}a", "email": [""], "code": "600000", "listed": "--"}),
        filler.collect(),
        json!([{"name": "b", "email": "b@example.com"}, {"name": "b", "code": "sh.1"}]),
    ];
    scene.publish(messages).await;
    worker.acks(4).await;

    let a = doc! {"name": "a", "abbs": [], "source": [], "email": "a@example.com", "listed": day("2024-01-02"), "code": "600000"};
    assert_eq!(crate::dedupe::without_lineage(scene.documents().await), [a]);
    for (field, counts) in [
        ("name", [3002, 0, 0]),
        ("email", [1, 3001, 0]),
        ("code", [1, 3001, 1]),
        ("listed", [1, 1, 3000]),
    ] {
        for (outcome, count) in ["present", "absent", "invalid"].into_iter().zip(counts) {
            let series = series("default", field, outcome);
            assert_eq!(worker.metric(&series).await, count, "{series}");
        }
    }
    let log = worker.stop().await.stderr;
    assert_eq!(log.matches("skipped an invalid value").count(), 1);
    assert_mentions(&log, &["`listed`", "soon"]);
}

#[tokio::test]
async fn the_envelope_gives_the_time_and_a_path_that_matches_nothing_is_logged_once() {
    let scene = Scene::new().await;
    let queue = format!("{}.site", scene.name);
    let settings = format!(
        "[inputs.site]\nqueue = '{queue}'\nroot = 'message'\n\
        fields = {{ observed_at = '@body.sent', abbs = 'names.*.text', source = 'site' }}"
    );
    let scene = configured(scene, &settings);
    let message = |sent: Value, text: &str| {
        let records = vec![json!({"name": "a", "names": [{"text": text}]}); 1000];
        let body = json!({"message": records, "sent": sent, "site": "outside"});
        (body.to_string().into_bytes(), BasicProperties::default())
    };
    let messages = [
        message(json!(20), "new"),
        message(json!(10), "old"),
        message(json!(" ".repeat(20_000)), "copied"),
    ];
    scene.publish_raw(&queue, messages).await;
    let worker = scene.worker().await;
    worker.acks(3).await;

    let a = doc! {"name": "a", "abbs": ["new"], "source": [], "abbs_observed_at": at(20)};
    assert_eq!(crate::dedupe::without_lineage(scene.documents().await), [a]);
    assert_eq!(
        worker.metric(&series("site", "source", "absent")).await,
        2000
    );
    let log = worker.stop().await.stderr;
    assert_eq!(log.matches("matched nothing").count(), 1);
    assert_mentions(
        &log,
        &["`site` of source", "@body", "copied into each record"],
    );
}

#[tokio::test]
async fn a_published_date_is_not_read_by_the_formats_again() {
    let settings = "[record]\ndate_formats = ['%Y-%d-%mT%H:%M:%SZ']\ntimezone = 'UTC'\n\
        merge.listed = { rule = 'min', type = 'date' }";
    let scene = configured(Scene::new().await, settings);
    let file = scene.file("list.csv", "name,listed\na,2023-05-01");
    scene.run(&["publish", &file]).await.exits(0);
    scene.drain([scene.worker().await]).await;
    let stored = scene.documents().await;
    assert_eq!(
        stored[0].get_datetime("listed").unwrap(),
        &day("2023-05-01")
    );
}

#[tokio::test]
async fn dedupe_joins_names_with_direction_marks_and_removes_stored_marks_by_corrections() {
    let scene = configured(Scene::new().await, RULES).with("record.corrections_file", "c.csv");
    scene.file("c.csv", "field,from,to\nemail,-,\nlisted,--,\n");
    let stored = [
        doc! {"name": "\u{202a}a\u{202c}", "source": ["x"], "email": "-", "listed": "--"},
        doc! {"name": "a", "source": ["y"]},
        doc! {"name": "-", "source": ["z"]},
    ];
    scene.companies().insert_many(stored).await.unwrap();
    scene
        .run(&["dedupe", "--apply", "--move-keyless"])
        .await
        .exits(0);
    let a = doc! {"name": "a", "source": ["x", "y"], "abbs": []};
    assert_eq!(crate::dedupe::without_lineage(scene.documents().await), [a]);
}

#[tokio::test]
async fn a_diff_counts_what_would_change_and_writes_nothing() {
    let scene = configured(Scene::new().await, RULES);
    let mut stored = vec![
        doc! {"name": "a", "abbs": [], "source": ["s"], "email": "old", "code": "100000"},
        doc! {"name": "b", "email": "kept", "email_observed_at": at(20), "listed": day("2020-01-01")},
        doc! {"name": "c", "listed": "unknown"},
    ];
    // Together these do not fit one reply.
    let large = |n| doc! {"name": format!("large{n}"), "email": "x".repeat(9 << 20)};
    stored.extend([1, 2].map(large));
    scene.companies().insert_many(&stored).await.unwrap();
    let new = (0..1500).map(|n| format!("new{n},,,,,\n"));
    let table = "name,abbs,email,code,listed,observed_at\n\
        a,A,new\u{1b},200000,,\n\
        b,,stale,200000,01/01/2019,1970-01-01T00:00:10Z\n\
        c,C,,,01/01/2019,\n\
        large1,,short,,,\n\
        large2,,short,,,\n";
    let file = scene.file("list.csv", table.to_owned() + &new.collect::<String>());

    let output = scene
        .run(&["publish", "--diff", "--json", &file])
        .await
        .exits(0);
    let counts = |filled, changed| json!({"filled": filled, "changed": changed});
    let fields = json!({
        "abbs": counts(1, 0), "source": counts(0, 0), "email": counts(0, 3),
        "code": counts(1, 0), "listed": counts(0, 1),
    });
    assert_eq!(
        output.rows(),
        [json!({"records": 1505, "new": 1500, "fields": fields})]
    );
    assert_mentions(&output.stderr, &["1 record would be refused", "listed"]);

    let text = scene
        .run(&["publish", "--diff", &file])
        .await
        .exits(0)
        .stdout;
    assert_mentions(&text, &[r#"a: "old" -> "new\u001b""#, "new0", "2019-01-01"]);
    assert!(text.len() < 2000, "{text}");
    assert!(scene.documents().await == stored);
    assert_eq!(scene.depth(&scene.name).await, None);
}

#[tokio::test]
async fn a_diff_finds_companies_by_their_whole_key() {
    let scene = Scene::new().await.with("record.key", "name,region");
    let stored =
        [("a", "x"), ("b", "y")].map(|(name, region)| doc! {"name": name, "region": region});
    scene.companies().insert_many(stored).await.unwrap();
    let file = scene.file("list.csv", "name,region,abbs\na,x,A\na,y,A\nb,,B");
    let rows = scene
        .run(&["publish", "--diff", "--json", &file])
        .await
        .exits(1)
        .rows();
    let filled = &rows[0]["fields"]["abbs"]["filled"];
    assert_eq!([&rows[0]["records"], &rows[0]["new"], filled], [2, 1, 1]);
}
