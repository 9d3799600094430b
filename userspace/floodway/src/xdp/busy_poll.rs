//! Starts busy polling on a device.
//!
//! It needs a socket to know its NAPI instance. Before Linux 6.13 (6.15 in copy mode) a socket learns that only from
//! the first frame. So the options are set at bind, and interrupts are deferred once a worker has seen an instance.

use super::deferral::IrqDeferral;
use super::port::Port;
use af_xdp::Socket;
use floodway_engine::BATCH;
use floodway_xdp::AttachMode;
use std::sync::atomic::Ordering::Relaxed;

impl Port {
    /// Call it before binding new sockets.
    pub(super) fn reset_busy_polling(&mut self, is_wanted: bool) {
        self.carrier.busy_polls.store(false, Relaxed);
        self.carrier.has_napi.store(false, Relaxed);
        let is_native = self.attachment.as_ref().is_some_and(|attachment| attachment.mode == AttachMode::Native);
        self.awaits_napi = is_wanted;
        if !is_native {
            self.give_up_busy_polling("it needs native XDP");
        } else if !self.driver().busy_polls {
            self.give_up_busy_polling("the driver ties its queues to no NAPI instance");
        } else if let Err(error) = IrqDeferral::check(&self.link) {
            self.give_up_busy_polling(&format!("its interrupts cannot be deferred: {error}"));
        }
    }

    /// This takes a capability that workers do not have.
    pub(super) fn prepare_busy_polling(&mut self, socket: &mut Socket) {
        if self.awaits_napi
            && let Err(error) = socket.busy_poll(BATCH as u32)
        {
            self.give_up_busy_polling(&format!("the kernel refuses it: {error}"));
        }
    }

    /// Says whether it has started now.
    pub(super) fn start_busy_polling_if_ready(&mut self) -> bool {
        let is_ready = self.awaits_napi && self.carrier.has_napi.load(Relaxed);
        let Some(attachment) = self.attachment.as_mut().filter(|_| is_ready) else { return false };
        match IrqDeferral::set(&self.link) {
            Ok(deferral) => {
                attachment.changes.push(Box::new(deferral));
                self.carrier.busy_polls.store(true, Relaxed);
                self.awaits_napi = false;
                true
            }
            Err(error) => {
                self.give_up_busy_polling(&format!("its interrupts cannot be deferred: {error}"));
                false
            }
        }
    }

    fn give_up_busy_polling(&mut self, cause: &str) {
        if std::mem::take(&mut self.awaits_napi) {
            tracing::info!("{:?}: no busy polling, as {cause}", self.name());
        }
    }
}
