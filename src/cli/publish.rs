use std::fs::File;
use std::io::{self, Read};
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Context;
use clap::builder::NonEmptyStringValueParser as NonEmpty;
use encoding_rs::Encoding;
use serde_json::json;
use tokio::runtime::Handle;
use tokio::task::block_in_place;

use super::output::{self, Format};
use super::{Usage, diff, success_if};
use crate::amqp::Queue;
use crate::decode::{self, Dates, Mapping};
use crate::settings::Settings;
use crate::text::counted;
use crate::tools::publish::{self, Choices, Diff, EncodedRecord, Faults, Reader, Windows};

#[derive(clap::Args)]
pub struct Args {
    /// Files to publish; - is standard input
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Read the files with this input's root, fields and source
    #[arg(long, value_name = "NAME")]
    input: Option<String>,
    /// The column or path that holds a field, as in name=company; may be repeated
    #[arg(long, value_name = "FIELD=PATH", value_parser = field_and_path)]
    field: Vec<(String, String)>,
    /// Where the records are in a JSON file, such as data.list; * is every value
    ///
    /// It applies to each top-level value of the file.
    #[arg(long, value_name = "PATH", value_parser = NonEmpty::new())]
    root: Option<String>,
    /// The sheet of a workbook [default: the first visible one]
    #[arg(long, value_name = "NAME")]
    sheet: Option<String>,
    /// Split the text of list fields at any of these characters
    #[arg(long, value_name = "CHARS", value_parser = NonEmpty::new())]
    split: Option<String>,
    /// A source to add to each record; may be repeated
    #[arg(long, value_name = "SITE")]
    source: Vec<String>,
    /// The stamp of records that have none, such as 2023-05-01T00:00:00Z [default: now]
    #[arg(long, value_name = "TIME")]
    observed_at: Option<String>,
    /// The files' charset, such as gb18030 [default: by the byte order mark, else UTF-8]
    #[arg(long, value_parser = |label: &str| decode::charset(label).ok_or("unknown charset"))]
    encoding: Option<&'static Encoding>,
    /// The most records to publish in a second
    #[arg(long, value_name = "N")]
    rate: Option<NonZeroU32>,
    /// Print the cleaned records as JSON Lines, and publish nothing; needs no server
    #[arg(long)]
    dry_run: bool,
    /// Say what the records would change in the stored companies, and publish nothing
    ///
    /// Each record is compared with the collection as it is, and no validator is tried.
    #[arg(long)]
    diff: bool,

    #[command(flatten)]
    format: Format,
}

fn field_and_path(text: &str) -> Result<(String, String), &'static str> {
    let parts = text.split_once('=');
    let (field, path) = parts.ok_or("write it as FIELD=PATH, as in name=company")?;
    Ok((field.into(), path.into()))
}

impl Args {
    fn choices(&self, settings: &Settings) -> anyhow::Result<Choices> {
        let base = match &self.input {
            Some(name) => {
                let input = settings.input(name).context("--input")?;
                &input.mapping
            }
            None => &settings.mapping,
        };

        Ok(Choices {
            base: base.clone(),
            fields: self.field.clone(),
            root: self.root.clone(),
            sheet: self.sheet.clone(),
            separators: self.split.iter().flat_map(|text| text.chars()).collect(),
            sources: self.source.clone(),
            observed_at: self.observed_at.clone(),
            encoding: self.encoding,
        })
    }
}

pub async fn run(args: Args, settings: Settings) -> anyhow::Result<ExitCode> {
    let choices = args.choices(&settings).map_err(Usage)?;
    let reader = Reader::new(choices, settings.decoder()).map_err(Usage)?;
    if args.observed_at.is_some() && !settings.rules.reads_observed_at() {
        output::note("--observed-at does not apply, since no field has the rule newest");
    }
    if args.diff {
        return compare(args, reader, &settings).await;
    } else if args.dry_run {
        let names = Mapping::identity(&settings.rules);
        let mut print = |message: EncodedRecord| {
            output::json_line(names.to_json(&message.record, &settings.rules, Dates::Text))
        };
        return Ok(exit_code(read_files(&args, &reader, &mut print)?));
    }

    let (format, rate) = (args.format, args.rate);
    let read = move |out: &mut Windows| read_files(&args, &reader, &mut |m| out.push(m));
    let on_blocked = |why| output::note(format_args!("waiting: {why}"));
    let (published, faults) = publish::publish(&settings.broker, rate, read, on_blocked).await?;
    let (queue, bad_rows) = (settings.broker.queue_name(Queue::Work), faults.bad_rows);
    format.report(
        json!({"published": published, "bad_rows": bad_rows, "bad_files": faults.bad_files}),
        format_args!(
            "published {} to {queue}; {}",
            counted(published as u64, "record"),
            counted(bad_rows, "bad row")
        ),
    )?;
    Ok(exit_code(faults))
}

async fn compare(args: Args, reader: Reader, settings: &Settings) -> anyhow::Result<ExitCode> {
    let (mut diff, runtime) = (Diff::new(settings.store()).await?, Handle::current());
    let mut push = |message: EncodedRecord| runtime.block_on(diff.push(message.record));
    let faults = block_in_place(|| read_files(&args, &reader, &mut push))?;
    diff::report(&diff.finish().await?, &settings.rules, args.format)?;
    Ok(exit_code(faults))
}

fn exit_code(faults: Faults) -> ExitCode {
    success_if(faults.bad_rows + faults.bad_files == 0)
}

/// Reads the files in turn. One that cannot be read is reported and counted, and the rest go on.
fn read_files(
    args: &Args,
    reader: &Reader,
    sink: &mut dyn FnMut(EncodedRecord) -> anyhow::Result<()>,
) -> anyhow::Result<Faults> {
    let mut faults = Faults::default();
    for path in &args.files {
        let size = path.metadata().ok().filter(|file| file.is_file());
        let bar = output::progress(size.map(|file| file.len()));
        if args.dry_run {
            bar.set_draw_target(indicatif::ProgressDrawTarget::hidden());
        }
        let name = output::printable(&path.display().to_string());
        bar.set_message(name.clone());
        let remark = |text| bar.suspend(|| output::note(format_args!("{name}: {text}")));
        match open(path) {
            Ok(input) => reader.read(bar.wrap_read(input), &mut faults, &remark, sink)?,
            Err(error) => {
                remark(error.to_string());
                faults.bad_files += 1;
            }
        }
    }
    Ok(faults)
}

fn open(path: &Path) -> io::Result<Box<dyn Read>> {
    Ok(if path == Path::new("-") {
        Box::new(io::stdin())
    } else {
        Box::new(File::open(path)?)
    })
}
