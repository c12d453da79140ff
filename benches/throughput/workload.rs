//! Messages to send, what the collection holds before, and what it must hold after.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use mongodb::bson::{DateTime, Document, RawDocumentBuf, doc};

use crate::record::{Record, company};

pub struct Workload {
    pub name: String,
    pub before: Vec<Record>,
    /// The documents for `before`, if they are not just what those records say.
    pub stored: Option<Vec<RawDocumentBuf>>,
    /// The good records in `bodies`, cleaned.
    pub records: Vec<Record>,
    pub bodies: Vec<Vec<u8>>,
    /// How many documents must match each filter afterwards.
    pub counts: Vec<(Document, usize)>,
    /// Each message has the header `timestamp_in_ms`, as on the shipped broker.
    pub has_brokers_time: bool,
}

fn site(number: usize) -> Vec<String> {
    vec![format!("site{}.example", number % 20)]
}

fn resourced(number: usize) -> Record {
    Record {
        source: site(number),
        ..company(number)
    }
}

fn renamed(number: usize) -> Record {
    Record {
        abbs: Some(vec![format!("新{number}")]),
        ..resourced(number)
    }
}

fn recrawled(number: usize) -> Record {
    if number.is_multiple_of(10) {
        renamed(number)
    } else {
        company(number)
    }
}

impl Workload {
    fn new(name: &str, before: &[Record], records: impl Iterator<Item = Record>) -> Self {
        let mut records: Vec<_> = records.collect();
        fastrand::Rng::with_seed(1).shuffle(&mut records);
        Self {
            name: name.into(),
            before: before.to_vec(),
            stored: None,
            bodies: records.iter().flat_map(serde_json::to_vec).collect(),
            records,
            counts: Vec::new(),
            has_brokers_time: false,
        }
    }

    pub fn with_brokers_time(mut self) -> Self {
        self.has_brokers_time = true;
        self
    }

    pub fn all_new(count: usize) -> Self {
        Self::new("all names new", &[], (0..count).map(company))
    }

    pub fn recrawl(count: usize) -> Self {
        let known: Vec<_> = (0..count).map(company).collect();
        Self::new("recrawl, 10% changed", &known, (0..count).map(recrawled))
    }

    /// All of `sites` know every company. Each is recrawled by one of them, with a newer stamp, and
    /// a tenth have moved. With `is_remembered`, the documents have `by_source`.
    pub fn of_sites(count: usize, sites: &[&str], is_remembered: bool) -> Self {
        let record = |n, sites: &[&str], second, has_moved| Record {
            source: sites.iter().map(|site| site.to_string()).collect(),
            observed_at: jiff::Timestamp::from_second(second).ok(),
            is_remembered,
            ..company(n).with_details(n, has_moved)
        };
        let known = Vec::from_iter((0..count).map(|n| record(n, sites, 1, false)));
        let recrawled = |n| record(n, &[sites[n % sites.len()]], 2 + n as i64, n % 10 == 0);
        let name = match is_remembered {
            true => "ten fields with three listed sources",
            false => "the same without the setting",
        };
        let mut workload = Self::new(name, &known, (0..count).map(recrawled));
        let later = doc! {"$gt": DateTime::from_millis(1000)};
        workload.counts = vec![
            (doc! {"address_observed_at": &later}, count),
            (doc! {"staff": 11}, count.div_ceil(10)),
        ];
        if is_remembered {
            let in_a_source = |field| {
                let of = |site: &&str| doc! {format!("by_source.{}.{field}", site.replace('.', "_")): &later};
                doc! {"$or": Vec::from_iter(sites.iter().map(of))}
            };
            workload
                .counts
                .push((in_a_source("address_observed_at"), count));
        }
        workload
    }

    /// Its companies are crawled `crawls` times by all their sources, up to the time of `before`. In
    /// each crawl a tenth have another address.
    pub fn earlier_crawls(&self, crawls: usize) -> Self {
        let mut records = Vec::new();
        for crawl in 0..=crawls {
            for (number, record) in self.before.iter().enumerate() {
                let mut record = record.clone();
                let millis = 1000 - (crawls - crawl) as i64;
                record.observed_at = jiff::Timestamp::from_millisecond(millis).ok();
                if crawl < crawls && (number + crawl).is_multiple_of(10) {
                    record.details["address"] =
                        format!("{crawl} Earlier Road, building {number}").into();
                }
                records.push(record);
            }
        }
        // Not shuffled, so that each crawl is a write of its own.
        let mut workload = Self::new("earlier crawls", &[], std::iter::empty());
        workload.bodies = records.iter().flat_map(serde_json::to_vec).collect();
        workload.records = records;
        workload
    }

    /// A stamped recrawl of records that have `fields` further fields.
    pub fn wide(count: usize, fields: usize, has_extra: bool) -> Self {
        let record = |n, second| Record {
            has_extra,
            observed_at: jiff::Timestamp::from_second(second).ok(),
            ..company(n).with_numbered_fields(n, fields)
        };
        let known = Vec::from_iter((0..count).map(|n| record(n, 1)));
        let recrawled = (0..count).map(|n| record(n, 2 + n as i64));
        let mut workload = Self::new(&format!("{fields} fields"), &known, recrawled);
        let parent = if has_extra { "extra." } else { "" };
        let last = format!("{parent}f{}_observed_at", fields - 1);
        workload.counts = vec![(doc! {last: {"$gt": DateTime::from_millis(1000)}}, count)];
        workload
    }

