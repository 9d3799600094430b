//! floodway starts and stops on the NIC, and traffic crosses after each.

use anyhow::{Result, ensure};

use super::finding::Finding;
use crate::accept::rig::Rig;

pub fn start(rig: &mut Rig<'_>) -> Result<Finding> {
    rig.at_start = rig.tally()?;
    let Err(error) = rig.start_gateway() else {
        return Ok(Finding::new(true, "floodway steers, and other traffic crosses the bridge".into()));
    };
    // For its log, if it got as far as running.
    let _ = rig.stop_gateway();
    Ok(Finding::fatal(format!("{error:#}").trim_end().into()))
}

/// The finding that takes the place of a check's own, if floodway has died or hangs.
pub fn death(rig: &mut Rig<'_>) -> Option<Finding> {
    let gateway = rig.gateway().ok().filter(|gateway| !gateway.answers())?;
    let fate = gateway.wait().map_or("no longer answers".into(), |status| format!("died ({status})"));
    // For its log.
    let _ = rig.stop_gateway();
    Some(Finding::fatal(format!("floodway {fate}")))
}

pub fn stop(rig: &mut Rig<'_>) -> Result<Finding> {
    rig.stop_gateway()?;
    ensure!(rig.markers.wait_for_link(rig.link_wait)?, "nothing crosses the cable once floodway has stopped");
    Ok(Finding::new(true, "floodway stopped cleanly, and traffic crosses the bridge".into()))
}
