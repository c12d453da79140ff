//! Values as sites write them: marks for no value, dates, numbers, patterns, paths and corrections.

use serde_json::{Value, json};

use crate::support::{Output, assert_mentions, dry_run, dry_run_under, dry_run_with};

const DATE: &str = "merge.v = { rule = 'newest', type = 'date' }";
const NUMBER: &str = "merge.v = { rule = 'newest', type = 'number' }";

/// A record for each value of the field `v`, under these `record.*` settings.
fn read(settings: &str, values: impl IntoIterator<Item = Value>) -> Output {
    let line = |value| format!("{}\n", json!({"name": "a", "v": value}));
    let lines: String = values.into_iter().map(line).collect();
    dry_run_under(&format!("[record]\n{settings}"), lines, &[])
}

/// Each pair is what is sent and what is stored, with null for nothing.
#[track_caller]
fn assert_read(settings: &str, pairs: Value) -> Output {
    let pairs = pairs.as_array().unwrap();
    let output = read(settings, pairs.iter().map(|pair| pair[0].clone())).exits(0);
    let rows = output.rows();
    assert_eq!(rows.len(), pairs.len());
    for (row, pair) in rows.iter().zip(pairs) {
        assert_eq!(row["v"], pair[1], "{}", pair[0]);
    }
    output
}

/// Each pair is what is sent and a word of its error.
#[track_caller]
fn assert_invalid(settings: &str, pairs: Value) {
    let pairs = pairs.as_array().unwrap();
    let output = read(settings, pairs.iter().map(|pair| pair[0].clone()));
    output.is_refused("");
    assert_eq!(output.stderr.lines().count(), pairs.len(), "{output:?}");
    for (line, pair) in output.stderr.lines().zip(pairs) {
        assert_mentions(line, &["`v`", pair[1].as_str().unwrap()]);
    }
}

#[test]
fn every_unambiguous_date_is_read_with_no_setting() {
    let days = [
        "2008-10-6",
        "2008/10/06",
        "2008.10.06",
        "2008. 10. 6.",
        "20081006",
        "2008年10月6日",
        "2008 年 10 月 6 日",
        "２００８／１０／０６",
        "06-OCT-2008",
        "6 October 2008",
        "Oct 6, 2008",
        "October 6 2008",
        "Oct. 6, 2008",
        "Monday, October 6, 2008",
        "06Oct2008",
        "2008-10-06 UTC",
        "Mon, 06 Oct 2008 00:00:00 GMT",
        "2008-10-06 8:00:00 +0800",
        "2008/10/06 08:00+08:00",
        "2008-10-06 08:00:00 GMT+08",
        "Oct 5, 2008 7:00 PM -0500",
        "2008-10-06 00:00:00.000 UTC",
        "1223251200",
        "1223251200000",
    ];
    let pairs = days.map(|day| json!([day, "2008-10-06T00:00:00Z"]));
    assert_read(DATE, json!(pairs));
    assert_read(
        &format!("timezone = 'Asia/Shanghai'\n{DATE}"),
        json!([
            ["2023-05-01 9:05:00", "2023-05-01T01:05:00Z"],
            ["2023年5月1日 9:05", "2023-05-01T01:05:00Z"],
            ["Mon May  1 09:05:00 2023", "2023-05-01T01:05:00Z"],
            ["9999-12-31", "9999-12-30T16:00:00Z"],
            ["9999-12-31T23:59:59-05:00", "9999-12-31T23:59:59.999Z"],
            [{"$date": {"$numberLong": "253402214400000"}}, "9999-12-31T00:00:00Z"],
            [-18_489_600, "1969-06-01T00:00:00Z"],
            ["-18489600000", "1969-06-01T00:00:00Z"],
            [1_000_000, "1970-01-12T13:46:40Z"],
            [10_000_000_000_i64, "2286-11-20T17:46:40Z"],
            [10_000_000_001_i64, "1970-04-26T17:46:40.001Z"],
            ["—", null],
            ["0000-00-00 00:00:00", null],
            [[""], null],
        ]),
    );
}

