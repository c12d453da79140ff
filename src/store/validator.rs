//! Reads a collection's validator, as far as that is possible without trying it on a document.

use mongodb::bson::{Bson, Document};
use regex::Regex;

use crate::merge::extra::EXTRA;
use crate::merge::sources::BY_SOURCE;
use crate::merge::{CREATED_AT, Rules, UPDATED_AT};

/// A field that the worker writes.
#[derive(Clone, Copy)]
struct WrittenField<'a> {
    /// With dots between its names.
    path: &'a str,
    /// `None` if its values can have several.
    bson_type: Option<&'a str>,
}

/// The fields that these rules write, and for which a collection with these options refuses every
/// document.
pub fn forbidden<'a>(options: &Document, rules: &'a Rules) -> Vec<&'a str> {
    let mut fields = Vec::new();
    if rules.sources.is_on() {
        fields.push((BY_SOURCE.as_str(), Some("object")));
    }
    for name in &rules.key {
        fields.push((name, Some("string")));
    }
    for field in &rules.table {
        fields.push((field.path.as_str(), field.is_list().then_some("array")));
        if let Some(stamp) = &field.stamp {
            fields.push((stamp.as_str(), Some("date")));
        }
    }
    if rules.extra.is_some() {
        fields.push((EXTRA.as_str(), Some("object")));
    }
    if rules.timestamps {
        fields.extend([CREATED_AT, UPDATED_AT].map(|name| (name.as_str(), Some("date"))));
    }
    fields.retain(|&(path, bson_type)| forbids(options, WrittenField { path, bson_type }));
    fields.into_iter().map(|(path, _)| path).collect()
}

fn forbids(options: &Document, field: WrittenField) -> bool {
    let is_enforced = !options.get_str("validationLevel").is_ok_and(|l| l == "off")
        && !options
            .get_str("validationAction")
            .is_ok_and(|a| a == "warn");
    is_enforced && (options.get_document("validator")).is_ok_and(|query| by_query(query, field))
}

fn parts<'a>(of: &'a Document, name: &str) -> impl Iterator<Item = &'a Document> {
    (of.get_array(name).into_iter().flatten()).filter_map(Bson::as_document)
}

/// Whether there are alternatives, and each of them forbids it.
fn all_forbid<'a>(
    parts: impl Iterator<Item = &'a Document>,
    forbids: impl Fn(&Document) -> bool,
) -> bool {
    parts.map(forbids).min() == Some(true)
}

fn demands_absence(condition: &Bson) -> bool {
    let exists = condition.as_document().and_then(|c| c.get("$exists"));
    *condition == Bson::Null || matches!(exists, Some(Bson::Boolean(false) | Bson::Int32(0)))
}

fn by_query(query: &Document, field: WrittenField) -> bool {
    let parents = field
        .path
        .match_indices('.')
        .map(|(dot, _)| &field.path[..dot]);
    let mut conditions = parents
        .chain([field.path])
        .filter_map(|path| query.get(path));
    conditions.any(demands_absence)
        || (query.get_document("$jsonSchema")).is_ok_and(|schema| by_schema(schema, field))
        || parts(query, "$and").any(|part| by_query(part, field))
        || all_forbid(parts(query, "$or"), |part| by_query(part, field))
}

fn by_schema(schema: &Document, field: WrittenField) -> bool {
    let (name, rest) = match field.path.split_once('.') {
        Some((name, path)) => (name, Some(WrittenField { path, ..field })),
        None => (field.path, None),
    };
    // A pattern that we cannot read may match.
    let matches =
        |(pattern, _): &(&String, _)| Regex::new(pattern).map_or(true, |p| p.is_match(name));
    let patterns = schema
        .get_document("patternProperties")
        .into_iter()
        .flatten();
    let named = schema
        .get_document("properties")
        .ok()
        .and_then(|all| all.get(name));
    let mut of_field = named
        .into_iter()
        .chain(patterns.filter(matches).map(|(_, schema)| schema));
    let of_field = of_field.next().or(schema.get("additionalProperties"));
    let not = schema.get_document("not").ok().filter(|not| not.len() == 1);
    let must_lack = not.and_then(|not| not.get_array("required").ok());
    let refuses = |schema: &Bson| match rest {
        Some(rest) => {
            refuses_type(schema, Some("object"))
                || schema
                    .as_document()
                    .is_some_and(|inner| by_schema(inner, rest))
        }
        None => refuses_type(schema, field.bson_type),
    };
    of_field.is_some_and(refuses)
        || must_lack.is_some_and(|names| *names == [name.into()])
        || parts(schema, "allOf").any(|part| by_schema(part, field))
        || ["anyOf", "oneOf"]
            .iter()
            .any(|name| all_forbid(parts(schema, name), |p| by_schema(p, field)))
}

