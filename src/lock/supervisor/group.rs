//! A command in a process group of its own, so that all it starts can be stopped with it.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, IsTerminal};
use std::process::ExitStatus;
use std::time::Duration;

use nix::sys::signal::{SigSet, Signal, killpg};
use nix::unistd::{Pid, getpgrp, tcgetpgrp, tcsetpgrp};
use tokio::process::Child;
use tokio::signal::unix::{self, SignalKind};
use tokio::time::{sleep, timeout};

use super::gate::Gate;

pub struct Group {
    pub id: Pid,
    child: Child,
    child_changes: unix::Signal,
    terminal: Option<File>,
}

impl Group {
    /// The command runs once the gate is opened.
    pub fn start(command: &[OsString], fence: i64) -> io::Result<(Self, Gate)> {
        let child_changes = unix::signal(SignalKind::child())?;
        // Ctrl-Z would suspend this process, and with it the lease's renewals. A handler prevents
        // that, and stays in place when its stream is dropped.
        drop(unix::signal(SignalKind::from_raw(Signal::SIGTSTP as i32))?);
        let (gate, child) = Gate::start(command, fence)?;
        let id = Pid::from_raw(child.id().ok_or(io::ErrorKind::NotFound)? as i32);
        let group = Self {
            id,
            child,
            child_changes,
            terminal: File::open("/dev/tty").ok(),
        };
        // In a pipeline another command may need the terminal, so ours gets it only on demand.
        if io::stdin().is_terminal() && io::stdout().is_terminal() {
            group.resume_in_foreground();
        }
        Ok((group, gate))
    }

    pub fn signal(&self, signal: Signal) {
        let _ = killpg(self.id, signal);
    }

    /// Waits for the command to end. Cancel-safe.
    pub async fn wait(&mut self) -> io::Result<ExitStatus> {
        loop {
            tokio::select! {
                status = self.child.wait() => return status,
                // The command may have been suspended, by Ctrl-Z or for lack of the terminal.
                // Resume it, since a suspended command would hold the lock for ever.
                _ = self.child_changes.recv() => self.resume_in_foreground(),
            }
        }
    }

    /// Ends the rest of the group: with SIGTERM, and after `grace` with SIGKILL.
    pub async fn stop(&mut self, grace: Duration) {
        self.signal(Signal::SIGTERM);
        self.signal(Signal::SIGCONT);
        let all_gone = async {
            let _ = self.child.wait().await;
            while killpg(self.id, None).is_ok() {
                sleep(Duration::from_millis(10)).await;
            }
        };
        if timeout(grace, all_gone).await.is_err() {
            self.signal(Signal::SIGKILL);
            let _ = self.child.wait().await;
        }
    }

    /// Resumes the command as the terminal's foreground job, unless another job is that now.
    fn resume_in_foreground(&self) {
        if self.pass_terminal(getpgrp(), self.id) {
            self.signal(Signal::SIGCONT);
        }
    }

    /// Passes the terminal to `to` if `from` has it. Returns whether `to` has it afterwards.
    fn pass_terminal(&self, from: Pid, to: Pid) -> bool {
        let Some(terminal) = &self.terminal else {
            return false;
        };
        if tcgetpgrp(terminal) == Ok(from) {
            // Changing the foreground job from the background suspends the caller, unless SIGTTOU
            // is blocked.
            let stop = SigSet::from(Signal::SIGTTOU);
            let _ = stop.thread_block().and_then(|()| tcsetpgrp(terminal, to));
            let _ = stop.thread_unblock();
        }
        tcgetpgrp(terminal) == Ok(to)
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.pass_terminal(self.id, getpgrp());
    }
}
