//! `--split`: turns text with separators into lists.

use super::columns::{Column, Role};
use super::list_cell;
use crate::decode::Json;
use crate::merge::{Rejection, Rules};

/// Splits the list fields that hold text. An entry of a real list is never split, and nor is a mark
/// for no value, since `N/A` would become two values.
pub fn split_lists(
    object: Json,
    columns: &[Column],
    separators: &[char],
    rules: &Rules,
) -> Result<Json, Rejection> {
    let split = |(path, text): (&str, &str)| {
        let list = list_cell::parse(path, text, Role::List)?;
        let list =
            list.unwrap_or_else(|| Json::Array(text.split(separators).map(Json::from).collect()));
        Ok((path.into(), list))
    };
    let lists = columns.iter().filter(|column| column.role.is_list());
    let lists = lists
        .flat_map(|column| column.texts(&object, rules))
        .map(split);
    let lists = lists.collect::<Result<Vec<_>, _>>()?;
    // Appending overrides the text, because the last field with a path's exact name is read.
    Ok(match object {
        Json::Object(fields) => Json::Object(fields.into_iter().chain(lists).collect()),
        other => other,
    })
}
