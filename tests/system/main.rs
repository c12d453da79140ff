//! The real binary against real servers. Run with `scripts/test`.

#![allow(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::panic,
    reason = "a test fails by panicking"
)]

mod blame;
mod blocked_letters;
mod broker_access;
mod budget;
mod checking;
mod clusters;
mod commands;
mod corrections;
mod costs;
mod dead_letters;
mod dedupe;
mod defaults;
mod durability;
mod forms;
mod guards;
mod history;
mod http_clients;
mod identity;
mod inputs;
mod large_messages;
mod lock_routes;
mod lock_run;
mod merge_rules;
mod merging;
mod mongo_collections;
mod mongo_faults;
mod mongo_urls;
mod monitoring;
mod multi_updates;
mod odd_records;
mod older_documents;
mod order;
mod queues;
mod rabbit_faults;
mod racing;
mod random_sources;
mod rejects;
mod retract;
mod rule_changes;
mod rules;
mod security;
mod sources;
mod starting;
mod stopping;
mod suggestions;
mod support;
mod turns;
mod tutorial;
mod undo;
mod values;
