//! The contender: the real binary, with its default settings.

use std::net::TcpListener;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::process::{Child, Command};

use crate::rig::{Rig, Run, cpu_micros};
use crate::workload::Workload;

pub const BINARY: &str = env!("CARGO_BIN_EXE_company-worker");

pub struct Worker {
    child: Child,
    pid: String,
    metrics_url: String,
}

impl Worker {
    pub fn start(rig: &Rig) -> Result<Self> {
        let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
        let child = Command::new(BINARY)
            .arg("run")
            .env("COMPANY_WORKER__AMQP__URL", &rig.amqp_url)
            .env("COMPANY_WORKER__MONGO__URL", &rig.mongo_url)
            .env("COMPANY_WORKER__HTTP__LISTEN", address.to_string())
            .env("COMPANY_WORKER__LOG__LEVEL", "error")
            .stdin(Stdio::null())
            .kill_on_drop(true)
            .spawn()?;
        Ok(Self {
            pid: child.id().context("the worker ended")?.to_string(),
            child,
            metrics_url: format!("http://{address}/metrics"),
        })
    }

    /// Zero until the worker listens.
    pub fn metric(&mut self, name: &str) -> Result<usize> {
        ensure!(self.child.try_wait()?.is_none(), "the worker ended");
        let Ok(mut response) = ureq::get(&self.metrics_url)
            .config()
            .proxy(None)
            .build()
            .call()
        else {
            return Ok(0);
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

/// Timed from before the processes start to their last ack.
pub async fn run(rig: &Rig, workload: &Workload, replicas: usize) -> Result<Run> {
    rig.fill_collection(&workload.before).await?;
    rig.fill_queue(&workload.bodies).await?;
    let messages = workload.bodies.len();
    let mut workers = Vec::new();
    let work = async {
        workers = (0..replicas)
            .map(|_| Worker::start(rig))
            .collect::<Result<_>>()?;
        let (mut acked, began) = (0, Instant::now());
        while acked < messages {
            // Asking costs CPU too, so it gets frequent only near the end.
            let left = began
                .elapsed()
                .mul_f64((messages - acked) as f64 / acked.max(1) as f64);
            tokio::time::sleep(
                (left / 3).clamp(Duration::from_millis(5), Duration::from_millis(100)),
            )
            .await;
            acked = workers
                .iter_mut()
                .map(|w| w.metric("messages_acked_total"))
                .sum::<Result<_>>()?;
        }
        Ok(())
    };
    let mut run = rig.measure(messages, work).await?;
    for worker in workers {
        run.worker_cpu += cpu_micros(&worker.pid)? / messages as f64;
        run.peak_mib = run.peak_mib.max(worker.peak_mib()?);
        worker.stop().await?;
    }
    rig.check_queue_is_empty().await?;
    rig.check_collection(workload, replicas == 1).await?;
    Ok(run)
}
