//! Reads a collection's validator, as far as that is possible without trying it on a document.

use mongodb::bson::{Bson, Document};
use regex::Regex;

/// Whether a collection with these options refuses every document that has this top-level object.
pub fn forbids(options: &Document, field: &str) -> bool {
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

fn by_query(query: &Document, field: &str) -> bool {
    let exists = query
        .get_document(field)
        .ok()
        .and_then(|c| c.get("$exists"));
    matches!(exists, Some(Bson::Boolean(false) | Bson::Int32(0)))
        || query.get(field) == Some(&Bson::Null)
        || (query.get_document("$jsonSchema")).is_ok_and(|schema| by_schema(schema, field))
        || parts(query, "$and").any(|part| by_query(part, field))
        || all_forbid(parts(query, "$or"), |part| by_query(part, field))
}

fn by_schema(schema: &Document, field: &str) -> bool {
    // A pattern that we cannot read may match.
    let matches =
        |(pattern, _): &(&String, _)| Regex::new(pattern).map_or(true, |p| p.is_match(field));
    let patterns = schema
        .get_document("patternProperties")
        .into_iter()
        .flatten();
    let named = schema
        .get_document("properties")
        .ok()
        .and_then(|all| all.get(field));
    let mut of_field = named
        .into_iter()
        .chain(patterns.filter(matches).map(|(_, schema)| schema));
    let of_field = of_field.next().or(schema.get("additionalProperties"));
    let not = schema.get_document("not").ok().filter(|not| not.len() == 1);
    let must_lack = not.and_then(|not| not.get_array("required").ok());
    of_field.is_some_and(refuses_objects)
        || must_lack.is_some_and(|names| *names == [field.into()])
        || parts(schema, "allOf").any(|part| by_schema(part, field))
        || ["anyOf", "oneOf"]
            .iter()
            .any(|name| all_forbid(parts(schema, name), |p| by_schema(p, field)))
}

fn refuses_objects(schema: &Bson) -> bool {
    let types = schema
        .as_document()
        .and_then(|s| s.get("bsonType").or(s.get("type")));
    match types {
        Some(Bson::String(only)) => only != "object",
        Some(Bson::Array(types)) => !types.contains(&"object".into()),
        _ => *schema == Bson::Boolean(false),
    }
}

#[cfg(test)]
mod tests {
    use mongodb::bson::doc;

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
            assert_eq!(super::forbids(&options, "x"), forbids, "{options}");
            options.insert("validationAction", "warn");
            assert!(!super::forbids(&options, "x"));
        }
    }
}
