use std::process::ExitCode;

use anyhow::ensure;
use base64::prelude::*;
use indexmap::IndexMap;
use serde_json::json;

use super::Usage;
use super::lock::exclusively;
use super::output::{self, Format, printable, printable_lines};
use crate::amqp::{self, DeadLetter, Disposal, Queue};
use crate::daemon::Input;
use crate::decode::Decoder;
use crate::merge::Rejection;
use crate::settings::Settings;
use crate::text::{self, counted};

const MAX_SUMMARY_ROWS: usize = 1000;
const SHOWN_BODY_BYTES: usize = 400;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print dead letters, and leave them in place
    #[command(after_help = "Example:\n  company-worker dead list --reason invalid --limit 10")]
    List {
        #[command(flatten)]
        choice: Choice,
        /// Print only how many there are of each input and cause, with an example
        #[arg(long)]
        summary: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Move dead letters back to their work queues
    #[command(after_help = "Example:\n  company-worker dead replay --input registry")]
    Replay(Removal),
    /// Delete dead letters
    #[command(after_help = "Example:\n  company-worker dead drop --reason too_large")]
    Drop(Removal),
}

#[derive(clap::Args)]
pub struct Choice {
    /// Only the letters of this input; may be repeated
    #[arg(long, value_name = "NAME")]
    input: Vec<String>,
    /// Only the letter with this id; may be repeated
    #[arg(long)]
    id: Vec<String>,
    /// Only letters with this reason: malformed, invalid, too_large, refused, unmatched, or one of the broker's
    #[arg(long)]
    reason: Vec<String>,
    /// At most this many, oldest first
    ///
    /// To keep the letters' order, it must still read past all that an earlier command has requeued.
    #[arg(long)]
    limit: Option<u64>,
}

#[derive(clap::Args)]
pub struct Removal {
    #[command(flatten)]
    choice: Choice,
    /// Every dead letter
    #[arg(long, required_unless_present_any = ["id", "reason", "limit", "input"])]
    all: bool,
    #[command(flatten)]
    format: Format,
}

pub async fn run(command: Command, settings: &Settings) -> anyhow::Result<ExitCode> {
    let (verb, disposal, removal) = match command {
        Command::List {
            choice,
            summary,
            format,
        } => return list(&choice, summary, format, settings).await,
        Command::Replay(removal) => ("replayed", Disposal::Replay, removal),
        Command::Drop(removal) => ("dropped", Disposal::Drop, removal),
    };
    let count = sweep(&removal.choice, disposal, settings, async |_, _| Ok(())).await?;
    let text = format!("{verb} {}", counted(count, "dead letter"));
    removal.format.report(json!({verb: count}), text)?;
    ensure!(
        count > 0 || removal.choice.id.is_empty(),
        "no dead letter has that id"
    );
    Ok(ExitCode::SUCCESS)
}

async fn list(
    choice: &Choice,
    summary: bool,
    format: Format,
    settings: &Settings,
) -> anyhow::Result<ExitCode> {
    let (decoder, mut causes) = (settings.decoder(), Causes::default());
    let visit = async |input: &Input, letter: &DeadLetter| {
        if !summary {
            return print(input, letter, format, &decoder).await;
        }
        causes.add(input, letter);
        Ok(())
    };
    if sweep(choice, Disposal::Keep, settings, visit).await? == 0 && !format.json {
        output::note("no dead letters");
    }
    causes.print(format)?;
    Ok(ExitCode::SUCCESS)
}

/// For each input, reason and cause, the detail of its oldest letter and the number of letters.
#[derive(Default)]
struct Causes(IndexMap<[String; 3], (String, u64)>);

