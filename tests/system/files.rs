//! `publish --dry-run` on files as people save them.

use std::io::Write;

use encoding_rs::{GB18030, WINDOWS_1252};
use serde_json::{Value, json};

use crate::support::{Output, Process, Scene, assert_mentions};

const CSV: &str = "name,abbs,source\n\
    \"示例科技, 北京有限公司\",000001,\"[\"\"a\"\",\"\"b\"\"]\"\n\
    NA,\"['x', \"\"it's\"\"]\",c|d\n\
    样本银行股份有限公司,,e\n";

fn records() -> Vec<Value> {
    vec![
        json!({"name": "示例科技, 北京有限公司", "abbs": ["000001"], "source": ["a", "b"]}),
        json!({"name": "NA", "abbs": ["x", "it's"], "source": ["c|d"]}),
        json!({"name": "样本银行股份有限公司", "source": ["e"]}),
    ]
}

async fn dry_run(scene: &Scene, content: impl AsRef<[u8]>, options: &[&str]) -> Output {
    scene.file("input.json", content);
    scene
        .run(&[&["publish", "--dry-run", "input.json"], options].concat())
        .await
}

#[tokio::test]
async fn every_format_saved_in_every_way_gives_the_same_records() {
    let each =
        |write: fn(&Value) -> String| records().iter().map(write).collect::<Vec<_>>().join("\n");
    let tsv = "name\tabbs\tsource\n示例科技, 北京有限公司\t000001\t[\"a\",\"b\"]\nNA\t[u'x', \"it's\", None]\tc|d\n样本银行股份有限公司\t\te";
    let texts = [
        CSV.into(),
        tsv.into(),
        tsv.replace('\t', ";"),
        format!("sep=,\n[Report] companies, 2026\n,,\n{CSV}\n,,\nname,abbs,source\n"),
        CSV.replace("name,abbs,source", " Name , \"ABBS\",Source\u{a0},"),
        CSV.replace("\nNA,", "\n\u{feff}\"NAME\",abbs,source\n['NA'],"),
        CSV.replace('\n', ",\n").replacen(",\n", "\n", 1),
        each(|record| format!("{record}\n")),
        each(|record| format!("{record:#}")),
        each(|record| json!(record.to_string()).to_string()),
        each(|record| format!("[{record}]")),
        json!(records()).to_string(),
        format!("{:#}", json!(records())),
        format!(
            "[{}]",
            each(|record| record.to_string()).replace('\n', ",\n")
        ),
    ];
    let scene = Scene::new().await;
    for text in texts {
        let utf16 =
            |text: &str, order: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(order).collect();
        let mut gzip = flate2::write::GzEncoder::new(Vec::new(), Default::default());
        gzip.write_all(text.as_bytes()).unwrap();
        for bytes in [
            text.clone().into_bytes(),
            format!("\u{feff}{}", text.replace('\n', "\r\n")).into_bytes(),
            text.replace('\n', "\r").into_bytes(),
            utf16(&format!("\u{feff}{text}"), u16::to_le_bytes),
            utf16(&text, u16::to_be_bytes),
            GB18030.encode(&text).0.into(),
            gzip.finish().unwrap(),
        ] {
            assert_eq!(
                dry_run(&scene, &bytes, &[]).await.exits(0).rows(),
                records(),
                "{text}"
            );
        }
    }
}

#[tokio::test]
async fn a_guessed_charset_is_said_even_late_in_the_file_and_can_be_overruled() {
    let scene = Scene::new().await;
    let late = format!("name\n{}万科\n", "plain ascii name\n".repeat(10_000));
    let output = dry_run(&scene, GB18030.encode(&late).0, &[]).await.exits(0);
    assert_eq!(output.rows()[10_000]["name"], "万科");
    assert_mentions(&output.stderr, &["GB18030"]);

    let western = WINDOWS_1252
        .encode("name\nMüller GmbH\nSociété Exemple\n")
        .0;
    for options in [&[][..], &["--encoding", "latin-1"]] {
        assert_eq!(
            dry_run(&scene, &western, options).await.exits(0).rows()[0]["name"],
            "Müller GmbH"
        );
    }
    assert_mentions(
        &dry_run(&scene, western, &["--encoding", "utf-8"])
            .await
            .exits(1)
            .stderr,
        &["line 2"],
    );
}

