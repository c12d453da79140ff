//! Finds the values at a path in a JSON tree.

use super::Json;

impl Json {
    /// A path is a field's exact name if there is one. Otherwise dots separate names, and a number
    /// picks from an array.
    pub fn at(&self, path: &str) -> Option<&Self> {
        self.child(path).or_else(|| {
            let mut dots = path.match_indices('.');
            dots.find_map(|(at, _)| self.child(&path[..at])?.at(&path[at + 1..]))
        })
    }

    fn child(&self, name: &str) -> Option<&Self> {
        match self {
            Self::Array(entries) => entries.get(name.parse::<usize>().ok()?),
            _ => self.field(name),
        }
    }

    /// Like `at`, but `*` matches every value of an object or array. `None` if the path is missing.
    pub fn all_at(&self, path: &str) -> Option<Vec<&Self>> {
        if let Some(found) = self.at(path) {
            return Some(vec![found]);
        }
        let (name, rest) = path
            .split_once('.')
            .map_or((path, None), |(n, r)| (n, Some(r)));
        let children: Vec<_> = match (name, self) {
            ("*", Self::Array(entries)) => entries.iter().collect(),
            ("*", Self::Object(fields)) => fields.iter().map(|(_, value)| value).collect(),
            _ => vec![self.child(name)?],
        };
        let Some(rest) = rest else {
            return Some(children);
        };
        let found = children.into_iter().map(|child| child.all_at(rest));
        Some(found.collect::<Option<Vec<_>>>()?.concat())
    }
}
