//! The lines of the backends that are not on a wire.

use super::clock::Clock;
use super::crew::Crew;
use super::line::Line;
use super::local::Local;
use crate::config::Outlet;
use crate::{Config, Result};
use floodway_engine::Layout;

/// Opens them, and gives each to the worker that owns its backend.
pub(super) fn open(config: &Config, layout: &Layout, crew: &Crew, clock: Clock) -> Result<()> {
    for (index, (backend, outlet)) in config.settings.backends.iter().zip(&config.outlets).enumerate() {
        let owner = layout.owners[index][0];
        let line: Box<dyn Line> = match outlet {
            Outlet::Interface(_) => continue,
            Outlet::Local => Box::new(Local::open(index, backend, &config.interface, clock, crew.bell(owner))?),
        };
        crew.tell(owner, move |worker| worker.plug(None, vec![line]));
    }
    Ok(())
}