#[tokio::test]
async fn a_bad_row_is_named_by_line_and_the_rest_go_on() {
    let scene = Scene::new().await.with("worker.max_message_bytes", "100");
    let long = format!("name\na\n{}\nb", "x".repeat(200));
    for (content, line) in [
        (
            &b"{\"name\": \"a\"}\n\n{\"name\": \"x\", \"abbs\": [\"\n{\"name\": \"b\"}"[..],
            3,
        ),
        (b"{\"name\": \n{\"name\": \"a\"}\n{\"name\": \"b\"}", 1),
        (
            b"[\n{\"name\": \"a\"},\n{\"name\": \"x\",\n{\"name\": \"b\"}\n]",
            3,
        ),
        (b"[\n{\"name\": \"a\"},\n7,\n{\"name\": \"b\"}\n]", 3),
        (b"[{\"name\": \"a\"},\n{\"name\": \"b\"}", 2),
        (b"name,abbs\r\na,\"two\r\nlines\"\r\n\r\n,x\r\nb,y", 5),
        (b"name,abbs\na,x\nAcme, Inc,x\nb,y", 3),
        (b"name,abbs\na,x\nc,\"stray\nb,\"y\"", 3),
        (b"name,abbs\na,x\nc,\"stray\nb,y", 3),
        (b"name,abbs,source\na,x,\nAcme, Inc,x,\nb,y,", 3),
        (b"name,abbs\na,x\nb,y\nSource: a note", 4),
        (b"name,abbs\na,x\nb,y\nabbs,name\nz,c", 4),
        (b"name,abbs\na,x\nc,['cut\nb,y", 3),
        (
            &["name,abbs\na,示例科技\nc,".as_bytes(), b"\xff\nb,y"].concat(),
            3,
        ),
        (long.as_bytes(), 3),
    ] {
        let output = dry_run(&scene, content, &[]).await.exits(1);
        let names: Vec<_> = output
            .rows()
            .iter()
            .map(|row| row["name"].clone())
            .collect();
        assert_eq!(names, ["a", "b"], "{output:?}");
        assert_mentions(&output.stderr, &[&format!("input.json: line {line}:")]);
    }
}

#[tokio::test]
async fn columns_are_chosen_by_flag_and_a_missing_one_lists_those_found() {
    let scene = Scene::new().await;
    let table = "标题\n全称,简称,site\n示例,[ST],s1\n";
    let flags = [
        "--name-field",
        "全称",
        "--abbs-field",
        "简称",
        "--source-field",
        "SITE",
        "--source",
        "s2",
    ];
    let expected = json!({"name": "示例", "abbs": ["[ST]"], "source": ["s1", "s2"]});
    assert_eq!(
        dry_run(&scene, table, &flags).await.exits(0).rows(),
        [expected]
    );
    for flags in [&[][..], &["--name-field", "全称", "--abbs-field", "other"]] {
        assert_mentions(
            &dry_run(&scene, table, flags).await.exits(1).stderr,
            &["\"全称\", \"简称\", \"site\""],
        );
    }
    assert_eq!(
        dry_run(&scene, "name\nAcme, Inc; Ltd\n", &[]).await.rows()[0]["name"],
        "Acme, Inc; Ltd"
    );
    assert_mentions(
        &dry_run(&scene, "", &[]).await.exits(0).stderr,
        &["no records"],
    );
    assert_mentions(
        &dry_run(&scene, "PK\x03\x04", &[]).await.exits(1).stderr,
        &["CSV"],
    );
}

#[tokio::test]
async fn mongoexport_output_on_standard_input_keeps_its_stamps() {
    let scene = Scene::new().await;
    let exported = json!({
        "_id": {"$oid": "5d3a9f1e2c8b4a0012345678"},
        "name": "a",
        "abbs": [{"$numberInt": "360"}],
        "abbs_observed_at": {"$date": {"$numberLong": "1500"}},
    });
    let mut command = scene.command(&["publish", "--dry-run", "-"]);
    command.stdin(std::fs::File::open(scene.file("in", exported.to_string())).unwrap());
    let expected = json!({"name": "a", "abbs": ["360"], "observed_at": "1970-01-01T00:00:01.5Z"});
    assert_eq!(
        Process::spawn(command).output().await.exits(0).rows(),
        [expected]
    );
}

#[tokio::test]
async fn nested_objects_are_no_records_and_a_field_that_none_has_is_an_error() {
    let scene = Scene::new().await;
    let nested = format!(
        "{{\n\"name\": \"a\", \"officers\": [\n{}{{}}\n]}}",
        "{\"name\": \"b\"},\n".repeat(9)
    );
    assert_eq!(
        dry_run(&scene, &nested, &[]).await.exits(0).rows(),
        [json!({"name": "a"})]
    );
    assert_mentions(
        &dry_run(&scene, &nested, &["--abbs-field", "shrot"])
            .await
            .exits(1)
            .stderr,
        &["shrot"],
    );
}
