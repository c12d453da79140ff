use std::process::ExitCode;
use std::time::Duration;

use anyhow::{anyhow, bail};
use itertools::Itertools;
use serde::Serialize;
use serde_json::json;
use tokio::time::Instant;

use super::other_rules;
use super::output::{self, Format, printable_lines};
use super::roles::Roles;
use super::{Usage, success_if};
use crate::amqp::{self, Connection, Queue};
use crate::daemon::Input;
use crate::settings::Settings;

/// How long the queues must stay empty. The management API's counts can be 10 s old: by default a
/// queue reports every 5 s, and its reports are collected every 5 s.
const QUIET_FOR: Duration = Duration::from_secs(12);
/// How long the management API may give no count of unacked messages before `--wait` fails.
const WAIT_FOR_COUNTS: Duration = Duration::from_secs(70);
const POLL_INTERVAL: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Args {
    /// First wait until no input has a message waiting or unacked; needs amqp.management_url
    ///
    /// That must last for 12 s, since the management API's counts can lag by twice the broker's
    /// collect_statistics_interval.
    #[arg(long)]
    wait: bool,
    #[command(flatten)]
    format: Format,
}

#[derive(Default, Serialize)]
struct InputStatus {
    queue: String,
    /// Messages that no consumer holds.
    queue_depth: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    unacked: Option<u64>,
    consumers: u32,
    dead_letters: u32,
    #[serde(skip)]
    is_declared: bool,
    #[serde(skip)]
    management_error: Option<amqp::Error>,
}

pub async fn run(args: Args, settings: &Settings) -> anyhow::Result<ExitCode> {
    if args.wait && !settings.broker.has_management() {
        bail!(Usage(anyhow!(
            "--wait needs amqp.management_url, because AMQP cannot count the messages that workers hold"
        )));
    }
    if args.wait {
        wait_until_idle(async |verify| of_all(&settings.inputs, verify).await).await?;
    }
    let store = settings.store();
    let (queues, companies, beats) = tokio::join!(
        of_all(&settings.inputs, true),
        store.count(),
        other_rules::heartbeats(settings)
    );
    let roster = beats.replicas();

    let (mut row, mut lines, mut errors) = (json!({}), Vec::new(), Vec::new());
    match queues {
        Ok(all) => {
            let mut rows = Vec::new();
            for (input, queues) in settings.inputs.iter().zip(&all) {
                if all.len() > 1 {
                    lines.push(format!("input         {}", input.name));
                }
                lines.extend(describe(queues));
                let roles = Roles::of(input, &roster);
                lines.extend(roles.describe());
                if all.len() > 1 {
                    lines.push(String::new());
                }
                errors.extend(queues.management_error.iter().map(ToString::to_string));
                let mut row = json!(queues);
                roles.add_to(&mut row);
                rows.push(row);
            }
            row = rows.first().cloned().unwrap_or(row);
            if rows.len() > 1 {
                for (row, input) in rows.iter_mut().zip(&settings.inputs) {
                    row["input"] = input.name.as_str().into();
                }
                row["inputs"] = rows.into();
            }
        }
        Err(error) => errors.push(error.to_string()),
    }
    match companies {
        Ok(count) => {
            row["companies"] = count.into();
            lines.push(format!("companies     {count}"));
        }
        Err(error) => errors.push(error.to_string()),
    }
    if !lines.is_empty() {
        args.format.report(row, printable_lines(&lines))?;
    }
    // Only this comparison needs the corrections, so a broken file of them is just a warning.
    if !beats.is_empty() {
        match settings.rules_with_corrections() {
            Ok(rules) => other_rules::warn(&beats, &rules, settings.has_settings),
            Err(error) => output::note(format_args!(
                "warning: cannot compare these rules with the replicas': {error:#}"
            )),
        }
    }
    for error in errors.iter().unique() {
        output::note(format_args!("error: {error}"));
    }
    Ok(success_if(errors.is_empty()))
}

fn describe(queues: &InputStatus) -> Vec<String> {
    let remark = if queues.is_declared {
        ""
    } else {
        " (not declared yet)"
    };
    let unacked = match queues.unacked {
        Some(count) => count.to_string(),
        None => "unknown; see amqp.management_url".into(),
    };
    vec![
        format!("queue         {}{remark}", queues.queue),
        format!(
            "queue depth   {} waiting, not counting those that workers hold",
            queues.queue_depth
        ),
        format!("unacked       {unacked}"),
        format!("consumers     {}", queues.consumers),
        format!("dead letters  {}", queues.dead_letters),
    ]
}

/// `verify` makes sure that a count of 0 is true, which is too costly for every poll.
async fn of_all(inputs: &[Input], verify: bool) -> Result<Vec<InputStatus>, amqp::Error> {
    futures_util::future::try_join_all(inputs.iter().map(|input| of_input(input, verify))).await
}

async fn of_input(Input { broker, .. }: &Input, verify: bool) -> Result<InputStatus, amqp::Error> {
    let connection = Connection::open(broker, "status").await?;
    let count = async |queue| {
        if verify {
            connection.count(queue).await
        } else {
            connection.inspect(queue).await
        }
    };
    let work = count(Queue::Work).await?;
    let dead = count(Queue::Dead).await?.unwrap_or_default();
    connection.close().await;
    let (is_declared, work) = (work.is_some(), work.unwrap_or_default());
    let unacked = if is_declared {
        let managed = broker.ask_management(Queue::Work).await.transpose();
        managed.map(|managed| managed?.messages_unacknowledged)
    } else {
        Ok(broker.has_management().then_some(0))
    };
    Ok(InputStatus {
        queue: broker.queue_name(Queue::Work).to_string(),
        queue_depth: work.ready,
        unacked: unacked.clone().ok().flatten(),
        consumers: work.consumers,
        dead_letters: dead.ready,
        is_declared,
        management_error: unacked.err(),
    })
}

async fn wait_until_idle(
    poll: impl AsyncFn(bool) -> Result<Vec<InputStatus>, amqp::Error>,
) -> anyhow::Result<()> {
    let (mut quiet_since, mut counted_at) = (None, Instant::now());
    loop {
        let may_end = quiet_since.is_some_and(|since: Instant| since.elapsed() >= QUIET_FOR);
        let all = poll(may_end).await?;
        if let Some(error) = all
            .iter()
            .find_map(|queues| queues.management_error.clone())
        {
            return Err(error.into());
        }
        if all.iter().all(|queues| queues.unacked.is_some()) {
            counted_at = Instant::now();
        }
        anyhow::ensure!(
            counted_at.elapsed() < WAIT_FOR_COUNTS,
            "RabbitMQ's management API gives no count of unacked messages; turn its metrics on"
        );
        let is_empty = |queues: &InputStatus| queues.queue_depth == 0 && queues.unacked == Some(0);
        if !all.iter().all(is_empty) {
            quiet_since = None;
        } else if may_end {
            return Ok(());
        } else {
            quiet_since.get_or_insert(Instant::now());
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn waiting_outlasts_the_oldest_count_that_the_management_api_can_give() {
        for lag in 0..=10 {
            // A worker takes the messages at the start, and holds them for a minute.
            let start = Instant::now();
            let poll = async |_| {
                let seems_held = (lag..lag + 60).contains(&start.elapsed().as_secs());
                Ok(vec![InputStatus {
                    unacked: Some(seems_held.into()),
                    ..InputStatus::default()
                }])
            };
            wait_until_idle(poll).await.unwrap();
            assert!((60..85).contains(&start.elapsed().as_secs()), "{lag}");
        }
    }
}
