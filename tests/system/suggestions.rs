//! `dedupe --suggest`.

use mongodb::bson::doc;
use serde_json::json;

use crate::support::{Scene, assert_mentions};

const SUGGEST: [&str; 3] = ["dedupe", "--suggest", "code"];

async fn scene() -> Scene {
    (Scene::new().await.with("record.merge.code", "newest")).with("record.absent", "N/A")
}

#[tokio::test]
async fn the_latest_stamp_or_else_the_highest_id_gives_the_name_and_crowds_are_left_out() {
    let mut scene = scene().await;
    let at = |name, code, day| json!({"name": name, "code": code, "observed_at": day});
    let pairs = [
        at("New", "1", "2024-02-01T00:00:00Z"),
        at("Old", "1", "2024-01-01T00:00:00Z"),
        at("Alone", "2", "2024-01-01T00:00:00Z"),
    ];
    let crowd = (0..19).map(|n| json!({"name": format!("Listed {n}"), "code": "9"}));
    scene.ingest(pairs.into_iter().chain(crowd)).await;
    let unstamped = [
        doc! {"_id": 2, "name": "Later", "code": 3, "hq": {"phone": ["5", "6"]}},
        doc! {"_id": 1, "name": "Earlier", "code": " 3", "hq": {"phone": "6"}},
        doc! {"name": "Unstamped", "code": "1"},
        doc! {"name": "Blank", "code": "N/A"},
        doc! {"name": "Blank too", "code": "N/A"},
    ];
    scene.companies().insert_many(unstamped).await.unwrap();
    let before = scene.documents().await;

    let output = scene.run(&SUGGEST).await.exits(0);
    assert_eq!(
        output.stdout,
        "field,from,to\nname,Old,New\nname,Unstamped,New\nname,Earlier,Later\n"
    );
    assert_mentions(&output.stderr, &["left out 1 value", "\"9\"", "mistake"]);
    let by_phone = scene
        .run(&["dedupe", "--suggest", "hq.phone", "--json"])
        .await;
    assert_eq!(
        by_phone.exits(0).rows(),
        [
            json!({"field": "name", "from": "Earlier", "to": "Later", "value": "6", "sources": {"from": [], "to": []}})
        ]
    );
    for wrong in [&["cdoe"][..], &["name"], &["$code"], &["code", "--apply"]] {
        scene.run(&[&SUGGEST[..2], wrong].concat()).await.exits(2);
    }
    assert_eq!(scene.documents().await, before);

    // What the corrections already say is neither repeated nor reversed.
    let file = scene.file("c.csv", "field,from,to\nname,New,Old\nname,Later,\n");
    scene.set("record.corrections_file", &file);
    assert_eq!(
        scene.run(&SUGGEST).await.exits(0).stdout,
        "field,from,to\nname,Unstamped,Old\n"
    );
}

#[tokio::test]
async fn odd_names_stay_text_in_the_file_and_are_read_back_as_they_were() {
    let mut scene = scene().await;
    let odd = [
        "=1+1",
        "+x",
        "-x",
        "@x",
        "＝x",
        "007",
        "a,\"b\"",
        "a;=b",
        "=\"1\"",
        "['x']",
        "'x",
        "#1",
        "示例（集团）",
    ];
    let pairs = odd.iter().enumerate().flat_map(|(n, name)| {
        [
            doc! {"name": format!("before {n}"), "code": n.to_string()},
            doc! {"name": name, "code": n.to_string()},
        ]
    });
    let hidden = ["\x1b[2J", "plain"].map(|name| doc! {"name": name, "code": "x"});
    let documents = pairs.chain(hidden).zip(0..).map(|(mut document, id)| {
        document.insert("_id", id);
        document
    });
    scene.companies().insert_many(documents).await.unwrap();

    let output = scene.run(&SUGGEST).await.exits(0);
    assert_mentions(
        &output.stderr,
        &["1 rename of names with control characters"],
    );
    for start in ["=", "+", "-", "@", "＝", "007", "\"=", "a;"] {
        assert!(!output.stdout.contains(&format!(",{start}")), "{start}");
    }
    let file = scene.file("c.csv", &output.stdout);
    scene.set("record.corrections_file", &file);
    scene.run(&["dedupe", "--apply"]).await.exits(0);
    let documents = scene.documents().await;
    let names = documents.iter().map(|d| d.get_str("name").unwrap());
    let mut expected = [&odd[..], &["\x1b[2J", "plain"]].concat();
    expected.sort();
    assert_eq!(Vec::from_iter(names), expected);
}
