//! One log line when a priority starts to lose messages or to be swept, and one when that is over.

use floodway_engine::settings::Settings;
use floodway_engine::{Direction, Engine, PerDirection, PrioritySet, Reason};
use std::collections::HashMap;
use std::time::{Duration, Instant};

/// Inhibit comes and goes many times a second in a flood, so an episode ends only after this much calm.
const CALM: Duration = Duration::from_secs(2);

/// Lines are gathered under locks and written after, as an application's logger may block.
pub(super) enum LogLine {
    Warning(String),
    Info(String),
}

/// What one engine has dropped and swept.
pub(super) struct EngineDrops {
    backend: usize,
    /// By priority, direction and reason.
    counts: Vec<PerDirection<[u64; Reason::ALL.len()]>>,
    /// The priorities that have a backlog on disk.
    swept: PrioritySet,
}

impl EngineDrops {
    pub(super) fn of(engine: &Engine) -> Self {
        Self { backend: engine.backend(), counts: engine.dropped(), swept: engine.swept_priorities() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Event {
    Refused(Direction),
    Shed,
    Swept,
    /// Dropped for the reason at this place in [`OTHER_DROPS`].
    Dropped(Direction, usize),
}

/// With why each happens. The spool and the commands log their own.
const OTHER_DROPS: [(Reason, &str); 5] = [
    (Reason::Expired, "they wait longer than max_age"),
    (Reason::SendFailed, "the device or the backend refuses them"),
    (Reason::SpoolFull, "more urgent ones need their room in the spool"),
    (Reason::BadChecksum, "they arrive damaged"),
    (Reason::Incomplete, "some of their fragments are missing or overlap"),
];

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct EpisodeKey {
    event: Event,
    backend: usize,
    priority: usize,
}

/// A time during which a count keeps rising.
#[derive(Default)]
struct Episode {
    count_before: u64,
    count: u64,
    last_rise: Option<Instant>,
}

#[derive(Default)]
pub(crate) struct DropLog(HashMap<EpisodeKey, Episode>);

impl DropLog {
    /// Gives the lines for what has begun or ended. `shed` takes a backend, a direction and a priority.
    pub(super) fn review(
        &mut self,
        settings: &Settings,
        engines: &[&EngineDrops],
        shed: impl Fn(usize, Direction, usize) -> u64,
    ) -> Vec<LogLine> {
        let mut lines = Vec::new();
        for backend in 0..settings.backends.len() {
            let engines = || engines.iter().filter(|engine| engine.backend == backend);
            for priority in 0..settings.backends[backend].priorities.len() {
                let key = |event: Event| EpisodeKey { event, backend, priority };
                let dropped = |direction: Direction, reason: Reason| -> u64 {
                    engines().map(|engine| engine.counts[priority][direction][reason as usize]).sum()
                };
                // Counts the times that it was seen to have a backlog.
                let swept = self.0.get(&key(Event::Swept)).map_or(0, |episode| episode.count)
                    + engines().filter(|engine| engine.swept.contains(priority)).count() as u64;
                let shed = Direction::BOTH.into_iter().map(|direction| shed(backend, direction, priority)).sum();
                let mut counts = vec![(Event::Shed, shed), (Event::Swept, swept)];
                for direction in Direction::BOTH {
                    let refused = dropped(direction, Reason::Inhibited) + dropped(direction, Reason::Displaced);
                    counts.push((Event::Refused(direction), refused));
                    for (at, &(reason, _)) in OTHER_DROPS.iter().enumerate() {
                        counts.push((Event::Dropped(direction, at), dropped(direction, reason)));
                    }
                }
                for (event, count) in counts.into_iter().filter(|&(_, count)| count > 0) {
                    lines.extend(self.observe(key(event), count, settings));
                }
            }
        }
        lines
    }

    /// Takes a count that rises while the thing happens, and gives a line at its start and at its end.
    fn observe(&mut self, key: EpisodeKey, count: u64, settings: &Settings) -> Option<LogLine> {
        let episode = self.0.entry(key).or_default();
        let has_risen = count > std::mem::replace(&mut episode.count, count);
        let backend = &settings.backends[key.backend].name;
        let noun = match key.event {
            Event::Refused(Direction::Transmit) | Event::Dropped(Direction::Transmit, _) => "replies",
            _ => "messages",
        };
        let what = format!("{:?} {noun}", settings.backends[key.backend].priorities[key.priority].name);
        if has_risen && episode.last_rise.replace(Instant::now()).is_none() {
            let line = format!("{backend:?}: {}", key.event.beginning(&what));
            return Some(if key.event == Event::Swept { LogLine::Info(line) } else { LogLine::Warning(line) });
        }
        episode.last_rise.take_if(|rise| rise.elapsed() > CALM)?;
        let lost = count - std::mem::replace(&mut episode.count_before, count);
        Some(LogLine::Info(format!("{backend:?}: {}", key.event.end(&what, lost))))
    }
}

impl Event {
    fn beginning(self, what: &str) -> String {
        match self {
            Self::Shed => format!("XDP is shedding {what}, as a worker is behind"),
            Self::Swept => format!("{what} are swept to disk, as they wait too long"),
            Self::Refused(_) => format!("{what} are inhibited and being dropped, as few frames are idle"),
            Self::Dropped(_, at) => {
                let (reason, cause) = OTHER_DROPS[at];
                format!("{what} are being dropped ({}), as {cause}", reason.name())
            }
        }
    }

    fn end(self, what: &str, lost: u64) -> String {
        match self {
            Self::Shed => format!("XDP has stopped shedding {what}, after {lost}"),
            Self::Swept => format!("no {what} are left to return from disk"),
            Self::Refused(_) => format!("{what} are released, after {lost} were dropped"),
            Self::Dropped(_, at) => {
                format!("{what} are no longer dropped ({}), after {lost}", OTHER_DROPS[at].0.name())
            }
        }
    }
}
