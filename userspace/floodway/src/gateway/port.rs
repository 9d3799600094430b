//! One interface: the XDP program on it, and a socket on each of its queues.

use super::plan::{MAX_QUEUES, PortPlan};
use super::wire::{Carrier, IN_FLIGHT};
use crate::config::XdpMode;
use crate::host::Link;
use crate::{Error, Result};
use af_xdp::{RingSizes, Socket, Umem};
use floodway_engine::BATCH;
use floodway_xdp::{Attachment, Mode, Program};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

pub(super) struct Port {
    pub plan: PortPlan,
    /// Its place among the ports.
    pub number: usize,
    /// The device as it was last seen, and its RX queues.
    pub link: Link,
    pub queues: u32,
    pub carrier: Arc<Carrier>,
    pub attachment: Option<(Attachment, Mode)>,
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
            carrier: Arc::default(),
            attachment: None,
            zero_copy: false,
            busy_polling: false,
        }
    }

    /// The XDP program's number for one of its queues.
    pub(super) fn queue_number(&self, queue: u32) -> usize {
        self.number * MAX_QUEUES as usize + queue as usize
    }

    /// Attaches the program, which passes everything here until it is told of the port.
    pub(super) fn attach(&mut self, program: &Program, wanted: XdpMode) -> Result<()> {
        let attach = |mode| program.attach(self.link.index, mode).map(|attachment| (attachment, mode));
        let is_taken = |error: &std::io::Error| matches!(error.raw_os_error(), Some(libc::EBUSY | libc::EEXIST));
        let (name, mtu) = (&self.plan.name, self.link.mtu);
        let attached = match attach(if wanted == XdpMode::Generic { Mode::Generic } else { Mode::Native }) {
            Err(error) if wanted == XdpMode::Auto && !is_taken(&error) => {
                tracing::warn!(
                    "{name:?}: generic XDP, which is slower, as the driver refuses native XDP at MTU {mtu}: {error}"
                );
                attach(Mode::Generic)
            }
            attached => attached,
        };
        self.attachment = Some(attached.map_err(|error| {
            Error::Failure(if is_taken(&error) {
                format!("another XDP program is attached to {name:?}, and floodway displaces none; stop what loaded it (`bpftool net` shows it)")
            } else {
                format!("cannot attach XDP to {name:?} at MTU {mtu}: {error}; try `terminals.xdp_mode = \"auto\"`, or a lower MTU or fewer channels")
            })
        })?);
        Ok(())
    }

    /// Binds a socket to every queue. `other` is a socket of another port, whose UMEM registration can be shared.
    pub(super) fn bind(&mut self, umem: &Arc<Umem>, other: Option<&Socket>, busy_poll: bool) -> Result<Vec<Socket>> {
        use af_xdp::Mode::{Copy, SharedWith, ZeroCopy};
        let (name, sizes) = (&self.plan.name, RingSizes { receive: self.plan.ring(self.queues), transmit: IN_FLIGHT });
        if self.queues > MAX_QUEUES {
            return Err(Error::Failure(format!(
                "{name:?} has {} queues, and floodway serves {MAX_QUEUES}; lower them with `ethtool -L`",
                self.queues
            )));
        }
        let bind = |queue, mode: af_xdp::Mode<'_>| Socket::bind(umem, self.link.index, queue, sizes, mode);
        // Sharers inherit their owner's mode, so a port in the other mode registers the same memory again.
        let shared =
            |zero_copy: bool, alone| other.filter(|other| other.is_zero_copy() == zero_copy).map_or(alone, SharedWith);
        let native = matches!(self.attachment, Some((_, Mode::Native)));
        let zero_copy = if native {
            bind(0, shared(true, ZeroCopy)).map_err(|error| format!("the driver refuses zero-copy: {error}"))
        } else {
            Err("zero-copy needs native XDP".into())
        };
        let refusal = |queue| {
            Error::cannot(format!("bind an AF_XDP socket to queue {queue} of {name:?} (is another program using it?)"))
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
        self.busy_polling = busy_poll && sockets.iter().all(|socket| socket.can_busy_poll().unwrap_or(false));
        if self.busy_polling {
            sockets
                .iter_mut()
                .try_for_each(|socket| socket.busy_poll(BATCH as u32))
                .map_err(Error::cannot("turn busy polling on"))?;
        } else if busy_poll {
            tracing::info!("{name:?}: no busy polling, as the driver ties its queues to no NAPI instance");
        }
        Ok(sockets)
    }

    pub(super) fn stats(&self) -> crate::stats::Interface {
        crate::stats::Interface {
            name: self.plan.name.clone(),
            carrier: self.link.carrier,
            queues: self.queues,
            xdp_mode: self.attachment.as_ref().map(|(_, mode)| format!("{mode:?}").to_lowercase()),
            zero_copy: self.zero_copy,
            busy_polling: self.busy_polling,
        }
    }

    /// Lets the workers send, or not, as the link was last seen.
    pub(super) fn publish_carrier(&self) {
        self.carrier.up.store(self.link.carrier, Relaxed);
    }
}
