//! Paths that start with `@body.`, which read from the JSON value that holds the records.

use itertools::Itertools;

use crate::decode::{BODY, Json, fields};
use crate::tools::publish::file::columns::Column;
use crate::tools::publish::file::row::Row;

pub fn paths(columns: &[Column]) -> Vec<&str> {
    let titles = columns.iter().flat_map(|column| &column.titles);
    (titles.map(String::as_str))
        .filter(|path| path.starts_with(BODY))
        .collect()
}

/// A row for each record in a top-level value. The value at each of `paths` is copied into the
/// record as a field named after the path, so that later steps need not know of `@body`.
pub fn rows(
    Row { line, content }: Row<Json>,
    root: Option<&str>,
    paths: &[&str],
) -> impl Iterator<Item = Row<Json>> + use<> {
    let mut outside = Vec::new();
    let objects = content.and_then(|body| {
        let select = |path: &&str| {
            let value = body.select(path.strip_prefix(BODY)?)?;
            Some((Box::from(*path), value.into_owned()))
        };
        outside.extend(paths.iter().filter_map(select));
        Ok(fields::objects(&body, root)?.0.cloned().collect_vec())
    });
    std::iter::once(objects).flatten_ok().map(move |object| {
        // Of two fields with one name the last counts, so the record's own wins.
        let content = object.map(|object| match object {
            Json::Object(own) => Json::Object(outside.iter().cloned().chain(own).collect()),
            other => other,
        });
        Row { line, content }
    })
}
