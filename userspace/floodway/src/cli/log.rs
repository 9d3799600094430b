//! The gateway's log, on stderr. No one kind of line can flood it.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};
use tracing::callsite::Identifier;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::layer::Context;
use tracing_subscriber::prelude::*;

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

pub fn start() {
    let log = tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false).log_internal_errors(false);
    // The NATS client would report every attempt to reconnect. The gateway says each trouble once.
    let targets = Targets::new().with_default(LevelFilter::INFO).with_target("async_nats", LevelFilter::OFF);
    log.finish().with(RateLimit::default()).with(targets).init();
}
