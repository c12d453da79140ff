//! Messages to send, what the collection holds before, and what it must hold after.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use serde::{Deserialize, Serialize};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Record {
    pub name: String,
    pub abbs: Option<Vec<String>>,
    #[serde(default)]
    pub source: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_at: Option<jiff::Timestamp>,
}

pub struct Workload {
    pub name: String,
    pub before: Vec<Record>,
    /// The good records in `bodies`, cleaned.
    pub records: Vec<Record>,
    pub bodies: Vec<Vec<u8>>,
}

pub fn company(number: usize) -> Record {
    // Scattered, as real names are over an index.
    let word: String = {
        let mut random = fastrand::Rng::with_seed(number as u64);
        (0..4)
            .map(|_| random.char('\u{4e00}'..='\u{9fa5}'))
            .collect()
    };
    Record {
        name: format!("{word}科技{number}股份有限公司"),
        abbs: Some(vec![word]),
        source: vec!["first.example".into()],
        observed_at: None,
    }
}

fn site(number: usize) -> Vec<String> {
    vec![format!("site{}.example", number % 20)]
}

impl Workload {
    fn new(name: &str, before: &[Record], records: impl Iterator<Item = Record>) -> Self {
        let mut records: Vec<_> = records.collect();
        fastrand::Rng::with_seed(1).shuffle(&mut records);
        Self {
            name: name.into(),
            before: before.to_vec(),
            bodies: records.iter().flat_map(serde_json::to_vec).collect(),
            records,
        }
    }

    pub fn all_new(count: usize) -> Self {
        Self::new("all names new", &[], (0..count).map(company))
    }

    pub fn standard(count: usize) -> Vec<Self> {
        let known: Vec<_> = (0..count).map(company).collect();
        let resourced = |n| Record {
            source: site(n),
            ..company(n)
        };
        let renamed = |n| Record {
            abbs: Some(vec![format!("新{n}")]),
            ..resourced(n)
        };
        let recrawled = |n| if n % 10 == 0 { renamed(n) } else { company(n) };
        let hot = |n| Record {
            source: site(n / 10),
            ..company(n % 10)
        };
        let stamp = |record, second| Record {
            observed_at: jiff::Timestamp::from_second(second).ok(),
            ..record
        };
        let stamped: Vec<_> = (0..count).map(|n| stamp(company(n), 1)).collect();
        vec![
            Self::all_new(count),
            Self::new("recrawl, 10% changed", &known, (0..count).map(recrawled)),
            Self::new("all changed: 20 sources", &known, (0..count).map(resourced)),
            Self::new("all changed: abbs too", &known, (0..count).map(renamed)),
            Self::new("10 hot names", &[], (0..count).map(hot)),
            Self::new(
                "stamped recrawl",
                &stamped,
                (0..count).map(|n| stamp(recrawled(n), 2 + n as i64)),
            ),
        ]
    }

    pub fn of_file(path: &Path) -> Result<Self> {
        let lines = std::fs::read(path)?;
        let bodies = lines
            .split(|byte| *byte == b'\n')
            .filter(|line| !line.trim_ascii().is_empty());
        let cleaned = Command::new(crate::worker::BINARY)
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
        for record in self.before.iter().chain(&self.records) {
            let (abbs, sources) = companies.entry(record.name.as_str()).or_default();
            sources.extend(record.source.iter().cloned());
            let stamp = stamps.entry(&record.name).or_insert(None);
            if let Some(new) = &record.abbs
                && (record.observed_at.is_none() || (record.observed_at, new) > (*stamp, abbs))
            {
                (*abbs, *stamp) = (new.clone(), record.observed_at.or(*stamp));
            }
        }
        companies
    }
}
