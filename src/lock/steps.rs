//! The update pipelines of a lock document.
//!
//! Each sets `checked_at`, even when it decides to change nothing else. That returns the
//! database's clock, and makes every answer a majority write, which a deposed primary cannot give.

use std::time::Duration;

use mongodb::bson::{Bson, Document, bson, doc};

use super::Claim;

/// Whether the lock is held. A `{locked: true}` set by hand has no expiry, and stays held.
fn is_live() -> Bson {
    let has_time = doc! {"$or": [
        {"$ne": [{"$type": "$expires_at"}, "date"]},
        {"$gt": ["$expires_at", "$$NOW"]},
    ]};
    bson!({"$and": [{"$eq": ["$locked", true]}, has_time]})
}

/// Whether the lock is held with an expiry. This keeps an old token from renewing or releasing a
/// lock that was released and then set to `locked` by hand.
fn is_leased() -> Bson {
    bson!({"$and": [is_live(), "$expires_at"]})
}

fn set_if(condition: Bson, fields: Document) -> Vec<Document> {
    let guarded = |(field, value): (String, Bson)| {
        let choice = bson!({"$cond": [&condition, value, format!("${field}")]});
        (field, choice)
    };
    let mut set: Document = fields.into_iter().map(guarded).collect();
    set.insert("checked_at", "$$NOW");
    set.insert("created_at", doc! {"$ifNull": ["$created_at", "$$NOW"]});
    vec![doc! {"$set": set}]
}

fn millis(ttl: Duration) -> Bson {
    bson!({"$literal": ttl.as_millis() as i64})
}

pub fn acquire(claim: &Claim) -> Vec<Document> {
    let grant = doc! {
        "locked": true,
        "owner": {"$literal": &claim.owner},
        "token": {"$literal": &claim.token},
        "fence": {"$add": [{"$toLong": {"$ifNull": ["$fence", 0]}}, 1]},
        "ttl_ms": millis(claim.ttl),
        "expires_at": {"$add": ["$$NOW", millis(claim.ttl)]},
    };
    set_if(bson!({"$not": [is_live()]}), grant)
}

pub fn renew(ttl: Option<Duration>) -> Vec<Document> {
    let ttl = ttl.map_or("$ttl_ms".into(), millis);
    set_if(
        is_leased(),
        doc! {"ttl_ms": &ttl, "expires_at": {"$add": ["$$NOW", ttl]}},
    )
}

/// Keeps the token, so that a repeated unlock succeeds too.
pub fn release() -> Vec<Document> {
    set_if(
        is_leased(),
        doc! {"locked": false, "owner": "$$REMOVE", "expires_at": "$$REMOVE"},
    )
}

pub fn break_open() -> Vec<Document> {
    let free =
        doc! {"locked": false, "owner": "$$REMOVE", "expires_at": "$$REMOVE", "token": "$$REMOVE"};
    set_if(true.into(), free)
}

pub fn list() -> Vec<Document> {
    vec![
        doc! {"$match": {"$expr": is_live()}},
        doc! {"$sort": {"name": 1}},
        doc! {"$project": {"name": 1, "locked": 1, "owner": 1, "fence": 1, "expires_at": 1, "checked_at": "$$NOW"}},
    ]
}
