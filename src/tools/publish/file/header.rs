//! Finds the header of a table, and columns in it.

use std::cmp::Reverse;

use itertools::Itertools;

use super::columns::Column;
use super::table::Cell;
use crate::text;

/// How many leading rows are searched for the header.
pub const MAX_TITLE_ROWS: usize = 50;

pub struct Header {
    pub line: u64,
    pub titles: Vec<Cell>,
}

/// Normalizes a title for comparison, ignoring case, character width and word separators.
pub fn normalize(title: &str) -> String {
    text::clean_name(&text::fold_width(title))
        .to_lowercase()
        .replace([' ', '-', '_'], "")
}

/// The index of the likeliest header. Candidates rank by having the first wanted column, then by
/// the number of wanted columns, then by width, and then by coming first.
pub fn choose(candidates: &[Header], wanted: &[Column]) -> Option<usize> {
    let rank = |header: &Header| {
        // Data rows hold numbers too, so a number is a title only if all rows above are narrower.
        let mut above = candidates.iter().filter(|other| other.line < header.line);
        let is_topmost = above.all(|other| other.width() < header.width());
        let has = |column: &&Column| {
            let titles = column.titles.iter();
            let mut titles = titles.filter(|title| is_topmost || number(title).is_none());
            titles.any(|title| header.has(title))
        };
        (
            wanted.first().filter(has).is_some(),
            wanted.iter().filter(has).count(),
            header.width(),
            Reverse(header.line),
        )
    };
    candidates.iter().position_max_by_key(rank)
}

impl Header {
    /// Includes blank titles before the last one, since pandas leaves the first title blank.
    fn width(&self) -> u32 {
        self.titles
            .last()
            .map_or(0, |title| title.column.saturating_add(1))
    }

    pub fn has(&self, title: &str) -> bool {
        !self.named(title).is_empty() || !self.numbered(title).is_empty()
    }

    /// The columns with exactly this title, or else those that match it after `normalize`.
    pub fn named(&self, title: &str) -> Vec<u32> {
        let (title, like) = (title.trim(), normalize(title));
        let matching = |matches: &dyn Fn(&str) -> bool| {
            let cells = self.titles.iter().filter(|cell| matches(&cell.text));
            cells.map(|cell| cell.column).collect_vec()
        };
        let exact = matching(&|text| text == title);
        if exact.is_empty() {
            matching(&|text| normalize(text) == like)
        } else {
            exact
        }
    }

    /// The entries of a list that is spread over `title[0]`, `title[1]` and so on, in order.
    pub fn numbered(&self, title: &str) -> Vec<u32> {
        let entries = self.parts_of(title).filter_map(|(cell, part)| {
            let index = number(part.strip_suffix(']').unwrap_or(&part))?;
            Some((index, cell.column))
        });
        let entries = entries.sorted().collect_vec();
        // Without an entry 0, `title.1` is what pandas calls a second column of that name.
        match entries.first() {
            Some((0, _)) => entries.into_iter().map(|(_, column)| column).collect(),
            _ => Vec::new(),
        }
    }

    /// The titles that name a part of this one, as `address.city` does, each with that part.
    pub fn parts_of(&self, title: &str) -> impl Iterator<Item = (&Cell, String)> {
        let whole = normalize(title);
        self.titles.iter().filter_map(move |cell| {
            let text = normalize(&cell.text);
            let part = text.strip_prefix(&whole)?.strip_prefix(['[', '.', '/'])?;
            Some((cell, part.to_owned()))
        })
    }

    pub fn listing(&self) -> String {
        let mut titles = self.titles.iter().map(|cell| format!("{:?}", cell.text));
        text::excerpt(&titles.join(", "), 2000)
    }
}

fn number(text: &str) -> Option<u32> {
    text.parse().ok()
}
