//! The benchmark's records, and the documents that they stand for.

use mongodb::bson::{Bson, DateTime, Document, doc, serialize_to_bson};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

/// The worker's rules for `Record::details`.
pub const DETAIL_RULES: [(&str, &str); 9] = [
    ("PHONES", "union"),
    ("TAGS", "union"),
    ("ADDRESS", "newest"),
    ("CONTACT__EMAIL", "newest"),
    ("CREDIT_CODE", "first"),
    ("FIRST_SEEN__RULE", "min"),
    ("FIRST_SEEN__TYPE", "date"),
    ("STAFF__RULE", "max"),
    ("STAFF__TYPE", "number"),
];

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Record {
    pub name: String,
    pub abbs: Option<Vec<String>>,
    #[serde(default)]
    pub source: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_at: Option<jiff::Timestamp>,
    #[serde(flatten)]
    pub details: Map<String, Value>,
    /// Its document has `by_source`, in which each of its sources has said the same.
    #[serde(skip)]
    pub is_remembered: bool,
    /// Its details have no rule, so its document has them under `extra`.
    #[serde(skip)]
    pub has_extra: bool,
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
        ..Record::default()
    }
}

impl Record {
    /// Seven more fields. Those of a company that `has_moved` differ in four.
    pub fn with_details(self, number: usize, has_moved: bool) -> Self {
        let moves = u8::from(has_moved);
        let details = json!({
            "phones": [format!("010-{moves}{number:07}")],
            "tags": ["software", "listed"],
            "address": format!("{moves} Example Road, building {number}"),
            "contact": {"email": format!("office{moves}@{number}.example")},
            "credit_code": format!("91{number:016}"),
            "first_seen": "2020-01-01",
            "staff": 10 + moves,
        });
        let details = details.as_object().cloned().unwrap_or_default();
        Self { details, ..self }
    }

    /// Drops `abbs` and each of the details with a chance of 30%.
    pub fn with_gaps(mut self, number: usize) -> Self {
        let mut random = fastrand::Rng::with_seed(number as u64).fork();
        self.abbs.take_if(|_| random.f64() < 0.3);
        self.details.retain(|_, _| random.f64() >= 0.3);
        self
    }

    /// The fields `f0`, `f1` and so on, all under the rule `newest`.
    pub fn with_numbered_fields(self, number: usize, count: usize) -> Self {
        let field = |index| (format!("f{index}"), format!("value {number}").into());
        let details = (0..count).map(field).collect();
        Self { details, ..self }
    }

    pub fn stamp(&self) -> Option<DateTime> {
        (self.observed_at).map(|time| DateTime::from_millis(time.as_millisecond()))
    }

    pub fn document(&self) -> Document {
        let abbs = self.abbs.clone().unwrap_or_default();
        let mut document = doc! {"name": &self.name, "abbs": abbs, "source": &self.source};
        document.extend(
            self.stamp()
                .map(|time| ("abbs_observed_at".to_owned(), time.into())),
        );
        let mut details = Document::new();
        for (name, value) in &self.details {
            let (value, stamp) = (serialize_to_bson(value).unwrap_or_default(), self.stamp());
            details.extend(match (name.as_str(), value) {
                ("contact", Bson::Document(contact)) => {
                    doc! {name: {"email": contact.get("email"), "email_observed_at": stamp}}
                }
                ("first_seen", _) => doc! {name: DateTime::from_millis(1_577_836_800_000)},
                ("phones" | "tags" | "credit_code" | "staff", value) => doc! {name: value},
                (_, value) => doc! {name: value, format!("{name}_observed_at"): stamp},
            });
        }
        if self.has_extra {
            details = doc! {"extra": details};
        }
        document.extend(details);
        if self.is_remembered {
            let mut subdocument = document.clone();
            subdocument.remove("name");
            subdocument.remove("source");
            subdocument.insert("changed_at", self.stamp());
            let of = |source: &String| (source.replace('.', "_"), subdocument.clone().into());
            document.insert("by_source", Document::from_iter(self.source.iter().map(of)));
        }
        document
    }
}
