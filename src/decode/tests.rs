use std::io::Write;

use flate2::write::{GzEncoder, ZlibEncoder};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use proptest::{collection, sample};
use serde_json::{Value, json};

use super::*;
use crate::merge::RecordSettings;
use crate::tools::publish::file;

fn decoder(settings: Value) -> Decoder {
    let settings: RecordSettings = serde_json::from_value(settings).unwrap();
    let (fields, rules) = (settings.fields.clone(), settings.validate().unwrap());
    let mapping = Mapping::identity(&rules).with(&fields, &rules, "fields");
    Decoder::new(rules, mapping.unwrap(), 100_000)
}

impl Decoder {
    fn read(&self, body: &[u8], labels: Labels) -> Result<Decoded, Rejection> {
        let envelope = Envelope {
            labels,
            ..Envelope::default()
        };
        self.decode(body, envelope, |_| ())
    }
}

fn decode(body: impl AsRef<[u8]>) -> Result<Decoded, Rejection> {
    decoder(json!({"extra": false, "merge": {"extra": "newest"}}))
        .read(body.as_ref(), Labels::default())
}

fn compress(bytes: Vec<u8>, how: u8) -> Vec<u8> {
    let mut output = Vec::new();
    match how {
        0 => output.write_all(&bytes),
        1 => GzEncoder::new(&mut output, Default::default()).write_all(&bytes),
        _ => ZlibEncoder::new(&mut output, Default::default()).write_all(&bytes),
    }
    .unwrap();
    output
}

#[test]
fn times_are_read_to_the_millisecond() {
    let millis = |time: Value, zone: &str| {
        let body = json!({"name": "a", "observed_at": time}).to_string();
        let decoded = decoder(json!({"timezone": zone})).read(body.as_bytes(), Labels::default());
        decoded.map(|decoded| decoded.records[0].observed_at.unwrap().timestamp_millis())
    };
    for time in [
        json!("2023-11-14T22:13:20.1239Z"),
        json!("2023-11-15 06:13:20.123+08:00"),
        json!("2023-11-15T06:13:20.123"),
        json!({"$date": "2023-11-14T22:13:20.123Z"}),
        json!({"$date": {"$numberLong": "1700000000123"}}),
        json!({"$date": 1_700_000_000_123_i64}),
        json!(1_700_000_000.123),
        json!(1_700_000_000_123_i64),
        json!("1700000000123"),
    ] {
        assert_eq!(
            millis(time.clone(), "Asia/Shanghai"),
            Ok(1_700_000_000_123),
            "{time}"
        );
    }
    assert_eq!(millis(json!(100_000_000_000_i64), ""), Ok(100_000_000_000));
    assert_eq!(millis(json!("1970/1/1 0:01"), "UTC"), Ok(60_000));
    for (time, mention) in [
        (json!("2023-11-15T06:13:20"), "record.timezone"),
        (json!("20231115"), "record.timezone"),
        (json!(20_261_229), "record.date_formats"),
        (json!("01/02/2023"), "RFC 3339"),
        (json!(99_999_999_999_i64), "ahead"),
        (json!(-1e300), "RFC 3339"),
        (json!(true), "RFC 3339"),
    ] {
        assert!(
            millis(time.clone(), "")
                .unwrap_err()
                .detail
                .contains(mention),
            "{time}"
        );
    }
}

#[test]
fn limits_and_wrong_types_have_their_reasons() {
    let with =
        |field: &str, value: Value| json!({"name": "a", field: value}).to_string().into_bytes();
    let deep = (0..40).fold(json!(1), |inner, _| json!([inner]));
    for (body, reason) in [
        (vec![b' '; 100_001], Reason::TooLarge),
        (compress(vec![b' '; 100_001], 2), Reason::TooLarge),
        (with("source", json!(vec![1; 10_001])), Reason::TooLarge),
        (with("name", json!("x".repeat(1025))), Reason::TooLarge),
        (vec![b'['; 100_000], Reason::Malformed),
        (
            compress(with("name", json!("a")), 1)[..20].to_vec(),
            Reason::Malformed,
        ),
        (with("name", json!("a\0b")), Reason::Invalid),
        (with("name", json!(360)), Reason::Invalid),
        (with("name", json!(["a", "b"])), Reason::Invalid),
        (with("abbs", json!([1.5])), Reason::Invalid),
        (with("extra", deep), Reason::Invalid),
        (with("extra", json!({"a\0": 1})), Reason::Invalid),
    ] {
        assert_eq!(decode(&body).unwrap_err().reason, reason);
    }
    assert!(decode(with("name", json!("x".repeat(1024)))).is_ok());
    assert!(decode(with("source", json!(vec![1; 10_000]))).is_ok());
}

