//! What is read, refused and said when nothing is set.

use std::io::Write;

use serde_json::json;

use crate::support::{assert_mentions, dry_run, dry_run_under};

#[test]
fn an_own_list_of_marks_replaces_the_usual_ones() {
    let record = r##"{"name": "a", "abbs": ["--", "N/A", "#DIV/0!", "None", "?"]}"##;
    let abbs = |settings| dry_run_under(settings, record, &[]).exits(0).rows()[0]["abbs"].clone();
    assert_eq!(abbs(""), json!(["None", "?"]));
    assert_eq!(
        abbs("record.absent = ['?']"),
        json!(["--", "N/A", "#DIV/0!", "None"])
    );
}

#[test]
fn an_export_keeps_its_further_fields_with_their_stamps() {
    let day = |day: u8| format!("2023-05-0{day}T00:00:00Z");
    let exported = json!({
        "_id": 1, "name": "a", "abbs": [], "abbs_observed_at": {"$date": day(1)},
        "extra": {
            "city": "Leeds", "city_observed_at": {"$date": day(2)},
            "staff": {"$numberInt": "7"}, "staff_observed_at": {"$date": day(1)},
        },
    });
    let expected = [
        json!({"name": "a", "abbs": [], "observed_at": day(1), "extra": {"staff": 7}}),
        json!({"name": "a", "observed_at": day(2), "extra": {"city": "Leeds"}}),
    ];
    assert_eq!(dry_run(exported.to_string(), &[]).exits(0).rows(), expected);
}

#[test]
fn only_an_exports_empty_list_is_absent() {
    let rows = |table| dry_run(table, &[]).exits(0).rows();
    assert_eq!(rows("_id,name,abbs\n1,a,[]"), [json!({"name": "a"})]);
    assert_eq!(
        rows("ID,name,abbs\n1,a,[]"),
        [json!({"name": "a", "abbs": []})]
    );
}

#[test]
fn a_table_names_its_unread_columns_in_one_line() {
    let output = dry_run("name,city,note\na,Leeds,x", &[]).exits(0);
    assert_eq!(output.rows(), [json!({"name": "a"})]);
    assert_eq!(output.stderr.lines().count(), 1);
    assert_mentions(&output.stderr, &["\"city\", \"note\""]);
    assert_eq!(dry_run("name\na", &[]).exits(0).stderr, "");
}

#[test]
fn a_flattened_stored_document_is_refused() {
    for file in [
        "name,by_source.x.abbs\na,b",
        r#"{"name": "a", "by_source.x.abbs": "b"}"#,
    ] {
        dry_run_under("record.sources = ['x']", file, &[]).is_refused("mongodump");
    }
}

#[test]
fn an_integer_and_its_digits_are_one_entry() {
    let record = r#"{"name": "a", "codes": [7, "7", "07", "+7", "-3", -3, "0", 0, "-0"]}"#;
    let rows = dry_run_under("record.merge.codes = 'union'", record, &[]).rows();
    assert_eq!(rows[0]["codes"], json!([7, "07", "+7", "-3", "0", "-0"]));
}

#[test]
fn unseen_characters_keep_nothing_from_matching() {
    let mut corrections = tempfile::NamedTempFile::new().unwrap();
    let rows =
        "field,from,to\nname,Old\u{a0}Ltd,New Ltd\nabbs,O\u{feff}ld Co,New\nabbs,a\u{a0}b,a b\n";
    corrections.write_all(rows.as_bytes()).unwrap();
    let settings = format!("record.corrections_file = {:?}", corrections.path());
    let file = json!({"\u{feff}list": [
        {"name ": "O\u{feff}ld\u{a0}Ltd", "ab\u{feff}bs": ["Old\u{a0}Co", "a\u{a0}b"]},
    ]});
    let output = dry_run_under(&settings, file.to_string(), &["--root", "list"]).exits(0);
    assert_eq!(
        output.rows(),
        [json!({"name": "New Ltd", "abbs": ["New", "a b"]})]
    );
}

fn with_format(format: &str) -> String {
    format!(
        "[record]\ntimezone = 'Asia/Shanghai'\ndate_formats = ['{format}']\n\
        merge.at = {{ rule = 'min', type = 'date' }}"
    )
}

#[test]
fn a_format_that_would_misread_is_refused() {
    for format in [
        "%F %H:%M:%s",
        "%Y-%M-%d %H:%m",
        "%F %H:%S:%M",
        "%F %M",
        "%F %h:%M",
    ] {
        let output = dry_run_under(&with_format(format), "", &[]).exits(2);
        assert_mentions(&output.stderr, &["date_formats"]);
    }
}

#[test]
fn a_zone_that_a_format_spells_out_counts() {
    for (zone, hour) in [("Z", 9), (" UTC", 9), (" GMT+2", 7), ("+03:00", 6), ("", 1)] {
        let record = json!({"name": "a", "at": format!("01/05/2023 09:00{zone}")});
        let settings = with_format(&format!("%d/%m/%Y %H:%M{zone}"));
        let rows = dry_run_under(&settings, record.to_string(), &[]).rows();
        assert_eq!(rows[0]["at"], format!("2023-05-01T0{hour}:00:00Z"));
    }
}

#[test]
fn what_only_resembles_a_time_is_invalid() {
    for time in [
        json!(31122023),
        json!(99999999),
        json!(202302301200_u64),
        json!("20230230120000"),
        json!("12-May-23 10:00:00.001234"),
        json!("12-May-23 10:00:00.0012"),
    ] {
        let record = json!({"name": "a", "at": time}).to_string();
        dry_run_under(&with_format("%Y%m%d"), record, &[]).is_refused("`at`");
    }
}
