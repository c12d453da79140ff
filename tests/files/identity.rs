//! Codes, lists and days as sites write them.

use serde_json::json;

use crate::support::{assert_mentions, dry_run_under};

#[test]
fn extract_gives_one_code_for_each_way_to_write_it() {
    let settings = r"record.merge.code = { rule = 'newest', extract = '^(?:s[hz]\.)?([0-9]{6})' }";
    let output = dry_run_under(
        settings,
        "name,code\na,000002.SZ\nb, sz.000002\nc,none\n",
        &[],
    )
    .exits(1);
    assert_eq!(
        output.rows(),
        ["a", "b"].map(|name| json!({"name": name, "code": "000002"}))
    );
    assert_mentions(&output.stderr, &["line 4", "extract"]);
}

#[test]
fn a_setting_that_cannot_work_names_its_field() {
    for settings in [
        "record.merge.code = { rule = 'newest', extract = '(' }",
        "record.merge.code = { rule = 'newest', extract = '[0-9]+' }",
        "record.merge.code = { rule = 'newest', split = ';' }",
        "record.identifiers = ['code']",
    ] {
        assert_mentions(
            &dry_run_under(settings, "name\na", &[]).exits(2).stderr,
            &["code"],
        );
    }
}

#[test]
fn a_union_reads_all_its_columns_and_splits_each() {
    let settings =
        "[record]\nmerge.phones = { rule = 'union', split = ';' }\nfields.phones = ['tel', 'fax']";
    let output = dry_run_under(settings, "name,tel,fax\na,1,2; 3;1\nb,N/A,4\n", &[]).exits(0);
    let expected = [
        json!({"name": "a", "phones": ["1", "2", "3"]}),
        json!({"name": "b", "phones": ["4"]}),
    ];
    assert_eq!(output.rows(), expected);
}

#[test]
fn a_day_is_the_one_that_is_written_in_any_zone() {
    let settings = "[record]\ntimezone = 'Asia/Shanghai'\ndate_formats = ['%Y%m%d']\nmerge.listed = { rule = 'min', type = 'day' }";
    for written in [
        json!("1991-04-03"),
        json!("1991/4/3 00:30"),
        json!("1991-04-03T01:00:00+08:00"),
        json!("1991-04-03T23:00:00Z"),
        json!(19910403),
        json!({"$date": "1991-04-03T23:59:00-05:00"}),
    ] {
        let file = json!({"name": "a", "listed": written}).to_string();
        let rows = dry_run_under(settings, file, &[]).exits(0).rows();
        assert_eq!(rows[0]["listed"], "1991-04-03T00:00:00Z", "{written}");
    }
}

#[test]
fn the_key_under_a_star_is_a_field() {
    let file =
        json!({"site": "s", "list": {"000002": {"name": "a"}, "7\"": [{"name": "b"}]}}).to_string();
    for more in [&[][..], &["--field", "source=@body.site"]] {
        let options = [&["--root", "list.*", "--field", "code=@key"], more].concat();
        let rows = dry_run_under("record.merge.code = 'newest'", &file, &options)
            .exits(0)
            .rows();
        assert_eq!([&rows[0]["code"], &rows[1]["code"]], ["000002", "7\""]);
    }
}

#[test]
fn a_table_needs_a_name_or_an_identifier() {
    let settings = "[record]\nidentifiers = ['code']\nmerge.code = 'newest'";
    let output = dry_run_under(settings, "code,abbs\n000002,A\n", &[]).exits(0);
    assert_eq!(output.rows(), [json!({"abbs": ["A"], "code": "000002"})]);
    dry_run_under(settings, "title,abbs\na,A\n", &[]).is_refused("no column is called");
}