#[test]
fn empty_values_are_absent_but_an_empty_list_is_not() {
    let abbs = |value| {
        decode(format!(r#"{{"name": "NaN", "abbs": {value}}}"#))
            .unwrap()
            .records
            .remove(0)
    };
    for absent in ["null", "NaN", r#"" ""#, r#"[null, NaN, ""]"#] {
        assert_eq!(
            (abbs(absent).key, abbs(absent).updates),
            (["NaN".into()].into(), Vec::new())
        );
    }
    assert_eq!(abbs("[]").updates[0].value, mongodb::bson::rawbson!([]));
}

#[test]
fn the_fallback_covers_only_what_is_not_utf8() {
    let (decoder, text) = (
        decoder(json!({"fallback_encoding": "gb18030"})),
        r#"{"name": "万科"}"#,
    );
    for body in [text.as_bytes(), &encoding_rs::GB18030.encode(text).0] {
        assert_eq!(decoder.read(body, Labels::default()), decode(text));
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        cases: 500,
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn no_bytes_make_a_reader_panic(
        pieces in collection::vec(prop_oneof![
            1 => collection::vec(any::<u8>(), 0..4),
            9 => sample::select(vec![
                "{", "}", "[", "]", "\"", "'", "\\", ":", ",", "\n", "\r", "\t", "NaN", "万", "\u{feff}", "1e999",
                "name,abbs\n", "{\"name\":\"a\",", "\"observed_at\":", "\"extra\":", "x\u{9c}",
            ]).prop_map(Vec::from),
        ], 0..24),
        compression in 0..3u8,
    ) {
        let bytes = compress(pieces.concat(), compression);
        let decoder = decoder(json!({"extra": false, "merge": {"extra": "newest"}}));
        if let Err(rejection) = decoder.read(&bytes, Labels::default()) {
            prop_assert!(!rejection.detail.is_empty());
        }
        let options = file::Options {
            columns: &file::columns(&decoder.rules, &decoder.mapping, &[]),
            is_absent: &|_| false,
            root: (compression == 1).then_some("*.extra"),
            sheet: None,
            encoding: None,
            max_row_bytes: 20,
            remark: &drop,
        };
        if let Ok(rows) = file::objects(bytes.as_slice(), &options) {
            prop_assert!(rows.take(1000).count() < 1000, "the reader does not end");
        }
    }

    #[test]
    fn every_accepted_form_equals_its_clean_form(
        name in "[a-z万科é$.\"\\\\]{1,6}",
        entry in 0..1000u32,
        (padded, wrapped, scalar, array, twice, bom, nan) in any::<(bool, bool, bool, bool, bool, bool, bool)>(),
        charset in sample::select(vec!["utf-8", "GB18030", "utf-16"]),
        (in_type, compression) in (any::<bool>(), 0..3u8),
    ) {
        let clean = json!({"name": name, "abbs": [entry.to_string()]}).to_string();

        let name = if padded { format!("\u{3000}{}\u{200b}\n", name.replace('é', "e\u{301}")) } else { name };
        let name = if wrapped { json!([name]) } else { json!(name) };
        let abbs = if scalar { json!(entry) } else { json!([entry, " ", format!(" {entry}"), null]) };
        let source = if nan { "NaN" } else { "[\"\"]" };
        let mut text = format!(r#"{{"name": {name}, "abbs": {abbs}, "source": {source}}}"#);
        if array { text = format!("[{text}]") }
        if twice { text = json!(text).to_string() }
        if bom { text.insert(0, '\u{feff}') }
        let bytes = match charset {
            "utf-16" => text.encode_utf16().flat_map(u16::to_be_bytes).collect(),
            _ => super::charset(charset).unwrap().encode(&text).0.into_owned(),
        };
        let content_type = format!("text/json; Charset=\"{charset}\"");
        let labels = Labels {
            content_type: in_type.then_some(&content_type),
            content_encoding: Some(if in_type { "gzip" } else { charset }),
        };
        let decoded = decoder(json!({})).read(&compress(bytes, compression), labels);
        prop_assert_eq!(decoded, Ok(decode(clean).unwrap()));
    }
}

#[test]
fn a_record_that_fails_its_second_reading_says_so() {
    let decoder = decoder(json!({"fields": {"observed_at": "@timestamp"}}));
    let body = decoder
        .parse(br#"[{"name": "a"}, {"name": "b"}]"#, Labels::default(), 100)
        .unwrap();
    // As after the clock has stepped back.
    let in_the_future = Envelope {
        metadata: &|_| Some(json!("2999-01-01T00:00:00Z").into()),
        ..Envelope::default()
    };
    let again: Vec<_> = decoder.records_from(1, &body, in_the_future).collect();
    assert!(
        matches!(&again[..], [Err(why)] if why.detail.contains("index 1")),
        "{again:?}"
    );
}

#[test]
fn the_lookups_of_a_record_count_towards_its_weight() {
    let body = json!({"name": "a", "code": Vec::from_iter(0..1000)}).to_string();
    let weight = |identifiers: Value| {
        let decoder = decoder(json!({"identifiers": identifiers, "merge": {"code": "union"}}));
        let decoded = decoder.read(body.as_bytes(), Labels::default()).unwrap();
        decoded.records[0].weight()
    };
    assert!(weight(json!(["code"])) > weight(json!([])) + 400_000);
}
