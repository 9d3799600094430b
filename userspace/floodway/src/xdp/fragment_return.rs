//! The way back to the kernel for fragments that came ahead of their first, and then proved to be for no backend.
//!
//! Each interface has a TAP device that is redirected to its ingress. So the bridge, the firewall and the host's own
//! stack see such a fragment as they would have, a little late.

use crate::clock::Clock;
use crate::host::{Interfaces, Link, Mac, Tap};
use floodway_engine::{DatagramKey, FirstFragmentFate, UnsteeredDatagrams};
use floodway_xdp::SharedState;
use std::sync::Arc;

/// One interface's TAP device.
pub(super) struct FragmentTap {
    /// None if the host cannot make one.
    tap: Option<Arc<Tap>>,
    /// The index and MAC address of the interface, as they were when the TAP device was last redirected to it.
    target: Option<(u32, Mac)>,
}

fn warn(interface: &str, error: &std::io::Error) {
    tracing::warn!(
        "{interface:?}: other services' fragments that come out of order will be dropped, as there is no TAP device to pass them by: {error}; it needs /dev/net/tun, and the modules tun, sch_ingress, cls_u32 and act_mirred"
    );
}

impl FragmentTap {
    pub(super) fn open(interfaces: &Interfaces, interface: &str) -> Self {
        let tap = Tap::new(interfaces, "floodfrag").inspect_err(|error| warn(interface, error));
        Self { tap: tap.ok().map(Arc::new), target: None }
    }

    pub(super) fn device(&self) -> Option<Arc<Tap>> {
        self.tap.clone()
    }

    /// Points the TAP device at the interface, if that has changed or someone has undone it.
    pub(super) fn follow(&mut self, interfaces: &Interfaces, interface: &Link) {
        let Some(tap) = &self.tap else { return };
        let link = interfaces.numbered(tap.index()).ok();
        let target = Some((interface.index, interface.mac));
        if self.target == target && link.as_ref().is_some_and(|link| link.is_up) {
            return;
        }
        self.target = target;
        let exists = if link.is_some() { Ok(()) } else { tap.create(interfaces) };
        if let Err(error) = exists.and_then(|()| tap.redirect_to(interfaces, interface)) {
            warn(&interface.name, &error);
        }
    }
}

/// What a worker has of this.
pub(super) struct FragmentReturn {
    pub shared: SharedState,
    pub clock: Clock,
    /// By port.
    pub taps: Vec<Option<Arc<Tap>>>,
}

impl UnsteeredDatagrams for FragmentReturn {
    fn fate(&self, key: &DatagramKey) -> Option<FirstFragmentFate> {
        self.shared.first_fragment_fate(key, || self.clock.monotonic(self.clock.now()))
    }

    fn settle(&self, key: &DatagramKey, balance: i32) {
        self.shared.settle_fragments(key, balance);
    }

    fn pass(&self, port: usize, frame: &[u8]) -> bool {
        self.taps[port].as_ref().is_some_and(|tap| tap.write(frame).is_ok())
    }
}
