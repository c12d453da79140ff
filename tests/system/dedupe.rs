use futures_util::TryStreamExt;
use mongodb::bson::{Bson, DateTime, Document, RawArrayBuf, RawBson, RawDocumentBuf, doc, rawdoc};
use serde_json::json;

use crate::support::{Output, Process, Proxy, Scene, assert_mentions, until};

pub async fn all(scene: &Scene, collection: &str) -> Vec<Document> {
    let collection = scene.database.collection(collection);
    collection
        .find(doc! {})
        .sort(doc! {"_id": 1})
        .await
        .unwrap()
        .try_collect()
        .await
        .unwrap()
}

/// Without `former_names` and `merged_ids`, which `undo.rs` tests.
pub fn without_lineage(documents: impl IntoIterator<Item = Document>) -> Vec<Document> {
    let mut documents = Vec::from_iter(documents);
    for document in &mut documents {
        document.remove("former_names");
        document.remove("merged_ids");
    }
    documents
}

pub async fn backups(scene: &Scene) -> Vec<String> {
    let mut names = scene.database.list_collection_names().await.unwrap();
    names.retain(|name| name.starts_with("companies_backup"));
    names.sort();
    names
}

/// As docs/fixing.md says.
pub async fn restore(scene: &Scene) {
    scene.companies().drop_indexes().await.unwrap();
    for backup in backups(scene).await.iter().rev() {
        let merge = doc! {"$merge": {"into": "companies", "whenMatched": "replace"}};
        scene
            .database
            .collection::<Document>(backup)
            .aggregate([merge])
            .await
            .unwrap();
    }
}

async fn apply(scene: &Scene) -> serde_json::Value {
    scene
        .run(&["dedupe", "--apply", "--json"])
        .await
        .exits(0)
        .rows()
        .remove(0)
}

#[tokio::test]
async fn a_dirty_collection_is_reported_fixed_and_can_be_restored() {
    let scene = Scene::new().await;
    let at = DateTime::from_millis;
    let dirty = [
        doc! {"_id": 1, "name": " a", "abbs": ["own"], "source": "s1", "city": null, "rank": 1},
        doc! {"_id": 2, "name": "a", "abbs": ["other"], "source": ["s2", "s1"], "city": "x", "rank": 2},
        doc! {"_id": 3, "name": "b", "abbs": ["old"], "abbs_observed_at": at(1)},
        doc! {"_id": 4, "name": "b", "abbs": ["new"], "abbs_observed_at": at(2)},
        doc! {"_id": 5, "name": "e\u{301}", "abbs": 360, "source": null},
        doc! {"_id": 6, "name": "clean", "abbs": [], "source": []},
        doc! {"_id": 7, "name": "gap", "abbs": null},
        doc! {"_id": 8, "name": " "},
        doc! {"_id": 9},
        doc! {"_id": "text", "name": "gap", "abbs": "filled"},
    ];
    scene
        .companies()
        .insert_many(dirty.iter().rev())
        .await
        .unwrap();
    let report = scene
        .run(&["dedupe", "--json"])
        .await
        .exits(0)
        .rows()
        .remove(0);
    let counts = ["duplicate_groups", "unclean_keys", "not_lists", "keyless"]
        .map(|finding| &report[finding]["count"]);
    assert_eq!(counts, [3, 2, 6, 2]);
    assert_eq!(
        report["duplicate_groups"]["samples"][0],
        json!({"key": ["a"], "documents": 2})
    );
    assert_eq!(
        scene.database.list_collection_names().await.unwrap(),
        ["companies"]
    );
    assert_mentions(
        &scene.run(&["dedupe", "--apply"]).await.exits(1).stderr,
        &["--move-keyless"],
    );
    assert_eq!(all(&scene, "companies").await, dirty);

    scene
        .run(&["dedupe", "--apply", "--move-keyless"])
        .await
        .exits(0);
    assert_eq!(
        without_lineage(all(&scene, "companies").await),
        [
            doc! {"_id": 1, "name": "a", "abbs": ["other"], "source": ["s1", "s2"], "city": "x", "rank": 1},
            doc! {"_id": 3, "name": "b", "abbs": ["new"], "abbs_observed_at": at(2), "source": []},
            doc! {"_id": 5, "name": "\u{e9}", "abbs": ["360"], "source": []},
            doc! {"_id": 6, "name": "clean", "abbs": [], "source": []},
            doc! {"_id": 7, "name": "gap", "abbs": ["filled"], "source": []},
        ]
    );
    assert!(
        scene
            .companies()
            .insert_one(doc! {"name": "a"})
            .await
            .is_err()
    );
    assert_eq!(
        apply(&scene).await,
        json!({"changed": 0, "removed": 0, "backups": [], "index": true})
    );
    restore(&scene).await;
    assert_eq!(all(&scene, "companies").await, dirty);
}

