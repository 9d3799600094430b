//! One interface: the XDP program on it, and a socket on each of its queues.

use super::XdpMode;
use super::deferral::IrqDeferral;
use crate::host::{Link, QueueCounts};
use crate::plan::{MAX_QUEUES, PortPlan, TERMINALS_PORT};
use crate::transport::{Carrier, IN_FLIGHT};
use crate::{Error, Result};
use af_xdp::{RingSizes, Socket, Umem};
use floodway_engine::{BATCH, Direction, MAX_MESSAGE};
use floodway_xdp::{AttachMode, Program};
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

/// What a frame has beyond its MTU: Ethernet's header and checksum, and two tags.
const FRAMING: u32 = 26;

/// The program on an interface, and the settings that were changed for it. Dropping this undoes both.
pub(crate) struct PortAttachment {
    program: floodway_xdp::Attachment,
    changes: Vec<Box<dyn Send>>,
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

pub(crate) struct Port {
    pub plan: PortPlan,
    /// Its place among the ports.
    pub number: usize,
    /// The device as it was last seen, and its RX queues.
    pub link: Link,
    pub queues: u32,
    /// The most that it has had, whose counts all still stand.
    pub most_queues: u32,
    pub carrier: Arc<Carrier>,
    pub attachment: Option<(PortAttachment, AttachMode)>,
    /// The last time that it could not be bound again.
    pub(super) failure: Option<BindFailure>,
    zero_copy: bool,
    busy_polling: bool,
}

impl Port {
    pub(super) fn new(number: usize, plan: PortPlan) -> Self {
        Self {
            plan,
            number,
            link: Link::default(),
            queues: 0,
            most_queues: 0,
            carrier: Arc::default(),
            attachment: None,
            failure: None,
            zero_copy: false,
            busy_polling: false,
        }
    }

    /// The direction of what arrives here.
    pub(super) fn arriving(&self) -> Direction {
        if self.number == TERMINALS_PORT { Direction::Receive } else { Direction::Transmit }
    }

    /// The XDP program's number for one of its queues.
    pub(super) fn queue_number(&self, queue: u32) -> usize {
        self.number * MAX_QUEUES as usize + queue as usize
    }

