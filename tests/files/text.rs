//! JSON and delimited text, in the ways that people save them.

use std::io::Write;

use encoding_rs::{GB18030, WINDOWS_1252};
use serde_json::{Value, json};

use crate::support::{assert_mentions, dry_run, dry_run_with};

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

#[test]
fn every_format_saved_in_every_way_gives_the_same_records() {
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
            utf16(&format!("\u{feff}{text}"), u16::to_be_bytes),
            gzip.finish().unwrap(),
        ] {
            assert_eq!(dry_run(&bytes, &[]).exits(0).rows(), records(), "{text}");
        }
    }
}

#[test]
fn a_row_that_is_not_utf8_is_bad_until_its_charset_is_named() {
    let late = format!("name\n{}万科\n", "plain ascii name\n".repeat(10_000));
    let settings = [("record.fallback_encoding", "gbk")];
    let output = dry_run_with(&settings, GB18030.encode(&late).0, &[]).exits(1);
    assert_eq!(output.rows().len(), 10_000);
    assert_mentions(&output.stderr, &["line 10002", "--encoding gb18030"]);

    let western = WINDOWS_1252.encode("name\nMüller GmbH\n").0;
    let named = dry_run(western, &["--encoding", "latin-1"]).exits(0);
    assert_eq!(named.names(), ["Müller GmbH"]);

    let header = GB18030.encode("名称\na\n").0;
    dry_run(header, &["--field", "name=名称"]).is_refused("--encoding");
    for text in ["name\na\n", "{\"name\": \"a\"}"] {
        let bare: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        dry_run(&bare, &[]).is_refused("--encoding");
        assert_eq!(dry_run(bare, &["--encoding", "utf-16le"]).names(), ["a"]);
    }
}

#[test]
fn a_bad_row_is_named_by_line_and_the_rest_go_on() {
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
        let output = dry_run_with(&[("worker.max_message_bytes", "100")], content, &[]).exits(1);
        let names: Vec<_> = output
            .rows()
            .iter()
            .map(|row| row["name"].clone())
            .collect();
        assert_eq!(names, ["a", "b"], "{output:?}");
        assert_mentions(&output.stderr, &[&format!("-: line {line}:")]);
    }
}

#[test]
fn columns_are_chosen_by_flag_and_a_missing_one_lists_those_found() {
    let table = "标题\n全称,简称,site\n示例,[ST],s1\n";
    let flags = [
        "--field",
        "name=全称",
        "--field",
        "abbs=简称",
        "--field",
        "source=SITE",
        "--source",
        "s2",
    ];
    let expected = json!({"name": "示例", "abbs": ["[ST]"], "source": ["s1", "s2"]});
    assert_eq!(dry_run(table, &flags).exits(0).rows(), [expected]);
    for flags in [&[][..], &["--field", "name=全称", "--field", "abbs=other"]] {
        assert_mentions(
            &dry_run(table, flags).exits(1).stderr,
            &["\"全称\", \"简称\", \"site\""],
        );
    }
    assert_eq!(
        dry_run("name\nAcme, Inc; Ltd\n", &[]).rows()[0]["name"],
        "Acme, Inc; Ltd"
    );
    assert_mentions(&dry_run("", &[]).exits(0).stderr, &["no records"]);
    assert_mentions(&dry_run("PK\x03\x04", &[]).exits(1).stderr, &["CSV"]);
}

#[test]
fn mongoexport_output_on_standard_input_keeps_its_stamps() {
    let exported = json!({
        "_id": {"$oid": "5d3a9f1e2c8b4a0012345678"},
        "name": "a",
        "abbs": [{"$numberInt": "360"}],
        "abbs_observed_at": {"$date": {"$numberLong": "1500"}},
    });
    let expected = json!({"name": "a", "abbs": ["360"], "observed_at": "1970-01-01T00:00:01.5Z"});
    assert_eq!(
        dry_run(exported.to_string(), &[]).exits(0).rows(),
        [expected]
    );
}

#[test]
fn nested_objects_are_no_records_and_a_field_that_none_has_is_an_error() {
    let nested = format!(
        "{{\n\"name\": \"a\", \"officers\": [\n{}{{}}\n]}}",
        "{\"name\": \"b\"},\n".repeat(9)
    );
    assert_eq!(dry_run(&nested, &[]).exits(0).names(), ["a"]);
    assert_mentions(
        &dry_run(&nested, &["--field", "abbs=shrot"]).exits(1).stderr,
        &["shrot"],
    );
}

#[test]
fn each_charset_can_be_named() {
    for (encoding, name) in [
        (encoding_rs::SHIFT_JIS, "株式会社サンプル商事"),
        (encoding_rs::EUC_JP, "株式会社サンプル商事"),
        (encoding_rs::EUC_KR, "가나전자 주식회사"),
        (encoding_rs::BIG5, "範例科技股份有限公司"),
        (GB18030, "示例科技股份有限公司"),
        (encoding_rs::WINDOWS_1251, "Общество Пример и партнеры"),
    ] {
        let output = dry_run(
            encoding.encode(&format!("name\n{name}\n")).0,
            &["--encoding", encoding.name()],
        );
        assert_eq!(output.exits(0).names(), [name]);
    }
}

#[test]
fn damage_is_reported_in_any_charset_and_a_real_replacement_character_is_not() {
    let rows = GB18030.encode("示例科技股份有限公司\n").0.repeat(2000);
    let content = [b"name\n", &rows[..], b"x\xff\n", &rows].concat();
    let output = dry_run(content, &["--encoding", "gbk"]).exits(1);
    assert_eq!(output.names(), ["示例科技股份有限公司"; 4000]);
    assert_mentions(&output.stderr, &["line 2002", "--encoding"]);
    assert_eq!(
        dry_run("name\na\u{fffd}", &[]).exits(0).names(),
        ["a\u{fffd}"]
    );
}

#[test]
fn a_form_that_is_not_read_is_named() {
    for (content, mention) in [
        (
            &b"<?xml version=\"1.0\"?>\n<Workbook>\nname\n"[..],
            "XML spreadsheet",
        ),
        (b"<table><td>\nname\n</td></table>", "HTML table"),
        (
            b"[\n  {\n    _id: ObjectId('65'),\n    name: 'a'\n  }\n]",
            "mongoexport",
        ),
        (br#"{"columns": ["name"], "data": [["a"]]}"#, "orient"),
        (b"```json\n[{\"name\": \"a\"}]\n```", "Markdown"),
        (b"\x28\xb5\x2f\xfd\x04", "zstd"),
        (b"\x20\0\0\0\x07_id\0", "bsondump"),
    ] {
        dry_run(content, &[]).is_refused(mention);
    }
}
