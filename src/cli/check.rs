use std::process::ExitCode;

use itertools::Itertools;
use serde_json::json;

use super::other_rules;
use super::output::{Format, printable};
use super::roles::Roles;
use super::success_if;
use crate::daemon::Input;
use crate::finding::{Finding, Status};
use crate::lock::Locks;
use crate::merge::Rules;
use crate::settings::Settings;

pub async fn run(format: Format, settings: &Settings) -> anyhow::Result<ExitCode> {
    let store = settings.store();
    let locks = Locks::new(&settings.mongo);
    let (broker, database, locks, beats) = tokio::join!(
        diagnose_inputs(&settings.inputs),
        store.diagnose_fully(),
        locks.diagnose(),
        other_rules::heartbeats(settings)
    );
    let roster = beats.replicas();
    // Invalid settings would have stopped the command before this point.
    let mut findings = vec![Finding::ok("settings", "valid")];
    findings.push(Finding::ok("rules", describe(&settings.rules)));
    findings.extend(other_rules::compare(
        &beats,
        &settings.rules,
        settings.has_settings,
    ));
    findings.extend(broker.into_iter().chain(database).chain(locks));

    for input in &settings.inputs {
        findings.extend(Roles::of(input, &roster).finding());
    }
    for finding in &findings {
        let Finding { check, detail, .. } = finding;
        let status = match finding.status {
            Status::Ok => "ok",
            Status::Warn => "warn",
            Status::Fail => "FAIL",
        };
        let mut line = format!("{status:<4}  {check:<20}  ");
        if let Some(name) = &finding.input {
            line += &format!("input {name}: ");
        }
        line += detail;
        if let Some(remedy) = &finding.remedy {
            line += &format!(" -> {remedy}");
        }
        format.report(json!(finding), printable(&line))?;
    }
    let has_failed = findings.iter().any(|f| f.status == Status::Fail);
    Ok(success_if(!has_failed))
}

/// Diagnoses every input. A finding about the broker as a whole is reported only once.
async fn diagnose_inputs(inputs: &[Input]) -> Vec<Finding> {
    let found =
        futures_util::future::join_all(inputs.iter().map(|input| input.broker.diagnose())).await;
    let mut findings = Vec::new();
    for (input, of_input) in inputs.iter().zip(found) {
        for mut finding in of_input {
            let is_shared =
                finding.check.starts_with("rabbitmq") && finding.check != "rabbitmq permissions";
            finding.input = (inputs.len() > 1 && !is_shared).then(|| input.name.clone());
            findings.push(finding);
        }
    }
    let identity = |f: &Finding| (f.check, f.detail.clone(), f.input.clone());
    findings.into_iter().unique_by(identity).collect()
}

fn describe(rules: &Rules) -> String {
    let mut parts = vec![
        format!("key {}", rules.key.join(" + ")),
        rules.table.iter().join(", "),
    ];
    for field in rules.identifier_fields() {
        parts.push(format!("identifier {}", field.path));
    }
    if rules.timestamps {
        parts.push("timestamps".into());
    }
    let corrections = rules.corrections.count();
    if corrections > 0 {
        parts.push(format!("corrections: {corrections}"));
    }
    parts.push(format!("fingerprint {}", rules.fingerprint()));
    parts.join("; ")
}
