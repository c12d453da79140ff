//! The fields to look for in a file.

use itertools::Itertools;

use crate::decode::{Json, Mapping};
use crate::merge::{NAME, OBSERVED_AT, Rules, ValueType};

/// Where one field is: a column of a table, or a path in a JSON object.
pub struct Column {
    /// Alternative titles or paths for the field.
    pub titles: Vec<String>,
    pub role: Role,
    pub value_type: Option<ValueType>,
    pub is_required: bool,
    /// With any of these titles it is not required after all.
    pub substitutes: Vec<String>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Text,
    /// Text, or a list of one.
    Name,
    List,
}

impl Role {
    pub fn is_list(self) -> bool {
        self == Self::List
    }
}

impl Column {
    pub fn required(title: &str) -> Self {
        Self {
            titles: vec![title.into()],
            role: Role::Text,
            value_type: None,
            is_required: true,
            substitutes: Vec::new(),
        }
    }

    /// Each of its titles at which the object has text that is not absent, with that text.
    pub fn texts<'a>(
        &'a self,
        object: &'a Json,
        rules: &'a Rules,
    ) -> impl Iterator<Item = (&'a str, &'a str)> {
        self.titles.iter().filter_map(|path| {
            let text = object.at(path)?.as_str()?;
            let is_absent = rules.is_absent(text, self.value_type.as_ref());
            (!is_absent).then_some((path.as_str(), text))
        })
    }

    /// The titles, quoted for an error message.
    pub fn quoted(&self) -> String {
        let titles = self.titles.iter();
        titles.map(|title| format!("{title:?}")).join(" or ")
    }
}

/// The columns of all fields, the key's first. The key and the fields in `required` must exist.
pub fn columns(rules: &Rules, mapping: &Mapping, required: &[&str]) -> Vec<Column> {
    let column = |field: &str, titles: &[String], role, value_type| Column {
        titles: titles.to_vec(),
        role,
        value_type,
        is_required: required.contains(&field) || rules.key.iter().any(|part| part == field),
        substitutes: Vec::new(),
    };
    let time = || Some(ValueType::Date(rules.calendar.clone()));
    let mut columns = Vec::new();
    for (field, paths) in rules.key.iter().zip(&mapping.key) {
        let role = match field.as_str() {
            NAME => Role::Name,
            _ => Role::Text,
        };
        let mut column = column(field, paths, role, None);
        if !required.contains(&field.as_str()) {
            let identifiers = rules
                .identifiers
                .iter()
                .flat_map(|row| &mapping.table[*row]);
            column.substitutes = identifiers.cloned().collect();
        }
        columns.push(column);
    }
    for (field, paths) in rules.table.iter().zip(&mapping.table) {
        let role = if field.is_list() {
            Role::List
        } else {
            Role::Text
        };
        let value_type = field.value_type.clone();
        columns.push(column(field.path.as_str(), paths, role, value_type));
        if let Some(path) = field.stamp.as_ref().map(|path| path.as_str()) {
            columns.push(column(path, &[path.into()], Role::Text, time()));
        }
    }
    let paths = &mapping.observed_at;
    columns.push(column(OBSERVED_AT, paths, Role::Text, time()));
    columns
}
