//! The gateway's log, on stderr. No one kind of line can flood it, and a reader that stalls holds nothing up.

use floodway::config::plain;
use std::collections::HashMap;
use std::io::Write;
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};
use tracing::Level;
use tracing::callsite::Identifier;
use tracing_appender::non_blocking::{NonBlocking, NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::layer::Context;
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;

/// Each callsite in the code may log this many lines in a period.
const LINES: u64 = 100;
const PERIOD: Duration = Duration::from_secs(60);

/// The most lines that wait for stderr. Beyond that they are dropped, and counted.
const BUFFERED_LINES: usize = 4096;
/// How long the last lines may take.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

/// The way to the thread that writes to stderr, once the log has started, and what keeps that thread running.
static WRITER: OnceLock<NonBlocking> = OnceLock::new();
static GUARD: Mutex<Option<WorkerGuard>> = Mutex::new(None);

/// A closed stderr is no reason to stop.
fn write(line: &str) {
    let _ = match WRITER.get() {
        Some(writer) => writer.clone().write_all(line.as_bytes()),
        None => std::io::stderr().write_all(line.as_bytes()),
    };
}

/// Stderr, with a note wherever lines are missing.
#[derive(Default)]
struct Stderr {
    dropped: usize,
}

impl Write for Stderr {
    fn write(&mut self, line: &[u8]) -> std::io::Result<usize> {
        std::io::stderr().write_all(line)?;
        let dropped = WRITER.get().map_or(0, |writer| writer.error_counter().dropped_lines());
        match dropped - std::mem::replace(&mut self.dropped, dropped) {
            0 => {}
            lines => writeln!(std::io::stderr(), "({lines} later lines are left out, as nobody read the log)")?,
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

/// By callsite: when its period began, and the lines that it has had since.
#[derive(Default)]
struct RateLimit(Mutex<HashMap<Identifier, (Instant, u64)>>);

impl<S: tracing::Subscriber> tracing_subscriber::Layer<S> for RateLimit {
    fn event_enabled(&self, event: &tracing::Event<'_>, _: Context<'_, S>) -> bool {
        let mut callsites = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let callsite = callsites.entry(event.metadata().callsite()).or_insert((Instant::now(), 0));
        *callsite = if callsite.0.elapsed() > PERIOD { (Instant::now(), 1) } else { (callsite.0, callsite.1 + 1) };
        if callsite.1 == LINES + 1 {
            let left = PERIOD.saturating_sub(callsite.0.elapsed()).as_secs() + 1;
            write(&format!("(a line has come {LINES} times, and is left out for the next {left} s)\n"));
        }
        callsite.1 <= LINES
    }
}

/// Whether stderr is systemd's journal. The variable alone may have been inherited.
fn is_journal() -> bool {
    let stream = nix::sys::stat::fstat(std::io::stderr()).map(|file| format!("{}:{}", file.st_dev, file.st_ino));
    stream.is_ok_and(|stream| std::env::var("JOURNAL_STREAM") == Ok(stream))
}

/// What the journal takes a line's level from.
fn prefix(level: Level) -> &'static str {
    match level {
        Level::ERROR => "<3>",
        Level::WARN => "<4>",
        _ => "<6>",
    }
}

/// Lines without the time, which the journal adds, and with a level that it can filter by.
struct Journal;

impl<S, N> FormatEvent<S, N> for Journal
where
    S: tracing::Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut line: Writer<'_>,
        event: &tracing::Event<'_>,
    ) -> std::fmt::Result {
        line.write_str(prefix(*event.metadata().level()))?;
        context.format_fields(line.by_ref(), event)?;
        writeln!(line)
    }
}

/// Starts a thread, which inherits the caller's capabilities and signal mask.
pub fn start() {
    let builder = NonBlockingBuilder::default().buffered_lines_limit(BUFFERED_LINES).thread_name("log");
    let (writer, guard) = builder.finish(Stderr::default());
    *GUARD.lock().unwrap_or_else(PoisonError::into_inner) = Some(guard);
    let writer = WRITER.get_or_init(|| writer).clone();
    let log = tracing_subscriber::fmt().with_writer(writer).with_target(false).log_internal_errors(false);
    // The NATS client would report every attempt to reconnect. The gateway says each trouble once.
    let targets = Targets::new().with_default(LevelFilter::INFO).with_target("async_nats", LevelFilter::OFF);
    if is_journal() {
        log.event_format(Journal).finish().with(RateLimit::default()).with(targets).init();
    } else {
        log.finish().with(RateLimit::default()).with(targets).init();
    }
}

/// Says why the command failed.
pub fn write_error(error: &floodway::Error) {
    let level = if is_journal() { prefix(Level::ERROR) } else { "" };
    format!("error: {error}").lines().for_each(|line| write(&format!("{level}{}\n", plain(line))));
}

/// Waits, not for long, until the last line is written.
pub fn finish() {
    let Some(guard) = GUARD.lock().unwrap_or_else(PoisonError::into_inner).take() else { return };
    // On a thread, as the guard complains on stdout, which may be stuck too.
    let (done, finished) = std::sync::mpsc::channel::<()>();
    std::thread::spawn(move || drop((guard, done)));
    let _ = finished.recv_timeout(FLUSH_TIMEOUT);
}