#[test]
fn a_date_that_could_mean_something_else_is_invalid() {
    assert_invalid(
        DATE,
        json!([
            ["01/02/2024", "record.date_formats"],
            ["25/12/2023", "record.date_formats"],
            ["01.02.03", "record.date_formats"],
            ["06-OCT-08", "record.date_formats"],
            ["Oct 2008", "record.date_formats"],
            ["2023-05", "record.date_formats"],
            ["2023-05-01-12", "record.date_formats"],
            ["2023-02-30", "record.date_formats"],
            ["Tue, 06 Oct 2008 00:00:00 CST", "record.date_formats"],
            ["31122023", "record.date_formats"],
            ["45047", "record.date_formats"],
            ["2023-05-01 9:05:00", "record.timezone"],
            ["None", "record.absent"],
            [999_999, "too small"],
            [-1, "too small"],
            [20_230_501, "%Y%m%d"],
            [20_230_501.0, "%Y%m%d"],
            [202_305_011_200_i64, "%Y%m%d%H%M\""],
            ["20230501120000.0", "%Y%m%d%H%M%S"],
            [1_700_000_000_000_000_i64, "microseconds"],
            ["1700000000000000000", "nanoseconds"],
        ]),
    );
}

#[test]
fn date_formats_come_first_and_apply_once() {
    let formats = "['%d/%m/%Y', '%m/%d/%Y', '%Y%m%d%H%M%S', '%b %d, %y', '%Y-%m-%dT%H:%M:%SZ']";
    let settings = format!("timezone = 'Asia/Shanghai'\ndate_formats = {formats}\n{DATE}");
    assert_read(
        &settings,
        json!([
            ["25/12/2023", "2023-12-24T16:00:00Z"],
            ["02/02/2024", "2024-02-01T16:00:00Z"],
            ["Oct 6, 08", "2008-10-05T16:00:00Z"],
            [20_230_501_120_000_i64, "2023-05-01T04:00:00Z"],
            ["1701011200123", "2023-11-26T15:06:40.123Z"],
            ["2023-05-01T12:00:00Z", "2023-05-01T12:00:00Z"],
            [{"$date": "2023-05-01T12:00:00Z"}, "2023-05-01T12:00:00Z"],
        ]),
    );
    assert_invalid(
        &settings,
        json!([["01/02/2024", "differently"], ["25/12/23", "must be"]]),
    );

    let variables = [("record.date_formats", r#"["%b %d, %y %z"]"#)];
    let output = dry_run_with(&variables, "name,observed_at\na,\"Oct 6, 08 +0100\"", &[]);
    assert_eq!(
        output.exits(0).rows()[0]["observed_at"],
        "2008-10-05T23:00:00Z"
    );
}

#[test]
fn numbers_are_read_by_their_separator_or_if_they_have_one_meaning() {
    assert_read(
        NUMBER,
        json!([
            ["528,373,849", 528_373_849], ["-1,200.5", -1200.5], ["1.200.300", 1_200_300],
            ["1.200,5", 1200.5], ["1\u{a0}200", 1200], ["1’200", 1200], ["−１２", -12], ["--", null],
            [{"$numberDecimal": "1.2005E+3"}, 1200.5],
        ]),
    );
    assert_invalid(
        NUMBER,
        json!([
            ["1,000", "thousands_separator"],
            ["12,5", "thousands_separator"],
            ["1,23,456", "a number"],
            ["1,200 300", "a number"],
            ["9.13101E+17", "a number"],
            ["010 000", "a number"],
            ["NaN", "record.absent"],
        ]),
    );
    for (separator, written, other) in [
        (",", "1,200.5", "1.200,5"),
        (".", "1.200,5", "1.5"),
        (" ", "1\u{202f}200.5", "1,200"),
        ("'", "1'200.5", "12'00"),
    ] {
        let settings = format!("thousands_separator = \"{separator}\"\n{NUMBER}");
        assert_read(&settings, json!([[written, 1200.5], [1.234, 1.234]]));
        assert_invalid(&settings, json!([[other, "a number"]]));
    }
}

#[test]
fn a_list_of_nothing_is_absent_under_every_rule_and_others_stay_as_sent() {
    let nothing = json!([
        [" - ", null],
        ["a, b", null],
        [[""], null],
        [[null, "-"], null],
        [[], []]
    ]);
    for (rule, kept) in [
        ("merge.v = 'newest'", json!(["x", "-", "", "x"])),
        ("merge.v = 'first'", json!(["x", "-", "", "x"])),
        ("merge.v = 'union'", json!(["x"])),
    ] {
        let settings = format!("absent = ['-', 'a, b']\n{rule}");
        assert_read(&settings, nothing.clone());
        assert_read(&settings, json!([[["x", "-", " ", "x"], kept]]));
    }
}

#[test]
fn an_absent_mark_is_blank_as_a_key_a_time_and_one_of_several_paths() {
    let settings = "[record]\nabsent = ['-']\non_invalid = 'skip'\nfields.name = ['name', 'title']";
    let table = "name,title,abbs,observed_at\n-,a,,-\n-,-,x,\nb,,,soon";
    let output = dry_run_under(settings, table, &[]).exits(1);
    assert_eq!(output.rows(), [json!({"name": "a"})]);
    assert_mentions(&output.stderr, &["line 3", "record.absent", "line 4"]);
}

#[test]
fn a_skipped_value_costs_only_itself_and_a_field_can_choose_otherwise() {
    let field = r"merge.v = { rule = 'newest', pattern = '^\d+$', on_invalid = 'skip' }";
    let output = assert_read(
        field,
        json!([
            [" 12 ", "12"],
            [12, 12],
            ["x", null],
            [true, null],
            [["1", "x", "", "1"], ["1", "", "1"]],
            [["x", ""], null]
        ]),
    );
    assert_mentions(&output.stderr, &["line 3", "pattern", "skipped: 4"]);
    let strict = format!("on_invalid = 'skip'\n{}", field.replace("skip", "reject"));
    assert_invalid(&strict, json!([["x", "pattern"], [["1", "x"], "pattern"]]));

    let typed = |kind, pattern| {
        format!(
            "merge.v = {{ rule = 'max', type = '{kind}', pattern = '{pattern}', on_invalid = 'skip' }}"
        )
    };
    assert_read(
        &typed("number", r"^\d+$"),
        json!([["1,200,300", 1_200_300], [-1, null]]),
    );
    assert_read(
        &typed("date", r"^20\d\d/"),
        json!([["2023/5/1", "2023-05-01T00:00:00Z"], ["1900/1/1", null]]),
    );
}

#[test]
fn a_bad_setting_exits_2_and_names_itself() {
    for (setting, mention) in [
        (
            "merge.v = { rule = 'first', pattern = '(' }",
            "record.merge.v: pattern",
        ),
        (
            r"merge.v = { rule = 'first', pattern = '(a)\1' }",
            "backreferences",
        ),
        (
            "merge.v = { rule = 'first', on_invalid = 'drop' }",
            "reject or skip",
        ),
        ("on_invalid = 'drop'", "record.on_invalid"),
        ("thousands_separator = '_'", "thousands_separator"),
        ("date_formats = ['%d/%m/%']", "date_formats"),
        ("date_formats = ['%d/%m']", "the year"),
        ("date_formats = ['%F %I:%M']", "%p"),
        ("date_formats = ['%F %Z']", "date_formats"),
    ] {
        assert_mentions(&read(setting, []).exits(2).stderr, &[mention]);
    }
}

#[test]
fn an_integer_is_never_rounded() {
    let long = "20221216699636271792163";
    let lines = format!(
        r#"{{"name": "a {long}", "abbs": [{long}], "v": [1e30, 0.{long}, -9223372036854775808], "w": {long}}}
        {{"name": "b", "v": {{"x": [-{long}]}}}}
        {{"name": {long}}}"#
    );
    let output = dry_run_with(&[("record.merge.v", "newest")], lines, &[]).exits(1);
    let v = json!([1e30, 0.202_212_166_996_362_7, i64::MIN]);
    assert_eq!(
        output.rows(),
        [json!({"name": format!("a {long}"), "abbs": [long], "v": v, "extra": {"w": long}})]
    );
    assert_mentions(
        &output.stderr,
        &["line 2: invalid: `v` holds an integer", "not a number"],
    );
}

#[test]
fn a_star_collects_a_list_and_erases_only_for_a_list_that_was_sent_empty() {
    assert_read(
        "merge.v = 'newest'\nfields.v = 'v.*.n'",
        json!([
            [[{"n": "a"}, {"other": 1}, {"n": ["b", "c"]}], ["a", "b", "c"]],
            [{"x": {"n": "a"}}, ["a"]],
            [[{"other": 1}], null],
            [[{"n": null}], null],
            [{}, null],
            [[], []],
        ]),
    );
}

#[test]
fn body_paths_read_what_is_around_the_records_even_after_them() {
    let page = |site| json!([{"rows": [{"name": "a"}, {"name": "b"}]}, {"site": site}]);
    let options = ["--root", "0.rows", "--field", "source=@body.1.site"];
    for pages in [
        format!("{}\n{}", page("x"), page("y")),
        format!("{:#}\n{:#}", page("x"), page("y")),
    ] {
        let rows = dry_run(&pages, &options).exits(0).rows();
        let sites: Vec<_> = rows.iter().map(|row| &row["source"][0]).collect();
        assert_eq!(sites, ["x", "x", "y", "y"]);
        dry_run_with(&[("worker.max_message_bytes", "40")], pages, &options).is_refused("@body");
    }
}

#[test]
fn an_input_lends_its_mapping_and_a_path_that_matches_nothing_is_named() {
    let settings = "[inputs.site]\nqueue = 'q'\nroot = 'data'\nsource = 's'\n\
        fields = { name = 'title', abbs = 'short', observed_at = 'sent' }";
    let message =
        json!({"sent": 1, "data": {"title": "a", "short": null, "other": "x"}}).to_string();
    let output = dry_run_under(settings, &message, &["--input", "site"]).exits(0);
    assert_eq!(
        output.rows(),
        [json!({"name": "a", "source": ["s"], "extra": {"other": "x"}})]
    );
    assert_eq!(output.stderr.lines().count(), 1);
    assert_mentions(&output.stderr, &["`sent`", "matched nothing", "@body"]);

    let options = ["--input", "site", "--field", "abbs=other", "--source", "t"];
    let rows = dry_run_under(settings, &message, &options).exits(0).rows();
    assert_eq!(
        rows,
        [json!({"name": "a", "abbs": ["x"], "source": ["s", "t"]})]
    );
    let unknown = dry_run_under(settings, &message, &["--input", "x"]).exits(2);
    assert_mentions(&unknown.stderr, &["default, site"]);
}

#[test]
fn corrections_come_before_the_type_and_the_pattern() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let with = |rows: &str, field: &str| {
        std::fs::write(&file, format!("field,from,to\n{rows}")).unwrap();
        format!("corrections_file = {:?}\n{field}", file.path())
    };
    let city = "merge.v = { rule = 'newest', pattern = '^L' }";
    let output = assert_read(
        &with(
            "v,x,y\nv,y,London\nv,404,\nv,gone,404\nv,Leeds, Leeds\n",
            city,
        ),
        json!([
            ["x", "London"],
            [404, null],
            ["gone", null],
            [["x", "Leeds", "y", "404"], ["London", "Leeds", "London"]],
            [["404"], null]
        ]),
    );
    assert_eq!(output.stderr, "");
    assert_read(
        &with("v,1900-01-01,\nv,soon,2030/1/1", DATE),
        json!([["1900/1/1", null], ["soon", "2030-01-01T00:00:00Z"]]),
    );
    let short = read(&with("v,a,\nv,b\n", city), []).exits(2);
    assert_mentions(&short.stderr, &["line 3", "comma"]);
    assert!(!short.stderr.contains("line 2"));
    let failed = read(&with("v,a,#N/A", city), []).exits(2);
    assert_mentions(&failed.stderr, &["line 2", "formula"]);
    assert_mentions(
        &read(&with("v,a,b", DATE), []).exits(2).stderr,
        &["line 2", "`to`"],
    );
}
