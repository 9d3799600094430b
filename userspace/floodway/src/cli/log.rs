//! The gateway's log, on stderr. No one kind of line can flood it.

use floodway::config::plain;
use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};
use tracing::Level;
use tracing::callsite::Identifier;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::layer::Context;
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;

/// Each place in the code may log this many lines in a period.
const LINES: u64 = 100;
const PERIOD: Duration = Duration::from_secs(60);

/// By place: when its period began, and the lines that it has had since.
#[derive(Default)]
struct RateLimit(Mutex<HashMap<Identifier, (Instant, u64)>>);

impl<S: tracing::Subscriber> tracing_subscriber::Layer<S> for RateLimit {
    fn event_enabled(&self, event: &tracing::Event<'_>, _: Context<'_, S>) -> bool {
        let mut places = self.0.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
        let place = places.entry(event.metadata().callsite()).or_insert((Instant::now(), 0));
        *place = if place.0.elapsed() > PERIOD { (Instant::now(), 1) } else { (place.0, place.1 + 1) };
        if place.1 == LINES + 1 {
            let left = PERIOD.saturating_sub(place.0.elapsed()).as_secs() + 1;
            // A closed stderr is no reason to stop.
            let _ = std::io::Write::write_all(
                &mut std::io::stderr(),
                format!("(a line has come {LINES} times, and is left out for the next {left} s)\n").as_bytes(),
            );
        }
        place.1 <= LINES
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

pub fn start() {
    let log = tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false).log_internal_errors(false);
    // The NATS client would report every attempt to reconnect. The gateway says each trouble once.
    let targets = Targets::new().with_default(LevelFilter::INFO).with_target("async_nats", LevelFilter::OFF);
    if is_journal() {
        log.event_format(Journal).finish().with(RateLimit::default()).with(targets).init();
    } else {
        log.finish().with(RateLimit::default()).with(targets).init();
    }
}

/// Says why the command failed.
pub fn last_word(error: &floodway::Error) {
    let level = if is_journal() { prefix(Level::ERROR) } else { "" };
    format!("error: {error}").lines().for_each(|line| eprintln!("{level}{}", plain(line)));
}
