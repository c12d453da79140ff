use super::newest::NEWEST;
use super::{Rule, Takes};

/// The entries that some source lists now. Each source's own list is its newest.
pub const CURRENT: Rule = Rule {
    name: "current",
    takes: Takes::List,
    joins_sources: true,
    ..NEWEST
};
