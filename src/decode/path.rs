//! Finds the values at a path in a JSON tree.

use std::borrow::Cow;

use super::Json;

/// Starts a path that is followed from the top of the message, and not from the record.
pub const BODY: &str = "@body.";
/// The path of the record's name in the object that a `*` of the root goes through.
pub const KEY: &str = "@key";

/// A value, with its name in the innermost object that a `*` has gone through to it.
pub type Keyed<'a> = (Option<&'a str>, &'a Json);

impl Json {
    /// A path is a field's exact name if there is one. Otherwise dots separate names, and a number
    /// picks from an array.
    pub fn at(&self, path: &str) -> Option<&Self> {
        self.child(path).or_else(|| {
            let mut dots = path.match_indices('.');
            dots.find_map(|(at, _)| self.child(&path[..at])?.at(&path[at + 1..]))
        })
    }

    /// The value of a field's path. With a `*`, that is a list of all that the path leads to.
    pub fn select(&self, path: &str) -> Option<Cow<'_, Self>> {
        if let Some(found) = self.at(path) {
            return Some(Cow::Borrowed(found));
        }
        let mut stars = path
            .match_indices('*')
            .map(|(at, _)| (&path[..at], &path[at + 1..]));
        let (before, after) = stars.find(|(before, after)| {
            (before.is_empty() || before.ends_with('.'))
                && (after.is_empty() || after.starts_with('.'))
        })?;
        let parent = before
            .strip_suffix('.')
            .map_or(Some(self), |path| self.at(path))?;
        let children = parent.children()?;
        let found = children
            .iter()
            .filter_map(|child| match after.strip_prefix('.') {
                Some(rest) => child.select(rest),
                None => Some(Cow::Borrowed(*child)),
            });
        let found: Vec<_> = found.collect();
        let list: Box<_> = found
            .iter()
            .flat_map(|value| value.entries())
            .cloned()
            .collect();
        // Only lists that were sent empty give `[]`, which would erase a stored value.
        let was_sent_empty = found.len() == children.len() && matches!(parent, Self::Array(_));
        (!list.is_empty() || was_sent_empty).then_some(Cow::Owned(Self::Array(list)))
    }

    fn children(&self) -> Option<Vec<&Self>> {
        match self {
            Self::Array(entries) => Some(entries.iter().collect()),
            Self::Object(fields) => Some(fields.iter().map(|(_, value)| value).collect()),
            _ => None,
        }
    }

    fn child(&self, name: &str) -> Option<&Self> {
        match self {
            Self::Array(entries) => entries.get(name.parse::<usize>().ok()?),
            _ => self.field(name),
        }
    }

    /// Like `at`, but `*` matches every value of an object or array. `None` if the path is missing.
    pub fn all_at<'a>(&'a self, path: &str, key: Option<&'a str>) -> Option<Vec<Keyed<'a>>> {
        if let Some(found) = self.at(path) {
            return Some(vec![(key, found)]);
        }
        let (name, rest) = path
            .split_once('.')
            .map_or((path, None), |(n, r)| (n, Some(r)));
        let children: Vec<Keyed> = match (name, self) {
            ("*", Self::Object(fields)) => fields
                .iter()
                .map(|(name, value)| (Some(&**name), value))
                .collect(),
            ("*", _) => self
                .children()?
                .into_iter()
                .map(|child| (key, child))
                .collect(),
            _ => vec![(key, self.child(name)?)],
        };
        let Some(rest) = rest else {
            return Some(children);
        };
        let found = children
            .into_iter()
            .map(|(key, child)| child.all_at(rest, key));
        Some(found.collect::<Option<Vec<_>>>()?.concat())
    }
}
