//! Tells the loaded program where to steer: its interfaces, their queues and sockets, and the ways out.

use super::Program;
use floodway_engine::{BackendSet, Direction};
use libbpf_rs::{Error, MapCore, MapFlags};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::Ordering::{Relaxed, Release};
use zerocopy::IntoBytes;

impl Program {
    /// So many of the first ports face the terminals. At first it is one.
    pub fn set_terminal_ports(&self, count: usize) {
        self.shared_state.global().terminal_ports.store(count as u32, Relaxed);
    }

    /// Steers the set of `backends` on an interface, whose queues are `first_queue` and those after it.
    pub fn set_port(&self, port: usize, ifindex: u32, first_queue: usize, queues: usize, backends: BackendSet) {
        let port = &self.shared_state.global().ports[port];
        port.first_queue.store(first_queue as u32, Relaxed);
        port.queue_count.store(queues as u32, Relaxed);
        port.backends.store(backends.bits() as u32, Relaxed);
        port.ifindex.store(ifindex, Release);
    }

    /// From now on all that arrives at a port passes, uncounted. The rest of its entry stays, as a frame that XDP has
    /// begun on may still read it.
    pub fn clear_port(&self, port: usize) {
        self.shared_state.global().ports[port].ifindex.store(0, Release);
    }

    /// Longer messages are left to the kernel, since AF_XDP does not check the MTU of the way out.
    pub fn set_mtu(&self, backend: usize, direction: Direction, mtu: u32) {
        self.shared_state.global().mtu[direction as usize][backend].store(mtu, Relaxed);
    }

    /// Goes on steering and shedding for a backend while its worker hangs, since the kernel has no way to reach it.
    pub fn set_fail_closed(&self, backend: usize) {
        self.shared_state.global().fail_closed.fetch_or(1 << backend, Relaxed);
    }

    /// Says who serves a queue whose RX ring has `ring` entries, and by backend whom its messages go to.
    /// The queue starts with no room.
    pub fn set_queue(&self, queue: usize, ring: u32, worker: usize, owners: impl Iterator<Item = usize>) {
        let queue = self.shared_state.queue(queue);
        queue.limit.store(queue.steered.load(Relaxed), Relaxed);
        queue.shed_below.store(ring / 4, Relaxed);
        queue.worker.store(worker as u8, Relaxed);
        for (entry, owner) in queue.owners.iter().zip(owners) {
            entry.store(owner as u8, Relaxed);
        }
    }

    /// Says whether a queue's socket takes a frame in several buffers.
    pub fn set_takes_jumbo(&self, queue: usize, takes_jumbo: bool) {
        self.shared_state.queue(queue).takes_jumbo.store(takes_jumbo.into(), Relaxed);
    }

    pub fn set_socket(&self, queue: usize, socket: BorrowedFd<'_>) -> Result<(), Error> {
        self.sockets.update((queue as u32).as_bytes(), socket.as_raw_fd().as_bytes(), MapFlags::ANY)
    }
}