    /// A recrawl of `count` among so many stored companies, each of which has a code.
    pub fn with_codes(count: usize, stored: usize, sends_names: bool) -> Self {
        let coded = |mut record: Record, number: usize| {
            record
                .details
                .insert("code".into(), format!("C{number:07}").into());
            record
        };
        let known = Vec::from_iter((0..stored).map(|n| coded(company(n), n)));
        // An odd step, so that a tenth still have changed.
        let numbers = (0..count).map(|n| n * (((stored / count - 1) / 10) * 10 + 1));
        let name = if sends_names {
            "with names"
        } else {
            "with codes only"
        };
        let mut workload = Self::new(name, &known, numbers.map(|n| coded(recrawled(n), n)));
        if !sends_names {
            let unnamed = |record: &Record| Record {
                name: String::new(),
                ..record.clone()
            };
            workload.bodies = workload
                .records
                .iter()
                .map(unnamed)
                .flat_map(|r| serde_json::to_vec(&r))
                .collect();
        }
        workload
    }

    /// The same workload with brackets in every name.
    pub fn with_brackets(&self) -> Self {
        let bracketed = |record: &Record| Record {
            name: record.name.replace("科技", "（北京）"),
            ..record.clone()
        };
        let before = Vec::from_iter(self.before.iter().map(bracketed));
        Self::new(
            &format!("brackets: {}", self.name),
            &before,
            self.records.iter().map(bracketed),
        )
    }

    pub fn has_details(&self) -> bool {
        (self.records.iter()).any(|record| record.details.contains_key("address"))
    }

    pub fn standard(count: usize) -> Vec<Self> {
        let known: Vec<_> = (0..count).map(company).collect();
        let hot = |n| Record {
            source: site(n / 10),
            ..company(n % 10)
        };
        let stamp = |record, second| Record {
            observed_at: jiff::Timestamp::from_second(second).ok(),
            ..record
        };
        let stamped: Vec<_> = (0..count).map(|n| stamp(company(n), 1)).collect();
        let restamped = |n| stamp(recrawled(n), 2 + n as i64);
        let detailed =
            (stamped.iter().cloned().zip(0..)).map(|(record, n)| record.with_details(n, false));
        let records = (0..count).map(|n| restamped(n).with_details(n, n.is_multiple_of(10)));
        let detailed = Vec::from_iter(detailed);
        let mut ten_fields = Self::new("ten fields, mixed rules", &detailed, records.clone());
        let with_gaps = records.zip(0..).map(|(record, n)| record.with_gaps(n));
        let mut optional = Self::new("ten fields, each in 70%", &detailed, with_gaps);
        let later = doc! {"$gt": DateTime::from_millis(1000)};
        let moved = doc! {"phones": {"$size": 2}, "staff": 11, "address": {"$gt": "1"}, "contact.email": {"$gt": "office1"}};
        let with =
            |is_so: fn(&Record) -> bool| optional.records.iter().filter(|r| is_so(r)).count();
        optional.counts = vec![
            (
                doc! {"address_observed_at": &later},
                with(|r| r.details.contains_key("address")),
            ),
            (
                doc! {"staff": 11},
                with(|r| r.details.get("staff") == Some(&11.into())),
            ),
        ];
        ten_fields.counts = vec![
            (
                doc! {"address_observed_at": &later, "contact.email_observed_at": later},
                count,
            ),
            (moved, count.div_ceil(10)),
        ];
        vec![
            Self::all_new(count),
            Self::recrawl(count),
            Self::new("all changed: 20 sources", &known, (0..count).map(resourced)),
            Self::new("all changed: abbs too", &known, (0..count).map(renamed)),
            Self::new("10 hot names", &[], (0..count).map(hot)),
            Self::new("stamped recrawl", &stamped, (0..count).map(restamped)),
            ten_fields,
            optional,
        ]
    }

    pub fn of_file(path: &Path) -> Result<Self> {
        let lines = std::fs::read(path)?;
        let bodies = lines
            .split(|byte| *byte == b'\n')
            .filter(|line| !line.trim_ascii().is_empty());
        let cleaned = Command::new(env!("CARGO_BIN_EXE_company-worker"))
            .args(["publish", "--dry-run"])
            .arg(path)
            .output()?;
        let records = serde_json::Deserializer::from_slice(&cleaned.stdout).into_iter();
        Ok(Self {
            name: path
                .file_name()
                .unwrap_or_default()
                .to_string_lossy()
                .into(),
            before: Vec::new(),
            stored: None,
            counts: Vec::new(),
            has_brokers_time: false,
            records: records.collect::<Result<_, _>>()?,
            bodies: bodies.map(Vec::from).collect(),
        })
    }

    /// Its first records alone, for a contender too slow for all of them.
    pub fn first(&self, count: usize) -> Self {
        Self::new(
            &self.name,
            &self.before,
            self.records.iter().take(count).cloned(),
        )
    }

    /// Each name's `abbs` and sources, after applying the records one by one.
    pub fn expected(&self) -> HashMap<&str, (Vec<String>, BTreeSet<String>)> {
        let mut companies = HashMap::<_, (Vec<_>, BTreeSet<_>)>::new();
        let mut stamps = HashMap::new();
        let now = jiff::Timestamp::now();
        let before = self
            .before
            .iter()
            .map(|record| (record, record.observed_at));
        let sent = (self.records.iter()).map(|record| (record, record.observed_at.or(Some(now))));
        for (record, time) in before.chain(sent) {
            let (abbs, sources) = companies.entry(record.name.as_str()).or_default();
            sources.extend(record.source.iter().cloned());
            let stamp = stamps.entry(&record.name).or_insert(None);
            if let Some(new) = &record.abbs
                && time >= *stamp
            {
                (*abbs, *stamp) = (new.clone(), time);
            }
        }
        companies
    }
}
