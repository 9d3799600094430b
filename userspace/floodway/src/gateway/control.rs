//! Looking into a running gateway, and changing it. A change is in force when its call returns.

mod news;
mod states;
mod survey;

pub(super) use news::News;

use super::clock::Clock;
use super::crew::Crew;
use super::plan::Plan;
use super::steering::Steering;
use super::threads::Ending;
use crate::config::{Rules, Saved, show_rate};
use crate::{Config, Error, Result};
use floodway_engine::Rate;
use floodway_engine::settings::Settings;
use serde::{Deserialize, Serialize};
use states::States;
use std::collections::HashMap;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// A change to the rules. Conditions are written as in the config.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RuleEdit {
    /// Goes first, or `after` the rule of that name.
    Add {
        name: String,
        priority: String,
        conditions: Vec<String>,
        after: Option<String>,
    },
    /// Keeps its place, or moves `after` the rule of that name.
    Set {
        name: String,
        priority: String,
        conditions: Vec<String>,
        after: Option<String>,
    },
    Remove {
        name: String,
    },
}

impl RuleEdit {
    pub fn name(&self) -> &str {
        let (Self::Add { name, .. } | Self::Set { name, .. } | Self::Remove { name }) = self;
        name
    }
}

/// A rule in force, and the messages that it has ranked, shed ones included.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RuleHits {
    /// None for the default priority, which comes last.
    pub name: Option<String>,
    pub priority: String,
    pub conditions: Vec<String>,
    pub hits: u64,
}

impl RuleHits {
    /// `hits` has a count for each rule, and then one for the default priority.
    pub fn rows(Config { rules, settings, .. }: &Config, hits: &[u64]) -> Vec<Self> {
        let row = |(at, &hits): (usize, &u64)| {
            let rule = rules.list().get(at);
            Self {
                name: rule.map(|rule| rule.name.clone()),
                priority: settings.priorities[rule.map_or(rules.default_priority(), |rule| rule.priority)].name.clone(),
                conditions: rule.map_or(Vec::new(), |_| rules.written(at).to_vec()),
                hits,
            }
        };
        hits.iter().enumerate().map(row).collect()
    }
}

/// A handle on a running gateway, for any thread.
#[derive(Clone)]
pub struct Control {
    /// Locked in this order. Only the first is held while a file is read or written, and a worker that waits for its
    /// link depends only on the last.
    edits: Arc<Mutex<()>>,
    state: Arc<Mutex<State>>,
    /// None with `terminals.listen`, where the socket counts the strangers in its place.
    steering: Arc<Mutex<Option<Steering>>>,
    crew: Arc<Crew>,
    clock: Clock,
    ending: Ending,
}

