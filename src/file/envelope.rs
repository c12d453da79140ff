//! Paths that start with `@body.`, which read from the JSON value that holds the records.

use itertools::Itertools;
use serde_json::{Map, Value};

use super::{Column, Row};
use crate::input::{BODY, Json, fields};

pub fn paths(columns: &[Column]) -> Vec<&str> {
    let titles = columns.iter().flat_map(|column| &column.titles);
    (titles.map(String::as_str))
        .filter(|path| path.starts_with(BODY))
        .collect()
}

/// A row for each record in a top-level value. Each gets the values of `paths` as fields of those
/// names, where they are then found like any other.
pub fn rows(
    Row { line, content }: Row<Value>,
    root: Option<&str>,
    paths: &[&str],
) -> impl Iterator<Item = Row<Value>> + use<> {
    let as_value = |json: &Json| serde_json::to_value(json).unwrap_or_default();
    let mut outside = Map::new();
    let objects = content.map(Json::from).and_then(|body| {
        let select = |path: &&str| {
            let value = body.select(path.strip_prefix(BODY)?)?;
            Some(((*path).into(), as_value(&value)))
        };
        outside.extend(paths.iter().filter_map(select));
        Ok(fields::objects(&body, root)?.0.cloned().collect_vec())
    });
    std::iter::once(objects).flatten_ok().map(move |object| {
        let mut content = object.map(|object| as_value(&object));
        if let Ok(Value::Object(fields)) = &mut content {
            for (path, value) in &outside {
                fields.entry(path).or_insert_with(|| value.clone());
            }
        }
        Row { line, content }
    })
}
