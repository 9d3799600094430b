//! Child processes whose output is kept, and which do not outlive their handle.

use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sys::ptrace;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::Pid;
use tempfile::NamedTempFile;

use crate::task::{TIMEOUT, wait_until, wait_up_to};

/// Runs a command to its end and returns its stdout. A failure is an error that quotes its stderr.
pub fn output_of(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| cannot_start(command))?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{command:?} failed ({}): {}", output.status, stderr.trim());
    Ok(String::from_utf8(output.stdout)?)
}

fn cannot_start(command: &Command) -> String {
    format!("cannot start {}: is it installed?", command.get_program().display())
}

/// A running child, killed on drop.
pub struct Process {
    child: Child,
    log: NamedTempFile,
}

impl Process {
    /// Its stdin stays open and silent; stdout and stderr go to [`Self::log`].
    pub fn spawn(command: &mut Command) -> Result<Self> {
        let log = NamedTempFile::new()?;
        command.stdin(Stdio::piped()).stdout(log.as_file().try_clone()?).stderr(log.as_file().try_clone()?);
        Ok(Self { child: command.spawn().with_context(|| cannot_start(command))?, log })
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// All that it has printed so far.
    pub fn log(&self) -> String {
        std::fs::read(self.log.path())
            .map_or_else(|error| format!("(log unreadable: {error})"), |log| String::from_utf8_lossy(&log).into())
    }

    pub fn signal(&mut self, signal: Signal) -> Result<()> {
        // Once it has been reaped, its id may be someone else's.
        self.ensure_running()?;
        Ok(kill(Pid::from_raw(self.id().cast_signed()), signal)?)
    }

    /// Stops every thread of that name, and no other, while `meanwhile` runs.
    pub fn with_thread_stalled<T>(&self, name: &str, meanwhile: impl FnOnce() -> T) -> Result<T> {
        let mut stalled = Vec::new();
        for task in std::fs::read_dir(format!("/proc/{}/task", self.id()))? {
            let task = task?;
            if std::fs::read_to_string(task.path().join("comm")).is_ok_and(|comm| comm.trim_end() == name) {
                let thread = Pid::from_raw(task.file_name().to_string_lossy().parse()?);
                ptrace::seize(thread, ptrace::Options::empty())?;
                ptrace::interrupt(thread)?;
                waitpid(thread, Some(WaitPidFlag::__WALL))?;
                stalled.push(thread);
            }
        }
        ensure!(!stalled.is_empty(), "there is no thread named {name:?}");
        let outcome = meanwhile();
        stalled.into_iter().try_for_each(|thread| ptrace::detach(thread, None))?;
        Ok(outcome)
    }

    /// An error that quotes the log, if the process has ended.
    pub fn ensure_running(&mut self) -> Result<()> {
        match self.child.try_wait()? {
            Some(status) => anyhow::bail!("the process ended ({status}):\n{}", self.log()),
            None => Ok(()),
        }
    }

    /// Waits until `ready` holds, and fails at once if the process ends first.
    pub fn wait_until_ready(&mut self, ready: impl FnMut(&Self) -> bool) -> Result<()> {
        self.ready_within(TIMEOUT, ready)
    }

    pub(crate) fn ready_within(&mut self, timeout: Duration, mut ready: impl FnMut(&Self) -> bool) -> Result<()> {
        wait_up_to(timeout, "the process to get ready", || ready(self) || self.ensure_running().is_err())
            .with_context(|| self.log())?;
        self.ensure_running()
    }

    /// Waits for it to end.
    pub fn wait(&mut self) -> Result<ExitStatus> {
        wait_until("the process to end", || !matches!(self.child.try_wait(), Ok(None))).with_context(|| self.log())?;
        Ok(self.child.wait()?)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            eprintln!("process {} printed:\n{}", self.id(), self.log());
        }
    }
}
