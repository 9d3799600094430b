//! `floodway run`.

use crate::{metrics, service};
use floodway::{Config, Control, Error, Gateway, Result};
use nix::sys::signal::{SigSet, Signal};
use std::path::Path;

pub fn run(path: &Path) -> Result<()> {
    let config = Config::load(path)?;
    // First: a port that is taken leaves the host untouched, and a low one takes a capability.
    let metrics = config.metrics.map(|address| metrics::MetricsPort::open(address, &config)).transpose()?;
    floodway::keep_needed_capabilities(&config)?;
    // Blocked before any thread starts, so that all inherit it and only the one below takes them.
    let signals = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP]);
    signals.thread_block().map_err(Error::cannot("block signals"))?;
    crate::log::start();
    let gateway = Gateway::start(config)?;
    end_on_panic(gateway.control());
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
    gateway.wait().map(drop)
}

/// Makes a panic of any thread go to the log and end the gateway in order.
fn end_on_panic(control: Control) {
    std::panic::set_hook(Box::new(move |panic| {
        let what = format!("the thread {:?} panicked", std::thread::current().name().unwrap_or_default());
        tracing::error!("{what}: {}", floodway::config::plain(&panic.to_string().replace('\n', " ")));
        control.fail(what);
    }));
}