    /// Attaches the program, which passes everything here until it is told of the port.
    pub(super) fn attach(&mut self, program: &Program, wanted: XdpMode) -> Result<()> {
        let attach = |mode| program.attach(self.link.index, mode).map(|attachment| (attachment, mode));
        let is_taken = |error: &io::Error| matches!(error.raw_os_error(), Some(libc::EBUSY | libc::EEXIST));
        let name = &self.plan.name;
        let mtu = self.link.mtu;
        let attached = match attach(if wanted == XdpMode::Generic { AttachMode::Generic } else { AttachMode::Native }) {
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
        let attachment = PortAttachment { program: attached, changes: vec![Box::new(tags)] };
        if self.link.strips_tags().map_err(Error::cannot(format!("read the features of {name:?}")))?
            && (mode == AttachMode::Generic || program.ask_for_tags(&attachment.program, self.link.index).is_err())
        {
            tracing::warn!(
                "{name:?} may keep VLAN tags from XDP, and messages would lose them; if it carries VLANs, use native XDP on \
                 Linux 6.8 or later, or at a veth's other end run: ethtool -K PEER txvlan off tx-vlan-stag-hw-insert off"
            );
        }
        self.attachment = Some((attachment, mode));
        Ok(())
    }

    /// Whether its sockets still serve the device of its name. In zero-copy a NIC drops what is longer than a frame.
    pub(super) fn serves(&self, link: &Link) -> bool {
        link.index == self.link.index
            && !self.carrier.unbound.load(Relaxed)
            && (!self.zero_copy || fits_a_frame(link.mtu))
    }

    /// Binds a socket to every queue. `other` is a socket of another port, whose UMEM registration can be shared.
    pub(super) fn bind(&mut self, umem: &Arc<Umem>, other: Option<&Socket>, busy_poll: bool) -> Result<Vec<Socket>> {
        use af_xdp::BindMode::{Copy, SharedWith, ZeroCopy};
        let name = &self.plan.name;
        let sizes = RingSizes { receive: self.plan.ring(self.queues), transmit: IN_FLIGHT };
        if self.queues > MAX_QUEUES {
            return Err(Error::Failure(format!(
                "{name:?} has {} queues, and floodway serves {MAX_QUEUES}; lower them with `ethtool -L`",
                self.queues
            )));
        }
        let bind = |queue, mode: af_xdp::BindMode<'_>| Socket::bind(umem, self.link.index, queue, sizes, mode);
        // Sharers inherit their owner's mode, so a port in the other mode registers the same memory again.
        let shared =
            |zero_copy: bool, alone| other.filter(|other| other.is_zero_copy() == zero_copy).map_or(alone, SharedWith);
        let native = matches!(self.attachment, Some((_, AttachMode::Native)));
        let zero_copy = if !native {
            Err("zero-copy needs native XDP".into())
        } else if !fits_a_frame(self.link.mtu) {
            Err(format!("zero-copy needs an MTU of {} at most", MAX_MESSAGE as u32 - FRAMING))
        } else {
            bind(0, shared(true, ZeroCopy)).map_err(|error| format!("the driver refuses zero-copy: {error}"))
        };
        let refusal = |queue: u32| {
            move |error: io::Error| {
                let remedy = remedy(&error);
                Error::Failure(format!("cannot bind an AF_XDP socket to queue {queue} of {name:?}: {error}; {remedy}"))
            }
        };
        let first = zero_copy.or_else(|cause| {
            tracing::info!("{name:?}: copy mode, as {cause}");
            bind(0, shared(false, Copy)).map_err(refusal(0))
        })?;
        let mut sockets = vec![first];
        for queue in 1..self.queues {
            sockets.push(bind(queue, SharedWith(&sockets[0])).map_err(refusal(queue))?);
        }
        self.zero_copy = sockets[0].is_zero_copy();
        self.carrier.unbound.store(false, Relaxed);
        self.busy_polling = false;
        if busy_poll && let Err(cause) = self.start_busy_polling(&mut sockets) {
            tracing::info!("{:?}: no busy polling, as {cause}", self.plan.name);
        }
        Ok(sockets)
    }

    fn start_busy_polling(&mut self, sockets: &mut [Socket]) -> Result<(), String> {
        let can = sockets.iter().all(|socket| socket.can_busy_poll().unwrap_or(false));
        let (attachment, _) =
            self.attachment.as_mut().filter(|_| can).ok_or("the driver ties its queues to no NAPI instance")?;
        let deferral =
            IrqDeferral::set(&self.link).map_err(|error| format!("its interrupts cannot be deferred: {error}"))?;
        let mut started = sockets.iter_mut().map(|socket| socket.busy_poll(BATCH as u32));
        started.try_for_each(|result| result.map_err(|error| format!("the kernel refuses it: {error}")))?;
        attachment.changes.push(Box::new(deferral));
        self.busy_polling = true;
        Ok(())
    }

    pub(crate) fn stats(&self) -> crate::stats::Interface {
        crate::stats::Interface {
            name: self.plan.name.clone(),
            carrier: self.link.carrier,
            queues: self.queues,
            xdp_mode: self.attachment.as_ref().map(|(_, mode)| format!("{mode:?}").to_lowercase()),
            zero_copy: self.zero_copy,
            busy_polling: self.busy_polling,
            ..Default::default()
        }
    }

    /// Lets the workers send, or not, as the link was last seen.
    pub(super) fn publish_carrier(&self) {
        self.carrier.up.store(self.link.carrier, Relaxed);
    }
}

pub(crate) fn fits_a_frame(mtu: u32) -> bool {
    mtu <= MAX_MESSAGE as u32 - FRAMING
}

/// What mends a failure to bind.
fn remedy(error: &io::Error) -> &'static str {
    match error.raw_os_error() {
        Some(libc::EAFNOSUPPORT) => {
            "use a kernel with CONFIG_XDP_SOCKETS, and add AF_XDP to any RestrictAddressFamilies"
        }
        Some(libc::EBUSY) => "stop the program that has a socket there (`ss --xdp --processes` shows it)",
        Some(libc::ENOBUFS) => "raise the memlock limit, grant CAP_IPC_LOCK, or lower `pool.frames`",
        Some(libc::ENOMEM) => "free some memory, or lower `pool.frames`",
        _ => "`dmesg` may say why; try `terminals.xdp_mode = \"generic\"`",
    }
}