struct State {
    config: Config,
    plan: Plan,
    backends: States,
    strangers: Arc<AtomicU64>,
    /// For each rule and then for no rule, its hits under earlier tables.
    earlier_hits: Vec<u64>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn add(sums: &mut [u64], rows: impl IntoIterator<Item = Vec<u64>>) {
    rows.into_iter().for_each(|row| sums.iter_mut().zip(row).for_each(|(sum, hits)| *sum += hits));
}

impl Control {
    pub(super) fn new(
        config: Config,
        plan: Plan,
        steering: Option<Steering>,
        strangers: Arc<AtomicU64>,
        crew: Arc<Crew>,
        clock: Clock,
        ending: Ending,
    ) -> Self {
        let earlier_hits = vec![0; config.rules.list().len() + 1];
        let backends = States::new(config.settings.backends.len());
        Self {
            edits: Arc::default(),
            state: Arc::new(Mutex::new(State { config, plan, backends, strangers, earlier_hits })),
            steering: Arc::new(Mutex::new(steering)),
            crew,
            clock,
            ending,
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    fn steering(&self) -> MutexGuard<'_, Option<Steering>> {
        lock(&self.steering)
    }

    pub(super) fn attach(&self) -> Result<()> {
        self.steering().as_mut().map_or(Ok(()), |steering| steering.plug_all(&self.crew))
    }

    pub(super) fn stop_steering(&self) {
        self.steering().iter_mut().for_each(Steering::stop);
    }

    pub(super) fn detach(&self) {
        self.steering().iter_mut().for_each(Steering::detach);
    }

    /// It asks, and does not wait to be told: the kernel announces no change of queue count, and a lost carrier late.
    /// Says when to ask again, unless a worker suspects a link sooner.
    pub(super) fn follow_links(&self) -> Duration {
        if let Some(steering) = &mut *self.steering() {
            steering.ports.iter().for_each(|port| drop(port.carrier.watcher.set(std::thread::current())));
            steering.follow_links(&self.crew);
        }
        Duration::from_millis(100)
    }

    /// Makes [`Gateway::wait`](super::Gateway::wait) stop the gateway.
    pub fn stop(&self) {
        self.ending.stop();
    }

    /// The same, and it then gives this error.
    pub fn fail(&self, cause: impl Into<String>) {
        self.ending.fail(cause.into());
    }

    pub(crate) fn spawn(&self, name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
        self.ending.spawn(name, work).map(drop)
    }

    /// The rules in order, then the default priority.
    pub fn rules(&self) -> Result<Vec<RuleHits>> {
        let State { config, earlier_hits, .. } = &*self.state();
        let mut hits = earlier_hits.clone();
        add(&mut hits, self.crew.ask_all(|worker| worker.core.hits().to_vec())?);
        add(&mut hits, self.steering().as_ref().map(|steering| steering.program.hits()));
        Ok(RuleHits::rows(config, &hits))
    }

    /// Edits the rules and, with `save`, the config file. A bad edit changes neither.
    pub fn edit_rule(&self, edit: &RuleEdit, save: bool) -> Result<()> {
        let _editing = lock(&self.edits);
        let rules = self.state().config.edited_rules(edit)?;
        let saved = save.then(|| Saved::prepare(&self.file()?, edit)).transpose()?;
        let count = rules.list().len();
        self.install(&mut self.state(), rules)?;
        tracing::info!("the rule {:?} was edited; {count} rules are in force", edit.name());
        saved.map_or(Ok(()), Saved::commit)
    }

    /// Swaps the table, in XDP and in every worker. Each message is judged by the old one or the new one.
    fn install(&self, state: &mut State, rules: Rules) -> Result<()> {
        let table = Arc::new(rules.compile());
        let shed = self.steering().as_mut().map(|steering| steering.program.set_table(&table)).transpose();
        let shed = shed.map_err(Error::cannot("give the rules to XDP"))?;
        let ranked = self.crew.ask_all(move |worker| worker.core.set_table(table));
        // A worker that has hung takes the table when it recovers, so the edit stands either way.
        add(&mut state.earlier_hits, ranked.clone().unwrap_or_default().into_iter().chain(shed));
        let old = std::mem::replace(&mut state.config.rules, rules);
        let mut by_name: HashMap<Option<&str>, u64> = names(&old).zip(state.earlier_hits.drain(..)).collect();
        state.earlier_hits.extend(names(&state.config.rules).map(|name| by_name.remove(&name).unwrap_or(0)));
        ranked.map(drop)
    }

    /// Reads the config file again. Refuses the whole of it if it is wrong or changes what only a restart can.
    pub fn reload(&self) -> Result<()> {
        let _editing = lock(&self.edits);
        let mut new = Config::load(self.file()?)?;
        let state = &mut *self.state();
        if let Some(setting) = state.config.needs_restart(&new) {
            return Err(Error::Failure(format!("{setting} has changed, which takes a restart; nothing was reloaded")));
        }
        new.settings.hash_key = state.config.settings.hash_key;
        check_rates(state, &new.settings)?;
        self.install(state, new.rules)?;
        self.retune(state, new.settings)?;
        tracing::info!("reloaded; {} rules are in force", state.config.rules.list().len());
        Ok(())
    }

    fn file(&self) -> Result<std::path::PathBuf> {
        let path = self.state().config.path.clone();
        path.ok_or_else(|| Error::Failure("this gateway's config did not come from a file".into()))
    }

    fn retune(&self, state: &mut State, settings: Settings) -> Result<()> {
        state.config.settings = settings.clone();
        let settings = Arc::new(settings);
        self.crew.ask_all(move |worker| worker.retune(&settings)).map(drop)
    }

    /// Sets a backend's pace. `backend` may be left out where there is only one.
    pub fn set_rate(&self, backend: Option<&str>, rate: Rate) -> Result<()> {
        let state = &mut *self.state();
        let backend = chosen(&state.config, backend)?;
        let mut settings = state.config.settings.clone();
        settings.backends[backend].rate = rate;
        check_rates(state, &settings)?;
        tracing::info!("{:?} now has a rate of {}", settings.backends[backend].name, show_rate(rate));
        self.retune(state, settings)
    }

    /// Holds back, or lets go, what is for a backend. Replies pass either way.
    pub fn set_paused(&self, backend: Option<&str>, paused: bool) -> Result<()> {
        let config = &self.state().config;
        let backend = chosen(config, backend)?;
        self.crew.ask_all(move |worker| worker.core.engine(backend).map(|(engine, _)| engine.set_paused(paused)))?;
        tracing::info!("{:?} is {}", config.settings.backends[backend].name, if paused { "paused" } else { "resumed" });
        Ok(())
    }

    /// Drops what waits at a priority and below, in memory and on disk, and says how many messages that was.
    pub fn discard(&self, backend: Option<&str>, priority: &str) -> Result<u64> {
        let config = &self.state().config;
        let backend = chosen(config, backend)?;
        let first = config.priority_named(priority)?;
        let counts = self
            .crew
            .ask_all(move |worker| worker.core.engine(backend).map(|(engine, frames)| engine.discard(first, frames)))?;
        let discarded = counts.into_iter().flatten().sum();
        tracing::info!(
            "{discarded} messages for {:?} at {priority:?} and below were discarded",
            config.settings.backends[backend].name
        );
        Ok(discarded)
    }
}

fn names(rules: &Rules) -> impl Iterator<Item = Option<&str>> {
    rules.list().iter().map(|rule| Some(rule.name.as_str())).chain([None])
}

fn chosen(config: &Config, name: Option<&str>) -> Result<usize> {
    match (name, &config.settings.backends[..]) {
        (Some(name), _) => config.backend_named(name),
        (None, [_]) => Ok(0),
        (None, all) => {
            let names: Vec<_> = all.iter().map(|backend| &backend.name).collect();
            Err(Error::Failure(format!("there are several backends; choose one of {names:?} with --backend")))
        }
    }
}

fn check_rates(state: &State, settings: &Settings) -> Result<()> {
    for (backend, owners) in settings.backends.iter().zip(&state.plan.layout.owners) {
        let name = &backend.name;
        if backend.rate != Rate::Unlimited && owners.len() > 1 {
            let cause =
                format!("{name:?} started unlimited, with an engine on every worker, and a pace needs a single one");
            return Err(Error::Failure(format!("{cause}; set backend.rate in the config, which takes a restart")));
        } else if backend.rate == Rate::Unlimited && backend.bridged && state.config.sweeps() {
            return Err(Error::Failure(format!(
                "a backlog from disk would swamp {name:?} if it were unlimited; give it a rate"
            )));
        }
    }
    Ok(())
}
