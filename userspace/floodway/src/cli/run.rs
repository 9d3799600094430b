//! `floodway run`.

use crate::{metrics, service};
use floodway::stats::{Flow, Stats};
use floodway::{Config, Error, Gateway, Result};
use nix::sys::signal::{SigSet, Signal};
use std::path::Path;

pub fn run(path: &Path) -> Result<()> {
    let config = Config::load(path)?;
    crate::log::start();
    // First: a port that is taken leaves the host untouched, and a low one takes a capability.
    let metrics = config.metrics.map(|address| metrics::Port::open(address, &config)).transpose()?;
    floodway::keep_needed_capabilities(&config)?;
    // Blocked before any thread starts, so that all inherit it and only the one below takes them.
    let signals = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP]);
    signals.thread_block().map_err(Error::cannot("block signals"))?;
    let gateway = Gateway::start(config)?;
    if let Some(port) = metrics {
        port.serve(gateway.control());
    }
    service::ready(gateway.control());
    let control = gateway.control();
    std::thread::spawn(move || {
        while signals.wait() == Ok(Signal::SIGHUP) {
            if let Err(error) = control.reload() {
                tracing::error!("{error}");
            }
        }
        tracing::info!("stopping");
        service::stopping();
        control.stop();
    });
    report(&gateway.wait()?);
    Ok(())
}

/// The last word on every message.
fn report(stats: &Stats) {
    for backend in &stats.backends {
        let flows = || backend.priorities.iter().flat_map(|priority| [&priority.receive, &priority.transmit]);
        let sum = |count: fn(&Flow) -> u64| flows().map(count).sum::<u64>();
        let left = sum(|flow| flow.queued + flow.dropped.get("shutdown").unwrap_or(&0));
        let dropped = sum(|flow| flow.dropped_in_all() + flow.queued) - left;
        let (offered, delivered, swept) =
            (sum(|flow| flow.offered), sum(|flow| flow.delivered), sum(|flow| flow.swept));
        tracing::info!(
            "stopped: {:?} was offered {offered}: {delivered} delivered, {swept} in the spool, {dropped} dropped, {left} left undelivered",
            backend.name
        );
    }
}
