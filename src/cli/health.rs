use std::net::{Ipv4Addr, Ipv6Addr};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use itertools::Itertools;
use serde_json::json;

use super::output::{Format, printable};
use super::success_if;
use crate::settings::Settings;

const DEADLINE: Duration = Duration::from_secs(4);

pub fn run(format: Format, settings: &Settings) -> anyhow::Result<ExitCode> {
    // Not a usage error: Docker reserves a health check's exit code 2.
    let mut address = settings
        .http
        .listen
        .context("http.listen is off, so there is nothing to ask")?;
    if address.ip().is_unspecified() {
        address.set_ip(if address.is_ipv4() {
            Ipv4Addr::LOCALHOST.into()
        } else {
            Ipv6Addr::LOCALHOST.into()
        });
    }
    let request = ureq::get(format!("http://{address}/readyz"))
        .config()
        .proxy(None)
        .http_status_as_error(false)
        .timeout_global(Some(DEADLINE));
    let mut response = request
        .build()
        .call()
        .with_context(|| format!("no worker answers at {address}"))?;
    let ready = response.status().is_success();
    let detail = response.body_mut().read_to_string()?;
    format.report(
        json!({"ready": ready, "detail": detail.trim()}),
        detail.trim().lines().map(printable).join("\n"),
    )?;
    Ok(success_if(ready))
}
