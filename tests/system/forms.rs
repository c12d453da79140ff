use base64::prelude::*;
use lapin::BasicProperties;
use serde_json::Value;

use crate::support::Scene;

#[tokio::test]
async fn every_message_form_gives_its_stated_result() {
    let forms = include_str!("../data/message-forms.jsonl").lines();
    let forms: Vec<Value> = forms
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    let body = |form: &Value| {
        BASE64_STANDARD
            .decode(form["body_base64"].as_str().unwrap())
            .unwrap()
    };
    let message = |form: &Value| {
        let mut properties = BasicProperties::default();
        if let Some(kind) = form["properties"]["content_type"].as_str() {
            properties = properties.with_content_type(kind.into());
        }
        if let Some(encoding) = form["properties"]["content_encoding"].as_str() {
            properties = properties.with_content_encoding(encoding.into());
        }
        (body(form), properties)
    };
    let scene = Scene::new().await;
    scene
        .publish_raw(&scene.name, forms.iter().map(message))
        .await;
    scene.ingest([]).await;

    let mut expected: Vec<_> = forms
        .iter()
        .filter_map(|f| f["documents"].as_array())
        .flatten()
        .collect();
    expected.sort_by_key(|document| document["name"].as_str());
    assert_eq!(
        serde_json::json!(scene.documents().await),
        serde_json::json!(expected)
    );

    let bad: Vec<_> = forms
        .iter()
        .filter(|form| form["reason"].is_string())
        .collect();
    let rejects = scene.rejects().await;
    assert_eq!(rejects.len(), bad.len());
    for (form, (dead_body, why)) in bad.into_iter().zip(rejects) {
        let [reason, mention] =
            ["reason", "detail_mentions"].map(|field| form[field].as_str().unwrap());
        assert!(
            why.starts_with(reason) && why.to_lowercase().contains(mention),
            "{}: {why}",
            form["form"]
        );
        assert_eq!(dead_body, body(form));
    }
}
