//! Where a backend is, and how fast it may be sent to.

use super::resolve::{Result, ensure};
use super::{Fault, Outlet, file};
use floodway_engine::Rate;
use toml::Spanned;

pub(super) fn resolve(table: &Spanned<file::Backend>, terminals: &str, sweeps: bool) -> Result<(Outlet, Rate)> {
    let file::Backend { interface, local, rate, .. } = table.get_ref();
    let advice = "say where this backend is, with one of `interface = \"eth2\"` and `local = true`";
    ensure(interface.is_some() != *local, table, advice)?;
    let Some(interface) = interface else {
        return Ok((Outlet::Local, rate.as_ref().map_or(Rate::Unlimited, |pace| pace.get_ref().0)));
    };
    let advice = "this is the terminals' interface; name the bridge's other port";
    ensure(interface.get_ref().0 != terminals, interface, advice)?;
    let advice =
        "UDP pushes nothing back, so this backend needs a `rate`: what it can take, like \"50000/s\", or \"unlimited\"";
    let pace = rate.as_ref().ok_or_else(|| Fault::at(table, advice))?;
    let advice = "a backlog from disk would swamp an unlimited backend; set a rate, or remove `sweep`";
    ensure(!sweeps || pace.get_ref().0 != Rate::Unlimited, pace, advice)?;
    Ok((Outlet::Interface(interface.get_ref().0.clone()), pace.get_ref().0))
}
