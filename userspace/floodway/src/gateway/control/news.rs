//! One log line when a priority starts to lose messages or to be swept, and one when that is over.

use floodway_engine::settings::Settings;
use floodway_engine::{Direction, Engine, Reason};
use std::collections::HashMap;
use std::time::{Duration, Instant};

/// Inhibit comes and goes many times a second in a flood, so an episode ends only after this much calm.
const CALM: Duration = Duration::from_secs(2);

/// What one engine has dropped and swept.
pub(super) struct Drops {
    backend: usize,
    /// By priority, direction and reason.
    counts: Vec<[[u64; Reason::ALL.len()]; 2]>,
    /// The set of priorities that have a backlog on disk.
    swept: u64,
}

impl Drops {
    pub(super) fn of(engine: &Engine) -> Self {
        Self { backend: engine.backend(), counts: engine.dropped(), swept: engine.swept_priorities() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Kind {
    Refused(Direction),
    Shed,
    Swept,
    /// Dropped for the reason at this place in [`OTHER_DROPS`].
    Dropped(Direction, usize),
}

/// With why each happens. The spool and the commands log their own.
const OTHER_DROPS: [(Reason, &str); 4] = [
    (Reason::Expired, "they wait longer than max_age"),
    (Reason::SendFailed, "the device or the backend refuses them"),
    (Reason::SpoolFull, "more urgent ones need their room in the spool"),
    (Reason::BadChecksum, "they arrive damaged"),
];

/// What is happening, to which backend and priority.
type Subject = (Kind, usize, usize);

#[derive(Default)]
struct Episode {
    /// The subject's count before it began, and now.
    before: u64,
    count: u64,
    last_sign: Option<Instant>,
}

#[derive(Default)]
pub(in crate::gateway) struct News(HashMap<Subject, Episode>);

impl News {
    /// Gives the lines for the log, each with whether it is a warning. `shed` takes a backend, direction and priority.
    pub(super) fn review(
        &mut self,
        settings: &Settings,
        engines: &[&Drops],
        shed: impl Fn((usize, Direction, usize)) -> u64,
    ) -> Vec<(bool, String)> {
        let mut lines = Vec::new();
        for backend in 0..settings.backends.len() {
            let engines = || engines.iter().filter(|engine| engine.backend == backend);
            for priority in 0..settings.priorities.len() {
                let dropped = |direction: Direction, reason: Reason| -> u64 {
                    engines().map(|engine| engine.counts[priority][direction as usize][reason as usize]).sum()
                };
                // Counts the times that it was seen to have a backlog.
                let swept = self.0.get(&(Kind::Swept, backend, priority)).map_or(0, |episode| episode.count)
                    + engines().map(|engine| engine.swept >> priority & 1).sum::<u64>();
                let shed = Direction::BOTH.into_iter().map(|direction| shed((backend, direction, priority))).sum();
                let mut counts = vec![(Kind::Shed, shed), (Kind::Swept, swept)];
                for direction in Direction::BOTH {
                    let refused = dropped(direction, Reason::Inhibited) + dropped(direction, Reason::Displaced);
                    counts.push((Kind::Refused(direction), refused));
                    let others = OTHER_DROPS.iter().enumerate();
                    counts.extend(
                        others.map(|(at, (reason, _))| (Kind::Dropped(direction, at), dropped(direction, *reason))),
                    );
                }
                let changes = counts.into_iter().filter(|&(_, count)| count > 0);
                lines.extend(
                    changes.filter_map(|(kind, count)| self.observe((kind, backend, priority), count, settings)),
                );
            }
        }
        lines
    }

    /// Takes a count that rises while the thing happens, and gives a line at its start and at its end.
    fn observe(&mut self, subject: Subject, count: u64, settings: &Settings) -> Option<(bool, String)> {
        let (kind, backend, priority) = subject;
        let episode = self.0.entry(subject).or_default();
        let rose = count > std::mem::replace(&mut episode.count, count);
        let is_replies = matches!(kind, Kind::Refused(Direction::Transmit) | Kind::Dropped(Direction::Transmit, _));
        let what =
            format!("{:?} {}", settings.priorities[priority].name, if is_replies { "replies" } else { "messages" });
        let (is_warning, line) = if rose && episode.last_sign.replace(Instant::now()).is_none() {
            match kind {
                Kind::Shed => (true, format!("XDP is shedding {what}, as a worker is behind")),
                Kind::Swept => (false, format!("{what} are swept to disk, as they wait too long")),
                Kind::Refused(_) => (true, format!("{what} are inhibited and being dropped, as few frames are idle")),
                Kind::Dropped(_, at) => {
                    let (reason, cause) = OTHER_DROPS[at];
                    (true, format!("{what} are being dropped ({}), as {cause}", reason.name()))
                }
            }
        } else {
            episode.last_sign.take_if(|sign| sign.elapsed() > CALM)?;
            let lost = count - std::mem::replace(&mut episode.before, count);
            let line = match kind {
                Kind::Shed => format!("XDP has stopped shedding {what}, after {lost}"),
                Kind::Swept => format!("no {what} are left to return from disk"),
                Kind::Refused(_) => format!("{what} are released, after {lost} were dropped"),
                Kind::Dropped(_, at) => {
                    format!("{what} are no longer dropped ({}), after {lost}", OTHER_DROPS[at].0.name())
                }
            };
            (false, line)
        };
        Some((is_warning, format!("{:?}: {line}", settings.backends[backend].name)))
    }
}
