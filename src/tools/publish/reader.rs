//! Turns files into messages.

use std::io::Read;

use anyhow::{anyhow, ensure};
use encoding_rs::Encoding;
use indexmap::IndexMap;
use itertools::Itertools;
use mongodb::bson::{DateTime, RawBson};
use serde_json::Value;

use super::remarks::{Remarks, advice_on_shape};
use crate::decode::fields::{self, RecordReader};
use crate::decode::{Dates, Decoder, Envelope, Json, Mapping, is_absent, json, put};
use crate::merge::sources::BY_SOURCE;
use crate::merge::{Field, ID, Reason, Record, Rejection, Rules, Update};
use crate::setting_types::FieldPaths;
use crate::text;
use crate::tools::publish::file::{self, Column, Role, Row};

/// How the user wants the files read.
pub struct Choices {
    /// The mapping of an input, which the other choices override or add to.
    pub base: Mapping,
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
/// A bad row is reported and skipped. MongoDB may still refuse a record that passes here.
pub struct Reader {
    choices: Choices,
    /// Where the fields are in the files.
    mapping: Mapping,
    columns: Vec<Column>,
    default_stamp: Option<DateTime>,
    /// The workers' decoder, used to validate each message before it is published.
    worker: Decoder,
    is_canonical: bool,
    dates: Dates,
}

impl Reader {
    /// Fails only if `choices` are invalid, so the caller can report a usage error.
    pub fn new(choices: Choices, mut worker: Decoder) -> anyhow::Result<Self> {
        let rules = &worker.rules;
        let chosen = choices.fields.iter().map(|(field, _)| field.as_str());
        let chosen = chosen.unique().collect_vec();
        let mut paths = FieldPaths::default();
        for &field in &chosen {
            let given = choices.fields.iter().filter(|(name, _)| name == field);
            let given = given.map(|(_, path)| path.clone());
            paths.0.push((field.into(), given.collect()));
        }
        let mut mapping = choices.base.clone().with(&paths, rules, "the options")?;
        for site in &choices.sources {
            mapping.sources.push(text::clean(site).into());
        }
        mapping.root = choices.root.clone().or(mapping.root);
        ensure!(
            !mapping.sources.iter().any(String::is_empty),
            "--source cannot be blank"
        );
        let stamp = |time: &str| {
            fields::stamp("--observed-at", &Json::String(time.into()), rules)
                .map_err(|bad| anyhow!(bad.detail))
        };
        let default_stamp = choices.observed_at.as_deref().map(stamp).transpose()?;

        let extracts = rules.table.iter().any(|field| field.extract.is_some());
        let is_canonical = extracts || !worker.mapping.only_renames(rules);
        if is_canonical {
            worker.mapping = Mapping::canonical(rules);
        }
        // A worker would apply `date_formats` or a pattern again to a date that is sent as text.
        let has_pattern = |field: &Field| field.value_type.is_some() && field.pattern.is_some();
        let dates = if rules.calendar.has_formats() || rules.table.iter().any(has_pattern) {
            Dates::Wrapped
        } else {
            Dates::Text
        };
        Ok(Self {
            dates,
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
            root: self.mapping.root.as_deref(),
            sheet: self.choices.sheet.as_deref(),
            encoding: self.choices.encoding,
            is_absent: &|text| self.worker.rules.is_absent(text, None),
            max_row_bytes: self.worker.max_bytes,
            remark,
        };
        let (rules, chosen) = (&self.worker.rules, &self.choices.fields);
        let mut remarks = Remarks::new(rules, &self.mapping, chosen, remark);
        let failure = match file::objects(input, &options) {
            Err(error) => Some(error),
            Ok(mut rows) => loop {
                let row = match rows.next().transpose() {
                    Ok(Some(row)) => row,
                    end => break end.err().map(Into::into),
                };
                let line = row.line;
                match self.read_row(row, &mut remarks) {
                    Ok(messages) if messages.is_empty() => remarks.blocked += 1,
                    Ok(messages) => messages.into_iter().try_for_each(&mut *sink)?,
                    Err(rejection) => {
                        remark(format!("line {line}: {rejection}"));
                        faults.bad_rows += 1;
                    }
                }
            },
        };
        remarks.sum_up();
        if let Some(error) = failure {
            remark(format!("{error:#}"));
            faults.bad_files += 1;
        } else if remarks.rows == 0 {
            remark("holds no records".into());
        }
        Ok(())
    }

    fn read_row(
        &self,
        row: Row<Json>,
        remarks: &mut Remarks,
    ) -> Result<Vec<EncodedRecord>, Rejection> {
        remarks.rows += 1;
        let rules = &self.worker.rules;
        let mut object = row.content?;
        unwrap_numbers(&mut object);
        if !self.choices.separators.is_empty() {
            object = file::split_lists(object, &self.columns, &self.choices.separators, rules)?;
        }
        remarks.advise(row.line, &object, &self.columns);
        let mut reader = RecordReader::new(rules, &self.mapping, &|_| None);
        let on_drop = &mut |_: &str| remarks.left_out += u64::from(rules.extra.is_some());
        let records = records(&object, rules, &mut reader, self.default_stamp, on_drop);
        let records = records.map_err(|bad| match self.shape_advice(&object) {
            Some(advice) => bad.reason.because(format!("{}; {advice}", bad.detail)),
            None => bad,
        })?;
        remarks.count(row.line, &reader.tally);
        if remarks.rows == 1 {
            remarks.wrapper_advice = self.shape_advice(&object);
        }
        records.into_iter().map(|r| self.message(r)).collect()
    }

    fn shape_advice(&self, object: &Json) -> Option<String> {
        let name = self.columns.iter().find(|c| c.role == Role::Name)?;
        advice_on_shape(object, &name.titles).filter(|_| self.mapping.root.is_none())
    }

    /// Encodes the record, and fails if a worker would reject the body.
    fn message(&self, record: Record) -> Result<EncodedRecord, Rejection> {
        let named = record.naming_its_sources(&self.worker.rules);
        let mut body = self
            .worker
            .mapping
            .to_json(&named, &self.worker.rules, self.dates);
        // A stamp beside a subfield tells the worker to merge it by itself, and not with its parent.
        for update in record
            .extra
            .iter()
            .filter(|update| update.value != RawBson::Null)
        {
            if let Some(stamp) = update
                .field
                .stamp
                .as_ref()
                .filter(|path| path.names.len() > 2)
            {
                put(&mut body, stamp.as_str(), Value::Null);
            }
        }
        let body = body.to_string();
        let envelope = Envelope::default();
        self.worker.decode(body.as_bytes(), envelope, |_| ())?;
        Ok(EncodedRecord {
            record,
            body: body.into_bytes(),
            is_canonical: self.is_canonical,
        })
    }
}

/// The records in one object, or none if its name is blocked. A document exported from the
/// collection gives one record for each of its stamps, so that publishing it keeps them all.
/// `default_stamp` applies to values that have no stamp.
fn records(
    object: &Json,
    rules: &Rules,
    reader: &mut RecordReader,
    default_stamp: Option<DateTime>,
    on_drop: &mut dyn FnMut(&str),
) -> Result<Vec<Record>, Rejection> {
    let is_by_source = |name: &str| name.split('.').next() == Some(BY_SOURCE.as_str());
    if rules.sources.is_on() && object.names().any(is_by_source) {
        return Err(Reason::Invalid.because(
            "the row has `by_source`, so it is a stored document, and publishing it would credit \
             each of its values to all of its sources; copy documents with mongodump and mongorestore",
        ));
    }
    let Some(mut whole) = reader.read(object, on_drop)? else {
        return Ok(Vec::new());
    };
    if whole.observed_at.is_none() && object.field(ID.as_str()).is_some() {
        whole
            .updates
            .retain(|update| !is_initial_list(update, object, rules));
    }
    if whole.observed_at.is_some() || whole.lacks_name || whole.values(rules).next().is_none() {
        let observed_at = whole.observed_at.or(default_stamp);
        return Ok(vec![Record {
            observed_at,
            ..whole
        }]);
    }
    let stamp_of = |field: &Field| {
        let path = field.stamp.as_ref()?.as_str();
        let time = object.at(path).filter(|time| !is_absent(time, None, rules));
        Some(
            time.map(|time| fields::stamp(path, time, rules))
                .transpose(),
        )
    };
    // Fields with no stamp of their own go with the first that has one.
    let first = whole.values(rules).find_map(|(field, _)| stamp_of(field));
    let first = first.transpose()?.flatten();
    let mut records = IndexMap::new();
    for (index, (field, _)) in whole.values(rules).enumerate() {
        let observed_at = stamp_of(field)
            .transpose()?
            .unwrap_or(first)
            .or(default_stamp);
        let record = records.entry(observed_at).or_insert_with(|| Record {
            key: whole.key.clone(),
            observed_at,
            sources: whole.sources,
            ..Record::default()
        });
        match index.checked_sub(whole.updates.len()) {
            None => record.updates.push(whole.updates[index].clone()),
            Some(index) => record.extra.push(whole.extra[index].clone()),
        }
    }
    Ok(records.into_values().collect())
}

/// Whether this is the `[]` with which `abbs` starts in every document. One that was sent has a stamp.
fn is_initial_list(update: &Update, document: &Json, rules: &Rules) -> bool {
    let field = &rules.table[update.row];
    let stamp = field
        .stamp
        .as_ref()
        .and_then(|path| document.at(path.as_str()));
    field.is_built_in()
        && update.value.as_array().is_some_and(|list| list.is_empty())
        && stamp.is_none_or(|stamp| is_absent(stamp, None, rules))
}

/// mongoexport's canonical form writes 360 as `{"$numberInt": "360"}`.
fn unwrap_numbers(value: &mut Json) {
    match (json::extended_number(value), value) {
        (Some(number), value) => *value = number,
        (None, Json::Array(entries)) => entries.iter_mut().for_each(unwrap_numbers),
        (None, Json::Object(fields)) => fields.iter_mut().for_each(|(_, v)| unwrap_numbers(v)),
        _ => {}
    }
}
