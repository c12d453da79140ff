//! Headers, and lists in cells.

use serde_json::json;

use crate::support::{assert_mentions, dry_run, dry_run_with};

#[test]
fn a_row_of_data_is_not_taken_for_the_header() {
    let numbered = ["--field", "name=0"];
    assert_eq!(
        dry_run(",0\n0,a\n1,b", &numbered).exits(0).names(),
        ["a", "b"]
    );
    assert_eq!(
        dry_run("Title\n0,1\na,0\nb,1", &numbered).exits(0).names(),
        ["a", "b"]
    );
    dry_run(",company\n0,a\n1,b", &numbered).is_refused("\"company\"");
    assert_eq!(dry_run(",name,kind\n0,a,name", &[]).exits(0).names(), ["a"]);
}

#[test]
fn numbered_columns_are_one_list() {
    for (table, source) in [
        (
            "name,source[10],source[2],source[0]\na,z,y,x",
            json!(["x", "y", "z"]),
        ),
        ("name[0],source.0,source.1\na,,y", json!(["y"])),
        ("name,source,source[0]\na,x,", json!(["x"])),
        ("name,source,source.1\na,x,y", json!(["x"])),
    ] {
        assert_eq!(
            dry_run(table, &[]).exits(0).rows(),
            [json!({"name": "a", "source": source})]
        );
    }
    let output = dry_run("name,source.url\na,x", &[]).exits(0);
    assert_mentions(&output.stderr, &["not read: \"source.url\""]);
}

#[test]
fn a_printed_collection_is_never_stored_as_one_text() {
    let quoted = [
        "{'a', 'b'}",
        "('a',)",
        "(u'a', u'b')",
        "['a' 'b']",
        "[np.str_('a')]",
        "array(['a'], dtype=object)",
    ];
    for cell in quoted {
        dry_run(format!("name\tabbs\n{cell}\tx"), &[]).is_refused("JSON list");
    }
    for cell in quoted
        .into_iter()
        .chain(["set()", "{a,b}", "[a, b]", "System.Object[]"])
    {
        dry_run(format!("name\tabbs\na\t{cell}"), &[]).is_refused("JSON list");
    }
    for cell in [
        "[ST]",
        "(\"Acme\")",
        "Acme ('A', 'B')",
        "(a)",
        "o'neil (uk)",
    ] {
        let output = dry_run(format!("name\tabbs\n{cell}\t{cell}"), &[]).exits(0);
        assert_eq!(output.rows(), [json!({"name": cell, "abbs": [cell]})]);
    }
}

#[test]
fn a_formula_that_only_guards_zeros_is_its_text() {
    let output = dry_run("name,abbs\na,=\"000001\"", &[]).exits(0);
    assert_eq!(output.rows()[0]["abbs"], json!(["000001"]));
}

#[test]
fn braces_in_the_first_column_do_not_make_it_json() {
    assert_eq!(
        dry_run("id,name\n{0A-1},a\n{0A-2},b", &[]).exits(0).names(),
        ["a", "b"]
    );
}

#[test]
fn a_total_in_the_last_row_is_no_company() {
    let output = dry_run("name,staff\nTotal,1\na,2\n合 计：,3\n,\n", &[]).exits(1);
    assert_eq!(output.names(), ["Total", "a"]);
    assert_mentions(&output.stderr, &["line 4", "a total"]);
}

#[test]
fn a_point_that_may_separate_thousands_is_invalid() {
    let settings = [
        ("record.merge.staff.rule", "max"),
        ("record.merge.staff.type", "number"),
    ];
    let table = "name;staff\na;1.25\nb;-1.200\nc;0.125\nd;1234.567";
    let output = dry_run_with(&settings, table, &[]).exits(1);
    assert_eq!(output.names(), ["a", "c", "d"]);
    assert_mentions(&output.stderr, &["line 3", "thousands_separator"]);
}
