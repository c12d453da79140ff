use std::io::{Cursor, Write};

use serde_json::json;
use zip::write::{SimpleFileOptions, ZipWriter};

use crate::support::{assert_mentions, dry_run, dry_run_under, dry_run_with, fixture};

#[test]
fn cells_keep_their_meaning_in_both_formats() {
    let settings = [
        ("record.merge.listed.rule", "min"),
        ("record.merge.listed.type", "date"),
        ("record.timezone", "Asia/Shanghai"),
    ];
    let expected = [
        json!({"name": "Example One Ltd", "abbs": ["000001"], "listed": "2023-04-30T16:00:00Z"}),
        json!({"name": "Example Two Ltd", "abbs": ["360"], "listed": "2023-05-01T02:30:00Z"}),
    ];
    for file in ["sheets.xlsx", "sheets.xls"] {
        let by_default = dry_run_with(&settings, fixture(file), &[]).exits(1);
        assert!(!by_default.stderr.contains("#N/A"), "{by_default:?}");
        let settings = [&settings[..], &[("record.absent", "[]")]].concat();
        let output = dry_run_with(&settings, fixture(file), &[]).exits(1);
        assert_eq!(output.rows(), expected);
        assert_mentions(
            &output.stderr,
            &[
                "\"Listed\" is read",
                "line 7",
                "#N/A",
                "line 8",
                "15 digits",
            ],
        );
        let other = dry_run(fixture(file), &["--sheet", "other"]).exits(0);
        assert_eq!(other.names()[0], "Example Five Ltd");
        dry_run(fixture(file), &["--sheet", "x"]).is_refused("\"Listed\", \"Other\"");
    }
    dry_run(fixture("sheets.xlsx"), &["--sheet", "Formulas"]).is_refused("no saved result");
}

#[test]
fn a_far_cell_is_read_or_refused_without_filling_the_space_before_it() {
    let output = dry_run(fixture("sheets.xlsx"), &["--sheet", "Other"]).exits(0);
    assert_eq!(output.names(), ["Example Five Ltd", "Example Far Ltd"]);
    dry_run(fixture("far-cell.xls"), &[]).is_refused("4000000 cells");
}

#[test]
fn numbers_and_dates_in_cells_do_not_depend_on_how_text_is_read() {
    let settings = "[record]\nthousands_separator = '.'\ndate_formats = ['%Y-%d-%m']\n\
        merge.capital = { rule = 'max', type = 'number' }\n\
        merge.listed = { rule = 'min', type = 'date' }";
    for file in ["typed.xlsx", "typed.ods"] {
        let rows = dry_run_under(settings, fixture(file), &[]).exits(0).rows();
        let values: Vec<_> = rows
            .iter()
            .map(|r| json!([r["capital"], r["listed"]]))
            .collect();
        let day = "2023-05-01T00:00:00Z";
        assert_eq!(values, [json!([1.234, day]), json!([1234, day])]);
    }
}

#[test]
fn a_placeholder_is_refused_and_merged_and_hidden_cells_are_read_as_saved() {
    let sheet = |name| dry_run(fixture("typed.xlsx"), &["--sheet", name]);
    assert_mentions(
        &sheet("Placeholder").exits(1).stderr,
        &["line 2", "`name`", "placeholder"],
    );
    let expected = [
        json!({"name": "Example One Ltd", "abbs": ["One"]}),
        json!({"name": "Example Hidden Ltd"}),
    ];
    assert_eq!(sheet("Merged").exits(0).rows(), expected);
}

#[test]
fn cells_are_read_as_a_spreadsheet_shows_them() {
    let settings = "[record]\ntimezone = 'UTC'\nmerge.shown = 'newest'";
    let expected = [
        json!("500"),
        json!("20230501"),
        json!("2023-05-01T10:30:00.250"),
        json!("1886-05-08"),
        json!("1900-02-01"),
        json!("top"),
        json!(null),
    ];
    for file in ["formats.xlsx", "formats.xls"] {
        let rows = dry_run_under(settings, fixture(file), &[]).exits(0).rows();
        let shown: Vec<_> = rows.iter().map(|row| row["shown"].clone()).collect();
        assert_eq!(shown, expected, "{file}");
    }
}

fn archive_of(files: &[(&str, &[u8])]) -> Vec<u8> {
    let mut archive = ZipWriter::new(Cursor::new(Vec::new()));
    let options = SimpleFileOptions::default().compression_method(zip::CompressionMethod::Stored);
    for (name, content) in files {
        archive.start_file(name, options).unwrap();
        archive.write_all(content).unwrap();
    }
    archive.finish().unwrap().into_inner()
}

fn archive(name: &str, size: usize) -> Vec<u8> {
    archive_of(&[(name, &vec![b' '; size])])
}

#[test]
fn an_archive_of_one_file_is_that_file() {
    let table = &b"name\nExample One Ltd\nExample Two Ltd"[..];
    for content in [table, &fixture("list.xlsx")] {
        let zip = archive_of(&[
            ("d/", b""),
            ("d/list", content),
            ("__MACOSX/d/._list", b"x"),
        ]);
        assert_eq!(
            dry_run(zip, &[]).exits(0).names(),
            ["Example One Ltd", "Example Two Ltd"]
        );
    }
    dry_run(archive_of(&[("a", table), ("b", table)]), &[]).is_refused("2 files");
    let inner = archive_of(&[("a", table)]);
    dry_run(archive_of(&[("a.zip", &inner)]), &[]).is_refused("unpack it");
}

#[test]
#[cfg(target_os = "linux")]
fn a_small_workbook_that_would_fill_the_memory_is_refused() {
    let content = format!(
        "<table:table table:name='a'><table:table-row table:number-rows-repeated='1000'>\
        <table:table-cell table:number-columns-repeated='10' office:string-value='{}'/>\
        </table:table-row></table:table>",
        "x".repeat(22_000)
    );
    let workbook = archive_of(&[
        (
            "mimetype",
            b"application/vnd.oasis.opendocument.spreadsheet",
        ),
        ("META-INF/manifest.xml", b""),
        ("content.xml", content.as_bytes()),
    ]);
    dry_run(workbook, &[]).is_refused("MiB of memory");
}

#[test]
fn what_is_too_large_damaged_or_no_workbook_is_refused() {
    dry_run(archive("xl/workbook.xml", 50 << 20), &[]).is_refused("over 50 MiB");
    dry_run(archive("xl/workbook.bin", 1), &[]).is_refused(".xlsb");

    let mut inflating = archive("xl/workbook.xml", 1);
    let directory = inflating.windows(4).position(|mark| mark == b"PK\x01\x02");
    let stated_size = &mut inflating[directory.unwrap() + 24..][..4];
    stated_size.copy_from_slice(&(1_u32 << 30).to_le_bytes());
    dry_run(inflating, &[]).is_refused("unpacks to over 256 MiB");

    for file in ["sheets.xlsx", "sheets.xls"] {
        dry_run(&fixture(file)[..2000], &[]).is_refused("damaged");
    }
}
