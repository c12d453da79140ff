//! Turns files into messages.

use std::io::Read;

use anyhow::{anyhow, ensure};
use encoding_rs::Encoding;
use itertools::Itertools;
use mongodb::bson::DateTime;

use crate::input::file::{self, Column, Role, Row, advice};
use crate::input::{Decoder, Envelope, Json, Mapping, fields};
use crate::record::{Record, Rejection, text};
use crate::setting_types::FieldPaths;

/// How the user wants the files read.
pub struct Choices {
    /// Fields with their paths. Of several for one field, the first that is present wins.
    pub fields: Vec<(String, String)>,
    pub root: Option<String>,
    pub sheet: Option<String>,
    pub separators: Vec<char>,
    pub sources: Vec<String>,
    pub observed_at: Option<String>,
    pub encoding: Option<&'static Encoding>,
}

pub struct EncodedRecord {
    pub record: Record,
    pub body: Vec<u8>,
    /// Whether `body` uses the stored field names, because the configured mapping cannot express
    /// every record.
    pub is_canonical: bool,
}

#[derive(Clone, Copy, Default)]
pub struct Faults {
    pub bad_rows: u64,
    pub bad_files: u64,
}

/// Reads files into messages, and decodes each as a worker would before passing it on.
///
/// A bad row is reported and skipped. It does not promise that MongoDB will accept a record.
pub struct Reader {
    choices: Choices,
    /// Where the fields are in the files.
    mapping: Mapping,
    columns: Vec<Column>,
    default_stamp: Option<DateTime>,
    /// The workers' decoder, used to validate each message before it is published.
    worker: Decoder,
    is_canonical: bool,
}

/// What one file has shown so far.
#[derive(Default)]
struct Seen {
    rows: u64,
    blocked: u64,
    /// The indexes of the columns already warned about, so that each gets one warning.
    advised: Vec<usize>,
    /// Advice to show if the first row is the only one, since it may be a wrapper around records.
    envelope_advice: Option<String>,
}

impl Reader {
    /// Fails only if `choices` are invalid, so the caller can report a usage error.
    pub fn new(choices: Choices, mut worker: Decoder) -> anyhow::Result<Self> {
        let rules = &worker.rules;
        let chosen = choices.fields.iter().map(|(field, _)| field.as_str());
        let chosen = chosen.unique().collect_vec();
        let with_paths = |field: &&str| {
            let ours = choices.fields.iter().filter(|(theirs, _)| theirs == field);
            (
                (*field).into(),
                ours.map(|(_, path)| path.clone()).collect(),
            )
        };
        let paths = FieldPaths(chosen.iter().map(with_paths).collect());
        let mut mapping = (worker.mapping.clone()).with(&paths, rules, "the options")?;
        let sources = choices.sources.iter();
        mapping.sources = sources.map(|site| text::clean(site).into()).collect();
        ensure!(
            !mapping.sources.iter().any(String::is_empty),
            "--source cannot be blank"
        );
        let stamp = |time: &str| {
            fields::stamp("--observed-at", &Json::String(time.into()), rules)
                .map_err(|bad| anyhow!(bad.detail))
        };
        let default_stamp = choices.observed_at.as_deref().map(stamp).transpose()?;

        let is_canonical = !worker.mapping.only_renames(rules);
        if is_canonical {
            worker.mapping = Mapping::identity(rules);
        }
        Ok(Self {
            columns: file::columns(rules, &mapping, &chosen),
            default_stamp: default_stamp.filter(|_| rules.reads_observed_at()),
            choices,
            mapping,
            worker,
            is_canonical,
        })
    }

    /// Reports and counts bad rows and a bad file. Only an error of `sink` is returned.
    pub fn read(
        &self,
        input: impl Read,
        faults: &mut Faults,
        remark: &dyn Fn(String),
        sink: &mut dyn FnMut(EncodedRecord) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let options = file::Options {
            columns: &self.columns,
            root: self.choices.root.as_deref(),
            sheet: self.choices.sheet.as_deref(),
            encoding: self.choices.encoding,
            fallback_encoding: self.worker.rules.fallback_encoding,
            max_row_bytes: self.worker.max_bytes,
            remark,
        };
        let mut seen = Seen::default();
        let failure = match file::objects(input, &options) {
            Err(error) => Some(error),
            Ok(mut rows) => loop {
                let row = match rows.next().transpose() {
                    Ok(Some(row)) => row,
                    end => break end.err().map(Into::into),
                };
                let line = row.line;
                match self.read_row(row, &mut seen, remark) {
                    Ok(messages) if messages.is_empty() => seen.blocked += 1,
                    Ok(messages) => messages.into_iter().try_for_each(&mut *sink)?,
                    Err(rejection) => {
                        remark(format!("line {line}: {rejection}"));
                        faults.bad_rows += 1;
                    }
                }
            },
        };
        if let Some(advice) = seen.envelope_advice.filter(|_| seen.rows == 1) {
            remark(format!("the whole file is read as one record; {advice}"));
        }
        if seen.blocked > 0 {
            remark(format!(
                "rows left out, because the corrections block their names: {}",
                seen.blocked
            ));
        }
        if let Some(error) = failure {
            remark(format!("{error:#}"));
            faults.bad_files += 1;
        } else if seen.rows == 0 {
            remark("holds no records".into());
        }
        Ok(())
    }

    fn read_row(
        &self,
        row: Row<serde_json::Value>,
        seen: &mut Seen,
        remark: &dyn Fn(String),
    ) -> Result<Vec<EncodedRecord>, Rejection> {
        seen.rows += 1;
        let mut value = row.content?;
        file::unwrap_numbers(&mut value);
        let mut object = Json::from(value);
        if !self.choices.separators.is_empty() {
            object = file::split_lists(object, &self.columns, &self.choices.separators)?;
        }
        for (place, column) in self.columns.iter().enumerate() {
            if !seen.advised.contains(&place)
                && let Some(advice) = advice::on_text(&object, column)
            {
                remark(format!("line {}: {advice}", row.line));
                seen.advised.push(place);
            }
        }
        let rules = &self.worker.rules;
        let records = file::records(&object, rules, &self.mapping, self.default_stamp);
        let records = records.map_err(|bad| match self.shape_advice(&object) {
            Some(advice) => bad.reason.because(format!("{}; {advice}", bad.detail)),
            None => bad,
        })?;
        if seen.rows == 1 {
            seen.envelope_advice = self.shape_advice(&object);
        }
        records.into_iter().map(|r| self.message(r)).collect()
    }

    fn shape_advice(&self, object: &Json) -> Option<String> {
        let name = self.columns.iter().find(|c| c.role == Role::Name)?;
        advice::on_shape(object, &name.titles).filter(|_| self.choices.root.is_none())
    }

    /// Encodes the record, and fails if a worker would reject the body.
    fn message(&self, record: Record) -> Result<EncodedRecord, Rejection> {
        let body = self.worker.mapping.to_json(&record).to_string();
        (self.worker).decode(body.as_bytes(), Envelope::default(), |_| ())?;
        Ok(EncodedRecord {
            record,
            body: body.into_bytes(),
            is_canonical: self.is_canonical,
        })
    }
}