#[tokio::test]
async fn folding_width_works_under_an_existing_index() {
    let scene = Scene::new().await.with("record.merge.abbs", "union");
    scene.worker().await.stop().await;
    let twin = |(name, id)| doc! {"_id": id, "name": name, "abbs": [id], "source": [id]};
    scene
        .companies()
        .insert_many([("甲（北京）", "1"), ("甲(北京)", "2")].map(twin))
        .await
        .unwrap();
    let before = all(&scene, "companies").await;
    let scene = scene.with("record.fold_width", "true");
    apply(&scene).await;
    let merged = doc! {"_id": before[0].get("_id"), "name": "甲(北京)", "abbs": ["1", "2"], "source": ["1", "2"]};
    assert_eq!(without_lineage(all(&scene, "companies").await), [merged]);
    restore(&scene).await;
    assert_eq!(all(&scene, "companies").await, before);
}

#[tokio::test]
async fn a_large_group_in_a_collection_larger_than_a_sorted_run_becomes_one() {
    let scene = Scene::new().await;
    let document = |n: i32| match n % 40 {
        0 => {
            doc! {"_id": n, "name": "twin", "source": [n.to_string()], "abbs": (n > 50_000).then_some("late")}
        }
        _ => doc! {"_id": n, "name": n.to_string(), "source": [], "abbs": []},
    };
    scene
        .companies()
        .insert_many((0..52_000).map(document))
        .await
        .unwrap();
    assert_eq!(apply(&scene).await["removed"], 1299);
    let sources: Vec<_> = (0..52_000).step_by(40).map(|n| n.to_string()).collect();
    let survivor = scene
        .companies()
        .find_one(doc! {"name": "twin"})
        .await
        .unwrap();
    assert_eq!(
        without_lineage(survivor).pop(),
        Some(doc! {"_id": 0, "name": "twin", "source": sources, "abbs": ["late"]})
    );
}

#[tokio::test]
async fn a_rename_keeps_what_workers_have_written_under_the_new_name() {
    let settings = "[record]\nmerge = { city = 'newest', address = 'newest', code = 'first' }";
    for (old, new, setting, value) in [
        ("Old", "New", "record.corrections_file", "c.csv"),
        ("甲（北京）", "甲(北京)", "record.fold_width", "true"),
    ] {
        let mut scene = Scene::new().await;
        scene.set_config(settings);
        scene.file("c.csv", "field,from,to\nname,Old,New\nname,Old 2,New 2\n");
        let all =
            |name: &str, v| json!({"name": name, "abbs": v, "address": v, "city": v, "code": v});
        let [old_2, new_2] = [old, new].map(|name| format!("{name} 2"));
        let time = DateTime::from_millis(1_000_000_000_000);
        let stored = |id: i32, name: &str| {
            doc! {"_id": id, "name": name, "abbs": ["old"], "source": [], "address": "old", "code": "old", "city": "old"}
        };
        let mut stamped = stored(2, &old_2);
        stamped.insert("address_observed_at", time);
        scene
            .companies()
            .insert_many([stored(1, old), stamped])
            .await
            .unwrap();
        scene.set(setting, value);
        let bare = json!({"name": new_2, "address": "new"});
        scene.ingest([all(new, "new"), bare]).await;

        apply(&scene).await;
        assert_eq!(
            without_lineage(scene.documents().await),
            [
                doc! {"name": new, "abbs": ["new"], "source": [], "address": "new", "code": "old", "city": "new"},
                doc! {"name": new_2, "abbs": ["old"], "source": [], "address": "new", "code": "old", "city": "old"},
            ]
        );
        assert_eq!(all_ids(&scene).await, [1, 2].map(|id| Some(id.into())));
    }
}

async fn all_ids(scene: &Scene) -> Vec<Option<Bson>> {
    let documents = all(scene, "companies").await.into_iter();
    documents.map(|mut stored| stored.remove("_id")).collect()
}

