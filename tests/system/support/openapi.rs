//! Holds each answer of a lock route to `docs/openapi.json`.

use std::sync::LazyLock;

use serde_json::{Map, Value};

use super::Process;

pub static OPENAPI: LazyLock<Value> =
    LazyLock::new(|| serde_json::from_str(include_str!("../../../docs/openapi.json")).unwrap());

fn resolve(node: &Value) -> &Value {
    node["$ref"]
        .as_str()
        .map_or(node, |path| OPENAPI.pointer(&path[1..]).unwrap())
}

fn properties(schema: &Value) -> Map<String, Value> {
    let schema = resolve(schema);
    let parts = schema["allOf"]
        .as_array()
        .into_iter()
        .flatten()
        .flat_map(properties);
    parts
        .chain(
            schema["properties"]
                .as_object()
                .cloned()
                .unwrap_or_default(),
        )
        .collect()
}

fn assert_fits(value: &Value, schema: &Value) {
    let kind = match value {
        Value::Object(fields) => {
            let properties = properties(schema);
            assert_eq!(
                fields.len(),
                properties.len(),
                "{value} against {properties:?}"
            );
            return fields
                .iter()
                .for_each(|(name, field)| assert_fits(field, &properties[name]));
        }
        Value::Array(entries) => {
            return entries
                .iter()
                .for_each(|entry| assert_fits(entry, &schema["items"]));
        }
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "integer",
        Value::String(_) => "string",
    };
    assert!(
        schema["type"].to_string().contains(kind),
        "{value} against {schema}"
    );
}

impl Process {
    /// A GET for a null body, else a POST.
    pub async fn call(&self, path: &str, body: Value) -> (u16, Value) {
        let method = if body.is_null() { "get" } else { "post" };
        let (status, text) = self
            .request(path, (!body.is_null()).then(|| body.to_string()), None)
            .await;
        let answer = serde_json::from_str(&text).unwrap();
        let responses = &OPENAPI["paths"][path][method]["responses"];
        let response = responses
            .get(status.to_string())
            .or(responses.get(format!("{}XX", status / 100)));
        assert_fits(
            &answer,
            &resolve(response.unwrap())["content"]["application/json"]["schema"],
        );
        (status, answer)
    }
}
