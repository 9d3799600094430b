//! One log line when a priority starts to be refused, shed or swept, and one when that is over.

use floodway_engine::settings::Settings;
use std::collections::HashMap;
use std::time::{Duration, Instant};

/// Inhibit comes and goes many times a second in a flood, so an episode ends only after this much calm.
const CALM: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Kind {
    RequestsRefused,
    RepliesRefused,
    Shed,
    Swept,
}

/// What is happening, to which backend and priority.
type Subject = (Kind, usize, usize);

struct Episode {
    /// The subject's count before it began, and now.
    before: u64,
    count: u64,
    last_sign: Option<Instant>,
}

#[derive(Default)]
pub(super) struct News(HashMap<Subject, Episode>);

impl News {
    /// Takes each engine's backend, refusals and set of swept priorities, and what XDP has `shed`.
    pub(super) fn review(
        &mut self,
        settings: &Settings,
        engines: &[(usize, Vec<[u64; 2]>, u64)],
        shed: impl Fn(usize, usize) -> u64,
    ) {
        for backend in 0..settings.backends.len() {
            let engines = || engines.iter().filter(|engine| engine.0 == backend);
            for priority in 0..settings.priorities.len() {
                let refused = |side: usize| engines().map(|engine| engine.1[priority][side]).sum();
                // Counts the times that it was seen to have a backlog.
                let swept = self.0.get(&(Kind::Swept, backend, priority)).map_or(0, |episode| episode.count)
                    + engines().map(|engine| engine.2 >> priority & 1).sum::<u64>();
                let counts = [
                    (Kind::RequestsRefused, refused(0)),
                    (Kind::RepliesRefused, refused(1)),
                    (Kind::Shed, shed(backend, priority)),
                    (Kind::Swept, swept),
                ];
                counts.into_iter().for_each(|(kind, count)| self.observe((kind, backend, priority), count, settings));
            }
        }
    }

    /// Takes a count that rises while the thing happens, and logs its start and its end.
    fn observe(&mut self, subject: Subject, count: u64, settings: &Settings) {
        let (backend, priority) = (&settings.backends[subject.1].name, &settings.priorities[subject.2].name);
        let episode = self.0.entry(subject).or_insert(Episode { before: 0, count: 0, last_sign: None });
        let rose = count > std::mem::replace(&mut episode.count, count);
        let noun = if subject.0 == Kind::RepliesRefused { "replies" } else { "messages" };
        if rose && episode.last_sign.replace(Instant::now()).is_none() {
            match subject.0 {
                Kind::Shed => {
                    tracing::warn!("{backend:?}: XDP is shedding {priority:?} messages, as a worker is behind")
                }
                Kind::Swept => {
                    tracing::info!("{backend:?}: {priority:?} messages are swept to disk, as they wait too long")
                }
                _ => tracing::warn!(
                    "{backend:?}: {priority:?} {noun} are inhibited and being dropped, as few frames are idle"
                ),
            }
        } else if episode.last_sign.take_if(|sign| sign.elapsed() > CALM).is_some() {
            let lost = count - std::mem::replace(&mut episode.before, count);
            match subject.0 {
                Kind::Shed => {
                    tracing::info!("{backend:?}: XDP has stopped shedding {priority:?} messages, after {lost}")
                }
                Kind::Swept => tracing::info!("{backend:?}: no {priority:?} messages are left to return from disk"),
                _ => tracing::info!("{backend:?}: {priority:?} {noun} are released, after {lost} were dropped"),
            }
        }
    }
}
