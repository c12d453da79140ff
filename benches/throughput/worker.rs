//! The contender: the real binary, with its default settings.

use std::net::TcpListener;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use mongodb::IndexModel;
use mongodb::bson::doc;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::process::{Child, Command};

use crate::quota;
use crate::record::DETAIL_RULES;
use crate::rig::{Rig, Run, cpu_micros};
use crate::workload::Workload;

const ACKED: &str = "messages_acked_total";

#[derive(Clone)]
pub struct Setup {
    /// Another build than the one that is measured.
    pub binary: Option<PathBuf>,
    pub replicas: usize,
    pub amqp_url: Option<String>,
    pub mongo_url: Option<String>,
    /// How many numbered fields have a rule.
    pub numbered_fields: usize,
    /// For `record.sources`.
    pub sources: &'static [&'static str],
    /// The field `code` identifies a company.
    pub has_identifier: bool,
    /// With one, each replica runs in a container with a CPU quota.
    pub image: Option<&'static str>,
}

impl Default for Setup {
    fn default() -> Self {
        Self {
            binary: None,
            replicas: 1,
            amqp_url: None,
            mongo_url: None,
            numbered_fields: 0,
            sources: &[],
            has_identifier: false,
            image: None,
        }
    }
}

pub struct Worker {
    child: Child,
    pid: String,
    metrics_url: String,
    /// Used if it runs in a container.
    container: String,
}

impl Worker {
    pub fn start(rig: &Rig, setup: &Setup, has_details: bool) -> Result<Self> {
        let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
        let settings = [
            (
                "AMQP__URL",
                setup.amqp_url.as_ref().unwrap_or(&rig.amqp_url).as_str(),
            ),
            (
                "MONGO__URL",
                setup.mongo_url.as_ref().unwrap_or(&rig.mongo_url),
            ),
            ("HTTP__LISTEN", &address.to_string()),
            ("LOG__LEVEL", "error"),
        ];
        let mut variables = settings
            .map(|(key, value)| (format!("COMPANY_WORKER__{key}"), value.into()))
            .to_vec();
        let rule = |index| {
            (
                format!("COMPANY_WORKER__RECORD__MERGE__F{index}"),
                "newest".into(),
            )
        };
        variables.extend((0..setup.numbered_fields).map(rule));
        if !setup.sources.is_empty() {
            variables.push((
                "COMPANY_WORKER__RECORD__SOURCES".into(),
                setup.sources.join(","),
            ));
        }
        if setup.has_identifier {
            for (key, value) in [("IDENTIFIERS", "code"), ("MERGE__CODE", "newest")] {
                variables.push((format!("COMPANY_WORKER__RECORD__{key}"), value.into()));
            }
        }
        let rules = DETAIL_RULES.iter().filter(|_| has_details);
        variables.extend(rules.map(|(key, rule)| {
            (
                format!("COMPANY_WORKER__RECORD__MERGE__{key}"),
                rule.to_string(),
            )
        }));
        let container = format!("company-worker-bench-{}", address.port());
        let binary = setup.binary.as_ref().unwrap_or(&rig.binary);
        let mut command = match setup.image {
            Some(image) => quota::command(image, &container, binary, &variables).into(),
            None => Command::new(binary),
        };
        let child = command
            .arg("run")
            .envs(variables)
            .stdin(Stdio::null())
            .kill_on_drop(true)
            .spawn()?;
        Ok(Self {
            pid: child.id().context("the worker ended")?.to_string(),
            child,
            metrics_url: format!("http://{address}/metrics"),
            container,
        })
    }

