use std::collections::BTreeSet;

use crate::support::Scene;

fn metric_names(text: &str) -> BTreeSet<&str> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    words
        .filter(|word| word.starts_with("company_worker_"))
        .collect()
}

#[tokio::test]
async fn the_alerts_and_the_dashboard_name_only_exported_metrics_and_the_docs_name_all() {
    let scene = Scene::new().await;
    let (_, exposition) = scene.worker().await.get("/metrics").await;
    let exported = metric_names(&exposition);
    for file in [
        include_str!("../../deploy/monitoring/alerts.yml"),
        include_str!("../../deploy/monitoring/dashboard.json"),
    ] {
        let named = metric_names(file);
        assert!(
            !named.is_empty() && named.is_subset(&exported),
            "{:?}",
            &named - &exported
        );
    }
    for line in exposition.lines().filter(|line| line.starts_with("# TYPE")) {
        let name = line
            .split(' ')
            .nth(2)
            .unwrap()
            .strip_prefix("company_worker_")
            .unwrap();
        assert!(
            include_str!("../../docs/operating.md").contains(&format!("`{name}")),
            "{name}"
        );
    }
}