fn refuses_type(schema: &Bson, bson_type: Option<&str>) -> bool {
    let types = schema
        .as_document()
        .and_then(|s| s.get("bsonType").or(s.get("type")));
    match (types, bson_type) {
        (Some(Bson::String(only)), Some(ours)) => only != ours,
        (Some(Bson::Array(types)), Some(ours)) => !types.contains(&ours.into()),
        _ => *schema == Bson::Boolean(false),
    }
}

#[cfg(test)]
mod tests {
    use mongodb::bson::doc;

    use super::WrittenField;

    fn written<'a>(path: &'a str, bson_type: Option<&'a str>) -> WrittenField<'a> {
        WrittenField { path, bson_type }
    }

    #[test]
    fn a_subfield_is_judged_by_its_parents_and_by_its_type_if_that_is_known() {
        let parent = |schema| doc! {"$jsonSchema": {"properties": {"a": schema}}};
        let typed = |name: &str| parent(doc! {"properties": {"b": {"bsonType": name}}});
        for (validator, forbids_date, forbids_any) in [
            (parent(doc! {}), false, false),
            (parent(doc! {"additionalProperties": false}), true, true),
            (parent(doc! {"bsonType": "string"}), true, true),
            (parent(doc! {"bsonType": ["null", "object"]}), false, false),
            (typed("date"), false, false),
            (typed("string"), true, false),
            (doc! {"a": {"$exists": false}}, true, true),
            (doc! {"a.b": null}, true, true),
            (doc! {"a.bc": null, "b": null}, false, false),
        ] {
            let options = doc! {"validator": validator};
            let forbids = |bson_type| super::forbids(&options, written("a.b", bson_type));
            assert_eq!(forbids(Some("date")), forbids_date, "{options}");
            assert_eq!(forbids(None), forbids_any, "{options}");
        }
    }

    #[test]
    fn only_a_validator_that_is_sure_to_refuse_the_field_forbids_it() {
        let closed = doc! {"additionalProperties": false, "properties": {"name": {}}};
        let schema = |schema| doc! {"$jsonSchema": schema};
        let with = |name: &str, value| {
            let mut wider = closed.clone();
            wider.insert(name, value);
            schema(wider)
        };
        for (validator, forbids) in [
            (schema(closed.clone()), true),
            (schema(doc! {"allOf": [{}, &closed]}), true),
            (schema(doc! {"anyOf": [{}, &closed]}), false),
            (schema(doc! {"not": {"required": ["x"]}}), true),
            (schema(doc! {"not": {"required": ["x", "y"]}}), false),
            (schema(doc! {"required": ["name"]}), false),
            (
                with("properties", doc! {"x": {"bsonType": "object"}}),
                false,
            ),
            (with("properties", doc! {"x": {"bsonType": "string"}}), true),
            (with("patternProperties", doc! {"^x": {}}), false),
            (with("patternProperties", doc! {"^y": {}}), true),
            (
                doc! {"$and": [{"name": "a"}, {"x": {"$exists": false}}]},
                true,
            ),
            (
                doc! {"$or": [{"name": "a"}, {"x": {"$exists": false}}]},
                false,
            ),
            (doc! {"name": {"$exists": true}}, false),
        ] {
            let mut options = doc! {"validator": validator};
            let field = written("x", Some("object"));
            assert_eq!(super::forbids(&options, field), forbids, "{options}");
            options.insert("validationAction", "warn");
            assert!(!super::forbids(&options, field));
        }
    }
}