    /// Waits until it is ready, and from then on measures the worker and not Docker's client.
    async fn await_container(&mut self) -> Result<()> {
        while self.metric("ready")? == 0 {
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
        self.pid = quota::pid(&self.container)?;
        Ok(())
    }

    pub fn ensure_running(&mut self) -> Result<()> {
        ensure!(self.child.try_wait()?.is_none(), "the worker ended");
        Ok(())
    }

    /// Zero until the worker listens.
    pub fn metric(&mut self, name: &str) -> Result<usize> {
        Ok(self.exact_metric(name)? as usize)
    }

    pub fn exact_metric(&mut self, name: &str) -> Result<f64> {
        self.ensure_running()?;
        let Ok(mut response) = ureq::get(&self.metrics_url)
            .config()
            .proxy(None)
            .build()
            .call()
        else {
            return Ok(0.0);
        };
        let (text, prefix) = (
            response.body_mut().read_to_string()?,
            format!("company_worker_{name} "),
        );
        Ok(text
            .lines()
            .find_map(|line| line.strip_prefix(&prefix))
            .context("no such metric")?
            .parse()?)
    }

    fn peak_mib(&self) -> Result<f64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.pid))?;
        let line = status
            .lines()
            .find_map(|line| line.strip_prefix("VmHWM:"))
            .context("no VmHWM")?;
        Ok(line.trim_end_matches("kB").trim().parse::<f64>()? / 1024.0)
    }

    pub async fn stop(mut self) -> Result<()> {
        kill(Pid::from_raw(self.pid.parse()?), Signal::SIGTERM)?;
        ensure!(
            self.child.wait().await?.success(),
            "the worker did not drain"
        );
        Ok(())
    }
}

fn total(workers: &mut [Worker], metric: &str) -> Result<usize> {
    workers.iter_mut().map(|worker| worker.metric(metric)).sum()
}

fn cpu(workers: &[Worker]) -> Result<f64> {
    workers.iter().map(|worker| cpu_micros(&worker.pid)).sum()
}

/// Empties a full queue, timed from before the processes start to their last ack. Containers are
/// slow to start, so they are timed from when all are ready, on what has not reached them by then.
pub async fn run(rig: &Rig, workload: &Workload, setup: &Setup) -> Result<Run> {
    match &workload.stored {
        Some(stored) => rig.restore_documents(stored).await?,
        None => rig.fill_collection(&workload.before).await?,
    }
    if setup.has_identifier {
        let index = IndexModel::builder().keys(doc! {"code": 1}).build();
        rig.companies().create_index(index).await?;
    }
    rig.fill_queue(&workload.bodies, workload.has_brokers_time)
        .await?;
    let (messages, replicas) = (workload.bodies.len(), setup.replicas);
    let start = || (0..replicas).map(|_| Worker::start(rig, setup, workload.has_details()));
    let mut workers = Vec::new();
    if setup.image.is_some() {
        workers = start().collect::<Result<_>>()?;
        for worker in &mut workers {
            worker.await_container().await?;
        }
    }
    let held = total(&mut workers, "messages_in_flight")?;
    let (acked_before, cpu_before) = (total(&mut workers, ACKED)?, cpu(&workers)?);
    let unacked = messages - acked_before;
    let timed = (unacked.checked_sub(held)).context("too few messages for these replicas")?;
    let work = async {
        if workers.is_empty() {
            workers = start().collect::<Result<_>>()?;
        }
        let (mut done, began) = (0, Instant::now());
        while done < unacked {
            // Asking costs the worker CPU, so it gets frequent only near the end.
            let left = (began.elapsed()).mul_f64((unacked - done) as f64 / done.max(1) as f64);
            let pause = (left / 3).clamp(Duration::from_millis(5), Duration::from_millis(100));
            tokio::time::sleep(pause).await;
            done = total(&mut workers, ACKED)? - acked_before;
        }
        Ok(())
    };
    let mut run = rig.measure(timed, work).await?;
    run.worker_cpu = (cpu(&workers)? - cpu_before) / timed as f64;
    for worker in workers {
        run.peak_mib = run.peak_mib.max(worker.peak_mib()?);
        worker.stop().await?;
    }
    rig.verify_queue_is_empty().await?;
    rig.verify_collection(workload, replicas == 1).await?;
    Ok(run)
}
