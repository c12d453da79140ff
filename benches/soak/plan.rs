//! The soak's messages, each a function of its number, and what they must leave behind.

use itertools::Itertools;
use mongodb::bson::{Bson, DateTime, Document, doc};
use serde_json::json;

/// Few enough that every name is raced for, and enough that its sources stay a short list.
const MESSAGES_A_NAME: usize = 10;
pub const BROKEN_NAME: &str = "broken";
/// The subdocuments of `by_source`, in their order. No message names the last.
const SITES: [&str; 3] = ["registry", "jobs", "other"];
const SECOND: i64 = 1000;

pub const SETTINGS: &str = r#"
[amqp]
queue_type = "quorum"

[record]
timestamps = true
sources = ["registry", "jobs"]

[record.merge]
phones = "union"
credit_code = "first"
"contact.email" = "newest"
first_seen = { rule = "min", type = "date" }
staff = { rule = "max", type = "number" }
industry = { rule = "newest", prefer = ["jobs"] }
tags = "current"
language = "newest"

[inputs.wrapped]
queue = "QUEUE.wrapped"
root = "data"

[inputs.untimed]
queue = "QUEUE.untimed"
"#;
/// What follows the scene's name in each input's queue.
pub const QUEUES: [&str; 3] = ["", ".wrapped", ".untimed"];
const WRAPPED: usize = 1;
pub const UNTIMED: usize = 2;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Good,
    Malformed,
    /// Its document has a `source` that is no list.
    Refused,
    /// The collection's text index fails on its language, with a code that is on no list.
    UnknownError,
    Oversized,
}

pub struct Plan {
    pub messages: usize,
    pub seed: u64,
}

impl Plan {
    fn random(&self, number: usize) -> fastrand::Rng {
        fastrand::Rng::with_seed(self.seed << 40 ^ number as u64).fork()
    }

    pub fn kind(&self, number: usize) -> Kind {
        match self.random(number).u32(..20_000) {
            0..20 => Kind::Malformed,
            20..40 => Kind::Refused,
            40..44 => Kind::UnknownError,
            44 => Kind::Oversized,
            _ => Kind::Good,
        }
    }

    /// The messages of one name are near each other, so that replicas meet on it.
    pub fn name_of(&self, number: usize) -> usize {
        let block = 100 * MESSAGES_A_NAME;
        number / block * 100 + number % 100
    }

    /// The later of a name's messages has the higher rank, and no two have the same. With a time,
    /// that is unlike the order in which they are sent.
    fn rank(&self, number: usize) -> i64 {
        if self.queue(number) == UNTIMED {
            return 100_000_000 + number as i64;
        }
        i64::from(self.random(number).fork().u16(10_000..)) * 10_000 + (number % 10_000) as i64
    }

    fn site(&self, number: usize) -> &'static str {
        SITES[usize::from(self.random(number).fork().u16(10_000..)) % SITES.len()]
    }

    /// The message's own source, so that its loss shows, and perhaps a listed one.
    pub fn sources(&self, number: usize) -> Vec<String> {
        let listed = Some(self.site(number)).filter(|site| *site != "other");
        [number.to_string()]
            .into_iter()
            .chain(listed.map(Into::into))
            .collect()
    }

    /// An index into `QUEUES`. A quarter of the names have all their messages in the untimed queue.
    pub fn queue(&self, number: usize) -> usize {
        if self.name_of(number).is_multiple_of(4) {
            UNTIMED
        } else {
            (number / 100) % 2
        }
    }

    pub fn body(&self, number: usize) -> Vec<u8> {
        let (name, rank) = (self.name_of(number), self.rank(number));
        let mut record = json!({
            "name": format!("公司 {name}"), "source": self.sources(number), "observed_at": rank,
            "abbs": [rank.to_string()], "phones": [rank % 3], "credit_code": name,
            "contact": {"email": format!("{rank}@example")}, "first_seen": rank, "staff": rank.to_string(),
            "industry": rank.to_string(), "tags": [(rank % 4).to_string()],
        });
        if self.queue(number) == UNTIMED {
            record.as_object_mut().unwrap().remove("observed_at");
        }
        match self.kind(number) {
            Kind::Good => {}
            Kind::Malformed => return format!("{{broken {number}").into(),
            Kind::Refused => record["name"] = BROKEN_NAME.into(),
            Kind::UnknownError => {
                // A name of its own, so that no good record waits for its trial.
                record["language"] = "zh".into();
                record["name"] = format!("odd {number}").into();
            }
            Kind::Oversized => record["padding"] = "x".repeat(4 << 20).into(),
        }
        if self.queue(number) == WRAPPED {
            record = json!({"data": record});
        }
        record.to_string().into()
    }

    /// With sorted lists, and without `_id`, `source` and the times of the workers' clocks.
    pub fn document(&self, name: usize, numbers: &[usize]) -> Document {
        let (mut by_source, mut tags) = (Document::new(), Vec::new());
        let mut document = self.fields(name, numbers);
        for site in SITES {
            let of_site = numbers.iter().copied().filter(|n| self.site(*n) == site);
            let of_site = Vec::from_iter(of_site);
            if !of_site.is_empty() {
                let subdocument = self.fields(name, &of_site);
                tags.extend(subdocument.get_array("tags").unwrap().clone());
                if site == "jobs" {
                    document.insert("industry", subdocument.get("industry"));
                }
                by_source.insert(site, subdocument);
            }
        }
        let tags = Vec::from_iter(tags.into_iter().unique_by(Bson::to_string));
        document
            .extend(doc! {"name": format!("公司 {name}"), "tags": tags, "by_source": by_source});
        document
    }

    /// What the rules alone make of these messages.
    fn fields(&self, name: usize, numbers: &[usize]) -> Document {
        let ranks = || numbers.iter().map(|number| self.rank(*number));
        let (least, most) = (ranks().min().unwrap_or(0), ranks().max().unwrap_or(0));
        let phones = std::collections::BTreeSet::from_iter(ranks().map(|rank| (rank % 3) as i32));
        let stamp = DateTime::from_millis(most * SECOND);
        let mut fields = doc! {
            "abbs": [most.to_string()], "abbs_observed_at": stamp,
            "phones": Vec::from_iter(phones), "credit_code": name as i32,
            "contact": {"email": format!("{most}@example"), "email_observed_at": stamp},
            "first_seen": DateTime::from_millis(least * SECOND), "staff": most as i32,
            "industry": most.to_string(), "industry_observed_at": stamp,
            "tags": [(most % 4).to_string()], "tags_observed_at": stamp,
        };
        if self.queue(numbers[0]) == UNTIMED {
            remove_stamps(&mut fields);
        }
        fields
    }
}

/// Removes the stamps at any depth, for a name whose records have only the workers' times.
pub fn remove_stamps(fields: &mut Document) {
    let all = std::mem::take(fields).into_iter();
    for (name, mut value) in all.filter(|(name, _)| !name.ends_with("_observed_at")) {
        if let Bson::Document(inner) = &mut value {
            remove_stamps(inner);
        }
        fields.insert(name, value);
    }
}
