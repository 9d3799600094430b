//! Which changes to a config a running gateway can take.

use super::Config;

impl Config {
    /// The first setting in which `new` differs that only a restart can change.
    pub(crate) fn needs_restart(&self, new: &Self) -> Option<&'static str> {
        fn differ<T, K: PartialEq>(old: &[T], new: &[T], key: impl Fn(&T) -> K) -> bool {
            !old.iter().map(&key).eq(new.iter().map(&key))
        }
        let ours = &self.settings;
        let theirs = &new.settings;
        let priorities =
            || ours.backends.iter().zip(&theirs.backends).map(|(old, new)| (&old.priorities, &new.priorities));
        let changes = [
            ("tie_break", ours.tie_break != theirs.tie_break),
            ("hash_key", new.fixed_hash_key && ours.hash_key != theirs.hash_key),
            ("terminals.interface or terminals.listen", self.ingress != new.ingress),
            ("terminals.from", ours.from != theirs.from),
            ("terminals.xdp_mode", self.xdp_mode != new.xdp_mode),
            ("terminals.zero_copy", self.zero_copy != new.zero_copy),
            ("the list of backends", differ(&ours.backends, &theirs.backends, |backend| backend.name.clone())),
            ("backend.udp_ports", differ(&ours.backends, &theirs.backends, |backend| backend.ports.clone())),
            ("backend.to", differ(&ours.backends, &theirs.backends, |backend| backend.to.clone())),
            ("backend.interface, or another key of a backend's kind,", self.kinds != new.kinds),
            ("pool.frames or backend.pool_share", differ(&ours.backends, &theirs.backends, |backend| backend.frames)),
            ("pool.ring", self.ring != new.ring),
            ("workers.cpus", self.cpus != new.cpus),
            ("workers.busy_poll", self.busy_poll != new.busy_poll),
            ("control.socket", self.socket != new.socket),
            ("control.metrics", self.metrics != new.metrics),
            ("sweep.directory", self.spool_directory != new.spool_directory),
            ("sweep.max_size", self.spool_size != new.spool_size),
            ("the list of priorities", priorities().any(|(old, new)| differ(old, new, |it| it.name.clone()))),
            ("priority.sweep", priorities().any(|(old, new)| differ(old, new, |priority| priority.sweep))),
            ("the list of sources", differ(&ours.sources, &theirs.sources, |source| source.name.clone())),
            ("source.from", differ(&ours.sources, &theirs.sources, |source| source.from.clone())),
        ];
        changes.into_iter().find_map(|(setting, changed)| changed.then_some(setting))
    }
}