/// The peak is zero where there is no `/proc`.
pub async fn peak_mib_and_output(process: Process) -> (usize, Output) {
    let (path, mut peak) = (format!("/proc/{}/status", process.pid()), 0);
    until("the command ends", async || {
        let status = std::fs::read_to_string(&path).unwrap_or_default();
        let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
        let kib = line.and_then(|line| line.trim_end_matches("kB").trim().parse().ok());
        peak = kib.unwrap_or(peak);
        kib.is_none()
    })
    .await;
    (peak / 1024, process.output().await)
}

#[tokio::test]
async fn large_documents_are_merged_in_bounded_memory() {
    let scene = Scene::new().await;
    let sources: RawArrayBuf = (0..7000)
        .map(|n| RawBson::from(format!("s{n:04}")))
        .collect();
    let document = |n: i32| {
        rawdoc! {"_id": n, "name": format!(" {}", n / 2), "abbs": [], "source": [], "pages": sources.clone()}
    };
    let companies = scene.companies().clone_with_type::<RawDocumentBuf>();
    companies.insert_many((0..400).map(document)).await.unwrap();
    for arguments in [&["dedupe"][..], &["dedupe", "--apply"]] {
        let (peak, output) = peak_mib_and_output(scene.spawn(arguments)).await;
        output.exits(0);
        assert!(peak < 256, "{arguments:?} took {peak} MiB");
    }
    assert_eq!(companies.count_documents(doc! {}).await.unwrap(), 200);
}

/// The starts of its three writes, in BSON.
pub const COPY: &[u8] = b"companies_backup";
pub const REPLACE: &[u8] = b"update\0\x0a\0\0\0companies\0";
pub const REMOVE: &[u8] = b"delete\0\x0a\0\0\0companies\0";

/// Starts `dedupe --apply` on two twins, and returns while the network holds one of its writes.
async fn held_at(write: &'static [u8], indexed: bool) -> (Scene, Proxy, Process) {
    let mut scene = Scene::new().await;
    if indexed {
        scene.worker().await.stop().await;
    }
    let twin = |id, name| doc! {"_id": id, "name": name, "abbs": [], "source": [format!("s{id}")]};
    scene
        .companies()
        .insert_many([twin(1, " a"), twin(2, "a ")])
        .await
        .unwrap();
    let network = scene.proxy_mongo().await;
    network.hold(write);
    let dedupe = scene.spawn(&["dedupe", "--apply"]);
    network.is_holding().await;
    (scene, network, dedupe)
}

fn merged(sources: &[&str]) -> [Document; 1] {
    [doc! {"_id": 1, "name": "a", "abbs": [], "source": sources}]
}

#[tokio::test]
async fn what_another_writer_does_meanwhile_is_kept() {
    for (write, id, sources) in [
        (REPLACE, 1, ["s1", "late", "s2"]),
        (REMOVE, 2, ["s1", "s2", "late"]),
    ] {
        let (scene, network, dedupe) = held_at(write, false).await;
        let add = doc! {"$push": {"source": "late"}};
        scene
            .companies()
            .update_one(doc! {"_id": id}, add)
            .await
            .unwrap();
        network.heal();
        dedupe.output().await.exits(0);
        assert_eq!(
            without_lineage(all(&scene, "companies").await),
            merged(&sources)
        );
    }

    let (scene, network, dedupe) = held_at(REPLACE, true).await;
    scene
        .companies()
        .insert_one(doc! {"name": "a", "source": ["worker"]})
        .await
        .unwrap();
    network.heal();
    dedupe.output().await.exits(0);
    assert_eq!(
        without_lineage(all(&scene, "companies").await),
        merged(&["s1", "s2", "worker"])
    );
}

#[tokio::test]
async fn killed_at_any_write_it_loses_nothing_and_can_be_run_again() {
    for write in [COPY, REPLACE, REMOVE] {
        let (scene, network, dedupe) = held_at(write, false).await;
        dedupe.kill().await;
        network.heal();
        scene
            .run(&["lock", "break", "company-worker/dedupe/companies"])
            .await
            .exits(0);
        apply(&scene).await;
        assert_eq!(
            without_lineage(all(&scene, "companies").await),
            merged(&["s1", "s2"])
        );
        restore(&scene).await;
        let restored = scene.documents().await;
        assert_eq!(
            restored,
            [(" a", "s1"), ("a ", "s2")]
                .map(|(name, s)| doc! {"name": name, "abbs": [], "source": [s]})
        );
    }
}
