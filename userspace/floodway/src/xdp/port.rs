//! One device: the XDP program on it, and the settings that were changed for that.

use crate::drivers::Driver;
use crate::host::{Link, NicSettings, QueueCounts};
use crate::plan::{MAX_QUEUES, PortPlan, TERMINALS_PORT, XdpMode, fits_a_frame};
use crate::transport::Carrier;
use crate::{Error, Result, stats};
use floodway_engine::Direction;
use floodway_xdp::{AttachMode, Program};
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

/// The program on a device, and the settings that were changed for it. Dropping this undoes both.
pub(crate) struct PortAttachment {
    program: floodway_xdp::Attachment,
    pub(super) mode: AttachMode,
    pub(super) changes: Vec<Box<dyn Send>>,
    /// It is undone first whenever the sockets change.
    pub(super) narrowed_rss: Option<Box<dyn Send>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct DeviceState {
    pub index: u32,
    pub mtu: u32,
    pub queues: Option<QueueCounts>,
}

#[derive(Clone, Copy)]
pub(super) struct BindFailure {
    pub when: std::time::Instant,
    pub device: DeviceState,
}

/// An interface of the config or, if that is a bond, a place for one of its members.
pub(crate) struct Port {
    pub plan: PortPlan,
    /// Its place among the ports, and its interface's among the config's.
    pub number: usize,
    pub(super) interface: usize,
    /// The device as it was last seen.
    pub link: Link,
    /// Its settings and RX queues when its sockets were bound.
    pub(super) nic: NicSettings,
    pub(super) queues: u32,
    /// So many of the first queues have a socket.
    pub(super) sockets: u32,
    /// The most that have had one, whose counts all still stand.
    pub(super) most_sockets: u32,
    pub(super) carrier: Arc<Carrier>,
    pub attachment: Option<PortAttachment>,
    /// The last time that it could not be bound again.
    pub(super) failure: Option<BindFailure>,
    pub(super) zero_copy: bool,
    /// Zero-copy was refused while the device was set down.
    pub(super) awaits_zero_copy: bool,
    /// Its sockets are ready for busy polling, which starts once they know their NAPI instances.
    pub(super) awaits_napi: bool,
}

impl Port {
    pub(super) fn new(number: usize, interface: usize, plan: PortPlan) -> Self {
        Self {
            plan,
            number,
            interface,
            link: Link::default(),
            nic: NicSettings::default(),
            queues: 0,
            sockets: 0,
            most_sockets: 0,
            carrier: Arc::default(),
            attachment: None,
            failure: None,
            zero_copy: false,
            awaits_zero_copy: false,
            awaits_napi: false,
        }
    }

    pub(super) fn name(&self) -> &str {
        if self.plan.is_bond { &self.link.name } else { &self.plan.name }
    }

    pub(super) fn driver(&self) -> Driver {
        Driver::named(&self.nic.driver)
    }

    /// The XDP program's numbers for all the queues that it may have.
    pub(crate) fn queue_numbers(&self) -> Range<usize> {
        self.queue_number(0)..self.queue_number(MAX_QUEUES)
    }

    /// The direction of what arrives here.
    pub(super) fn arriving(&self) -> Direction {
        if self.interface == TERMINALS_PORT { Direction::Receive } else { Direction::Transmit }
    }

    /// The XDP program's number for one of its queues.
    pub(super) fn queue_number(&self, queue: u32) -> usize {
        self.number * MAX_QUEUES as usize + queue as usize
    }

    /// Attaches the program, which passes everything here until it is told of the port.
    pub(super) fn attach(&mut self, program: &Program, wanted: XdpMode) -> Result<()> {
        let attach = |mode| program.attach(self.link.index, mode).map(|attachment| (attachment, mode));
        let is_taken = |error: &io::Error| matches!(error.raw_os_error(), Some(libc::EBUSY | libc::EEXIST));
        let name = self.name();
        let mtu = self.link.mtu;
        let is_generic = wanted == XdpMode::Generic || (wanted == XdpMode::Auto && self.driver().needs_generic_xdp);
        let attached = match attach(if is_generic { AttachMode::Generic } else { AttachMode::Native }) {
            Err(error) if wanted == XdpMode::Auto && !is_taken(&error) => {
                tracing::warn!(
                    "{name:?}: generic XDP, which is slower, as the driver refuses native XDP at MTU {mtu}: {error}"
                );
                attach(AttachMode::Generic)
            }
            attached => attached,
        };
        let (attached, mode) = attached.map_err(|error| {
            Error::Failure(if is_taken(&error) {
                format!("another XDP program is attached to {name:?}, and floodway displaces none; stop what loaded it (`bpftool net` shows it)")
            } else {
                format!("cannot attach XDP to {name:?} at MTU {mtu}: {error}; try `terminals.xdp_mode = \"auto\"`, or a lower MTU or fewer channels")
            })
        })?;
        // Only now, so that an interface that another program has is left as it is.
        let tags = self.link.leave_tags_alone().map_err(Error::cannot(format!("stop {name:?} stripping VLAN tags")))?;
        let attachment = PortAttachment { program: attached, mode, changes: vec![Box::new(tags)], narrowed_rss: None };
        if self.link.strips_tags().map_err(Error::cannot(format!("read the features of {name:?}")))?
            && (mode == AttachMode::Generic || program.ask_for_tags(&attachment.program, self.link.index).is_err())
        {
            tracing::warn!(
                "{name:?} may keep VLAN tags from XDP, and messages would lose them; if it carries VLANs, use native XDP on \
                 Linux 6.8 or later, or at a veth's other end run: ethtool -K PEER txvlan off tx-vlan-stag-hw-insert off"
            );
        }
        self.attachment = Some(attachment);
        Ok(())
    }

    /// Whether its sockets still serve this device. In zero-copy a NIC drops what is longer than a frame.
    pub(super) fn serves(&self, link: &Link) -> bool {
        let could_now_be_zero_copy = self.awaits_zero_copy && link.is_up;
        link.index == self.link.index
            && !self.carrier.unbound.load(Relaxed)
            && (!self.zero_copy || fits_a_frame(link.mtu))
            && !could_now_be_zero_copy
    }

    /// Whether messages come and go by it.
    pub(super) fn is_usable(&self) -> bool {
        self.attachment.is_some() && self.link.carrier && !self.link.is_standby
    }

    pub(super) fn is_vacant(&self) -> bool {
        self.plan.is_bond && self.link.index == 0
    }

    pub(crate) fn stats(&self) -> stats::Interface {
        stats::Interface {
            name: self.name().to_owned(),
            bond: self.plan.is_bond.then(|| self.plan.name.clone()),
            standby: self.link.is_standby,
            driver: self.nic.driver.clone(),
            carrier: self.link.carrier,
            queues: self.sockets,
            xdp_mode: self.attachment.as_ref().map(|attachment| format!("{:?}", attachment.mode).to_lowercase()),
            zero_copy: self.zero_copy,
            busy_polling: self.carrier.busy_polls.load(Relaxed),
            ..Default::default()
        }
    }

    /// Lets the workers send, or not, as the link was last seen.
    pub(super) fn publish_carrier(&self) {
        self.carrier.up.store(self.is_usable(), Relaxed);
    }
}
