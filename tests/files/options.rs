//! `--field`, `--split` and `--observed-at`.

use serde_json::json;

use crate::support::{assert_mentions, dry_run, dry_run_under, dry_run_with};

#[test]
fn of_several_paths_for_a_field_the_first_that_is_present_wins() {
    let options = ["--field", "name=full", "--field", "name=title"];
    let both = dry_run("Report\ntitle,full\nx,a\nb,", &options);
    assert_eq!(both.exits(0).names(), ["a", "b"]);
    let second = dry_run("Report,of,2026\ntitle,city\na,x", &options);
    assert_eq!(second.exits(0).names(), ["a"]);
    dry_run("city\nx", &options).is_refused("\"full\" or \"title\"");
}

#[test]
fn a_wrong_option_exits_2_and_names_itself() {
    for (option, value, mention) in [
        ("--field", "name", "FIELD=PATH"),
        ("--field", "city=town", "record.merge"),
        ("--field", "name=", "blank"),
        ("--observed-at", "2023-05-01", "record.timezone"),
        ("--observed-at", "yesterday", "--observed-at"),
        ("--rate", "0", "--rate"),
        ("--split", "", "--split"),
        ("--root", "", "--root"),
    ] {
        assert_mentions(&dry_run("", &[option, value]).exits(2).stderr, &[mention]);
    }
}

#[test]
fn split_cuts_only_the_text_of_list_fields() {
    let record = json!({"name": "a, b", "x": {"short": "c; d,"}, "source": ["e,f"], "city": "g,h"});
    let options = ["--split", ",;", "--field", "abbs=x.short"];
    let output = dry_run_with(
        &[("record.merge.city", "newest")],
        record.to_string(),
        &options,
    );
    let expected = json!({"name": "a, b", "abbs": ["c", "d"], "source": ["e,f"], "city": "g,h"});
    assert_eq!(output.exits(0).rows(), [expected]);
}

#[test]
fn split_leaves_a_mark_for_no_value_whole() {
    let settings = "[record]\nabsent = ['N/A', 'none, yet']";
    let table = "name,abbs\na,N/A\nb,x/y\nc,\"none, yet\"";
    let output = dry_run_under(settings, table, &["--split", "/,"]).exits(0);
    let b = json!({"name": "b", "abbs": ["x", "y"]});
    assert_eq!(
        output.rows(),
        [json!({"name": "a"}), b, json!({"name": "c"})]
    );
    assert_eq!(output.stderr, "");
}

#[test]
fn observed_at_stamps_only_what_has_no_stamp() {
    let table = "name,abbs,observed_at,abbs_observed_at\n\
        a,x,,\n\
        b,x,2020-01-01T00:00:00Z,\n\
        c,x,,2021-01-01T00:00:00Z";
    let rows = dry_run(table, &["--observed-at", "2023-01-01T00:00:00Z"])
        .exits(0)
        .rows();
    let years = rows
        .iter()
        .map(|row| &row["observed_at"].as_str().unwrap()[..4]);
    assert_eq!(years.collect::<Vec<_>>(), ["2023", "2020", "2021"]);
}