impl Causes {
    fn add(&mut self, input: &Input, letter: &DeadLetter) {
        let [reason, mut detail] = [&letter.reason, &letter.detail].map(|t| text::excerpt(t, 1000));
        let mut key = [input.name.clone(), reason, Rejection::cause(&detail)];
        if self.0.len() >= MAX_SUMMARY_ROWS && !self.0.contains_key(&key) {
            detail = "(other details)".into();
            key[2] = detail.clone();
            // Another program's letters can each have a reason of their own.
            if self.0.len() >= 2 * MAX_SUMMARY_ROWS {
                key[1] = "(other reasons)".into();
            }
        }
        self.0.entry(key).or_insert((detail, 0)).1 += 1;
    }

    fn print(self, format: Format) -> anyhow::Result<()> {
        for ([input, reason, _], (detail, count)) in self.0.sorted_by(|_, a, _, b| b.1.cmp(&a.1)) {
            let row = json!({"input": input, "reason": reason, "detail": detail, "count": count});
            format.report(
                row,
                printable(&format!("{count:>7}  {input}  {reason}  {detail}")),
            )?;
        }
        Ok(())
    }
}

/// Calls `visit` for each chosen letter of each chosen input, and returns how many there were.
async fn sweep(
    choice: &Choice,
    disposal: Disposal,
    settings: &Settings,
    mut visit: impl AsyncFnMut(&Input, &DeadLetter) -> anyhow::Result<()>,
) -> anyhow::Result<u64> {
    for name in &choice.input {
        settings.input(name).map_err(Usage)?;
    }
    let (mut count, limit) = (0, choice.limit.unwrap_or(u64::MAX));
    for input in settings
        .inputs
        .iter()
        .filter(|input| allows(&choice.input, &input.name))
    {
        let (mut bar, left) = (None, limit - count);
        let choose = async |letter: &DeadLetter, total: u32| {
            if disposal != Disposal::Keep {
                bar.get_or_insert_with(|| output::progress(Some(total.into())))
                    .inc(1);
            }
            let is_chosen =
                allows(&choice.id, &letter.id) && allows(&choice.reason, &letter.reason);
            if is_chosen {
                count += 1;
                visit(input, letter).await?;
            }
            Ok(is_chosen)
        };
        let pass = amqp::sweep(
            &input.broker,
            settings.worker.spool(),
            disposal,
            left,
            choose,
        );
        if disposal == Disposal::Replay {
            let lock = format!("replay/{}", input.broker.queue_name(Queue::Dead));
            exclusively(lock, settings, pass).await?;
        } else {
            pass.await?;
        }
        if count == limit {
            break;
        }
    }
    Ok(count)
}

fn allows(wanted: &[String], value: &String) -> bool {
    wanted.is_empty() || wanted.contains(value)
}

async fn print(
    input: &Input,
    letter: &DeadLetter,
    format: Format,
    decoder: &Decoder,
) -> anyhow::Result<()> {
    let DeadLetter {
        id,
        reason,
        detail,
        time,
        message,
        ..
    } = letter;
    let message = message.load().await?;
    let readable = decoder.readable(&message.body, message.labels());
    let mut row = json!({"id": id, "reason": reason, "detail": detail, "time": time});
    match str::from_utf8(&message.body) {
        Ok(exact) => row["body"] = exact.into(),
        Err(_) => {
            row["body"] = readable.as_str().into();
            row["body_base64"] = BASE64_STANDARD.encode(&message.body).into();
        }
    }
    row["input"] = input.name.as_str().into();
    let mut origin = vec![format!("input={}", input.name)];
    for (name, value) in json!(letter.trace).as_object().into_iter().flatten() {
        if let Some(text) = value.as_str().filter(|text| !text.is_empty()) {
            origin.push(format!("{name}={text}"));
        }
        row[name] = value.clone();
    }
    let lines = [
        format!("{id}  {}  {reason}", time.as_deref().unwrap_or("-")),
        format!("    {}", origin.join("  ")),
        format!("    {detail}"),
        format!("    {}", text::excerpt(&readable, SHOWN_BODY_BYTES)),
    ];
    format.report(row, printable_lines(&lines))
}
