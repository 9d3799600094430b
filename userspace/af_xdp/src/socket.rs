//! A socket on one queue of one device, with its four rings.

use crate::check;
use crate::descriptor::Descriptor;
use crate::mapping::Mapping;
use crate::ring::{self, Consumer, Producer};
use crate::simulated::{SimulatedKernel, SimulatedNic};
use crate::umem::{FRAME_SIZE, Umem};
use libc::{SOL_SOCKET, SOL_XDP, c_int};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::ptr::{null, null_mut};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

// Too new for `libc`.
const XDP_MAX_TX_SKB_BUDGET: c_int = 9;
/// The kernel frees a closed socket's queue and locked memory later, from a work queue.
const RELEASE_DEADLINE: Duration = Duration::from_secs(2);

/// How a socket gets its UMEM.
#[derive(Clone, Copy)]
pub enum BindMode<'a> {
    Copy,
    /// A packet may have several frames. Before Linux 6.6 it fails with `EINVAL`.
    CopyMultiBuffer,
    /// Fails, and does not fall back, if the driver cannot do it.
    ZeroCopy,
    /// The registration of a socket on another device or queue, whose mode is inherited.
    SharedWith(BorrowedFd<'a>),
}

/// Entries in each pair of rings. Powers of two.
#[derive(Clone, Copy, Debug)]
pub struct RingSizes {
    /// RX and fill.
    pub receive: u32,
    /// TX and completion.
    pub transmit: u32,
}

/// What came of [`Socket::kick`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KickResult {
    Done,
    /// Some descriptors are still in the ring. Kick again later; never submit them again.
    Again,
    /// The device dropped one packet. Its frame, at this address, is completed like the sent ones.
    Dropped(Option<u64>),
}

/// The kernel's counters since the socket was bound.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct XskCounters {
    /// Packets that XDP redirected here, but that found no fill frame or no RX slot.
    pub receive_dropped: u64,
    pub transmit_invalid: u64,
}

/// Where a socket's system calls go.
enum Kernel {
    Real(OwnedFd),
    Simulated(Arc<SimulatedKernel>),
}

/// Frames given to [`fill`](Self::fill) or [`transmit`](Self::transmit) are the kernel's until
/// [`receive`](Self::receive) or [`complete`](Self::complete) names them.
pub struct Socket {
    fill: Producer<u64>,
    rx: Consumer<libc::xdp_desc>,
    tx: Producer<libc::xdp_desc>,
    completion: Consumer<u64>,
    kernel: Kernel,
    zero_copy: bool,
    prefers_busy_poll: bool,
    _umem: Arc<Umem>,
}

impl Socket {
    /// Binds with `need_wakeup`. Needs `CAP_NET_RAW`.
    pub fn bind(umem: &Arc<Umem>, ifindex: u32, queue: u32, sizes: RingSizes, mode: BindMode<'_>) -> io::Result<Self> {
        let deadline = Instant::now() + RELEASE_DEADLINE;
        loop {
            match Self::bind_once(umem, ifindex, queue, sizes, mode) {
                Err(error)
                    if matches!(error.raw_os_error(), Some(libc::EBUSY | libc::ENOBUFS))
                        && Instant::now() < deadline =>
                {
                    std::thread::sleep(Duration::from_millis(10));
                }
                result => return result,
            }
        }
    }

    fn bind_once(umem: &Arc<Umem>, ifindex: u32, queue: u32, sizes: RingSizes, mode: BindMode<'_>) -> io::Result<Self> {
        // SAFETY: the descriptor is new, so nothing else owns it.
        let fd =
            unsafe { OwnedFd::from_raw_fd(check(libc::socket(libc::AF_XDP, libc::SOCK_RAW | libc::SOCK_CLOEXEC, 0))?) };
        let (flags, shared_fd) = match mode {
            BindMode::Copy => (libc::XDP_COPY | libc::XDP_USE_NEED_WAKEUP, 0),
            BindMode::CopyMultiBuffer => (libc::XDP_COPY | libc::XDP_USE_NEED_WAKEUP | libc::XDP_USE_SG, 0),
            BindMode::ZeroCopy => (libc::XDP_ZEROCOPY | libc::XDP_USE_NEED_WAKEUP, 0),
            BindMode::SharedWith(owner) => (libc::XDP_SHARED_UMEM, owner.as_raw_fd() as u32),
        };
        if !matches!(mode, BindMode::SharedWith(_)) {
            let addr = umem.mapping.start as u64;
            let len = umem.mapping.len as u64;
            // In copy mode the kernel fills a chunk to its end, and only a frame's worth is ever read.
            let chunk_size =
                if matches!(mode, BindMode::ZeroCopy) { umem.chunk_size().bytes() } else { FRAME_SIZE } as u32;
            let region = libc::xdp_umem_reg { addr, len, chunk_size, headroom: 0, flags: 0, tx_metadata_len: 0 };
            set(&fd, SOL_XDP, libc::XDP_UMEM_REG, region)?;
        }
        set(&fd, SOL_XDP, libc::XDP_UMEM_FILL_RING, sizes.receive)?;
        set(&fd, SOL_XDP, libc::XDP_RX_RING, sizes.receive)?;
        set(&fd, SOL_XDP, libc::XDP_TX_RING, sizes.transmit)?;
        set(&fd, SOL_XDP, libc::XDP_UMEM_COMPLETION_RING, sizes.transmit)?;
        // Both only save system calls in copy mode, so a kernel or user that cannot have them does without.
        let _ = set(&fd, SOL_XDP, XDP_MAX_TX_SKB_BUDGET, sizes.transmit);
        let _ = set(&fd, SOL_SOCKET, libc::SO_SNDBUFFORCE, sizes.transmit * FRAME_SIZE as u32 * 2);

        let at: libc::xdp_mmap_offsets = get(&fd, SOL_XDP, libc::XDP_MMAP_OFFSETS)?;
        let map = |len: usize, page: libc::off_t| {
            Mapping::new(len, libc::MAP_SHARED | libc::MAP_POPULATE, fd.as_raw_fd(), page).map(Arc::new)
        };
        let RingSizes { receive, transmit } = sizes;
        let fill = map(ring::bytes::<u64>(&at.fr, receive), libc::XDP_UMEM_PGOFF_FILL_RING as libc::off_t)?;
        let rx = map(ring::bytes::<libc::xdp_desc>(&at.rx, receive), libc::XDP_PGOFF_RX_RING)?;
        let tx = map(ring::bytes::<libc::xdp_desc>(&at.tx, transmit), libc::XDP_PGOFF_TX_RING)?;
        let completion =
            map(ring::bytes::<u64>(&at.cr, transmit), libc::XDP_UMEM_PGOFF_COMPLETION_RING as libc::off_t)?;

        let address = libc::sockaddr_xdp {
            sxdp_family: libc::AF_XDP as u16,
            sxdp_flags: flags,
            sxdp_ifindex: ifindex,
            sxdp_queue_id: queue,
            sxdp_shared_umem_fd: shared_fd,
        };
        // SAFETY: the pointer and length describe `address`.
        check(unsafe { libc::bind(fd.as_raw_fd(), (&raw const address).cast(), size_of_val(&address) as u32) })?;
        Ok(Self {
            fill: Producer::new(fill, at.fr, receive),
            rx: Consumer::new(rx, at.rx, receive),
            tx: Producer::new(tx, at.tx, transmit),
            completion: Consumer::new(completion, at.cr, transmit),
            zero_copy: get::<u32>(&fd, SOL_XDP, libc::XDP_OPTIONS)? & libc::XDP_OPTIONS_ZEROCOPY != 0,
            prefers_busy_poll: false,
            kernel: Kernel::Real(fd),
            _umem: umem.clone(),
        })
    }

    /// A socket that needs no privileges and makes no system call. The device plays the kernel's part.
    pub fn in_memory(umem: &Arc<Umem>, sizes: RingSizes, zero_copy: bool) -> io::Result<(Self, SimulatedNic)> {
        let (fill, device_fill) = ring::in_memory(sizes.receive)?;
        let (device_rx, rx) = ring::in_memory(sizes.receive)?;
        let (tx, device_tx) = ring::in_memory(sizes.transmit)?;
        let (device_completion, completion) = ring::in_memory(sizes.transmit)?;
        let device = SimulatedNic::new(umem.clone(), device_fill, device_rx, device_tx, device_completion);
        let kernel = Kernel::Simulated(device.kernel.clone());
        let socket =
            Self { fill, rx, tx, completion, kernel, zero_copy, prefers_busy_poll: false, _umem: umem.clone() };
        Ok((socket, device))
    }

    /// Fails for a socket that is [in memory](Self::in_memory).
    #[inline]
    pub fn fd(&self) -> io::Result<BorrowedFd<'_>> {
        match &self.kernel {
            Kernel::Real(fd) => Ok(fd.as_fd()),
            Kernel::Simulated(_) => Err(io::ErrorKind::Unsupported.into()),
        }
    }

    /// As the kernel's `XDP_OPTIONS` reports it.
    pub fn is_zero_copy(&self) -> bool {
        self.zero_copy
    }

    /// Whether the driver tied the queue to a NAPI instance, without which busy polling silently does nothing.
    /// Older kernels tell only once a packet has arrived.
    pub fn can_busy_poll(&self) -> io::Result<bool> {
        match &self.kernel {
            Kernel::Real(fd) => Ok(get::<u32>(fd, SOL_SOCKET, libc::SO_INCOMING_NAPI_ID)? != 0),
            Kernel::Simulated(kernel) => {
                kernel.napi_id_queries.fetch_add(1, Relaxed);
                Ok(kernel.has_napi_id.load(Relaxed))
            }
        }
    }

    /// As soon as it [can](Self::can_busy_poll), [`wake`](Self::wake) and [`kick`](Self::kick) run the driver on the
    /// calling core, `budget` packets at a time. Needs `CAP_NET_ADMIN`.
    pub fn busy_poll(&mut self, budget: u32) -> io::Result<()> {
        if let Kernel::Real(fd) = &self.kernel {
            set(fd, SOL_SOCKET, libc::SO_BUSY_POLL_BUDGET, budget)?;
            set(fd, SOL_SOCKET, libc::SO_BUSY_POLL, 20u32)?;
            // Last, so that after a failure the kernel still wakes the driver.
            set(fd, SOL_SOCKET, libc::SO_PREFER_BUSY_POLL, 1u32)?;
        }
        self.prefers_busy_poll = true;
        Ok(())
    }

    /// Whether its device has left the namespace since the last call. No socket recovers from that.
    pub fn was_unbound(&self) -> bool {
        let error = self.fd().and_then(|fd| get::<c_int>(fd, SOL_SOCKET, libc::SO_ERROR));
        error.is_ok_and(|error| error == libc::ENETDOWN)
    }

    pub fn statistics(&self) -> io::Result<XskCounters> {
        let counts: libc::xdp_statistics = get(self.fd()?, SOL_XDP, libc::XDP_STATISTICS)?;
        Ok(XskCounters {
            receive_dropped: counts.rx_dropped + counts.rx_ring_full,
            transmit_invalid: counts.tx_invalid_descs,
        })
    }

    /// How many frames can be lent now. The kernel frees a frame's slot only after it has published the packet in it, so
    /// this may be fewer than have been received.
    #[inline]
    pub fn fill_room(&self) -> u32 {
        self.fill.room()
    }

    /// Lends frames for reception.
    ///
    /// # Panics
    /// If there is no [room](Self::fill_room) for them all.
    ///
    /// # Safety
    /// The kernel writes these frames, so nothing else may use them until they are received.
    ///
    /// ```compile_fail,E0133
    /// # fn lend_twice(socket: &mut af_xdp::Socket) {
    /// socket.fill([0, 0].into_iter());
    /// # }
    /// ```
    #[inline]
    pub unsafe fn fill(&mut self, addresses: impl ExactSizeIterator<Item = u64>) {
        self.fill.push(addresses);
    }

    /// Visits up to `most` received packets, and says how many.
    #[inline]
    pub fn receive(&mut self, most: u32, mut visit: impl FnMut(Descriptor)) -> u32 {
        self.rx.pop(most, |entry| visit(entry.into()))
    }

    /// Lets the driver receive, if it waits to be asked, and says how many packets that brought. Call it whenever the
    /// RX ring runs empty. Busy polling holds interrupts back, so it is done only while more is `expected`.
    #[inline]
    pub fn wake(&self, expected: bool) -> u32 {
        if !((self.prefers_busy_poll && expected) || self.fill.needs_wakeup()) {
            return 0;
        }
        self.kernel.recvfrom();
        self.rx.waiting()
    }

    /// Queues packets, which leave on [`kick`](Self::kick).
    ///
    /// # Panics
    /// If they and the [unsent](Self::unsent) ones are more than the ring holds.
    ///
    /// # Safety
    /// The kernel reads these frames, so nothing may write them until they are completed.
    #[inline]
    pub unsafe fn transmit(&mut self, packets: impl ExactSizeIterator<Item = Descriptor>) {
        self.tx.push(packets.map(Into::into));
    }

    /// Packets in the TX ring that the kernel has not taken yet.
    #[inline]
    pub fn unsent(&self) -> u32 {
        self.tx.pending()
    }

    /// Makes the kernel work on the TX ring, if it waits to be asked.
    ///
    /// A busy-polling `sendto` skips the driver's wake-up, and `polls_first` makes that with a `poll`. Some drivers send
    /// nothing without it. On the others it raises an interrupt, which undoes busy polling.
    pub fn kick(&mut self, polls_first: bool) -> io::Result<KickResult> {
        let may_skip_wakeup = self.prefers_busy_poll && self.zero_copy;
        if !may_skip_wakeup && !self.tx.needs_wakeup() {
            return Ok(KickResult::Done);
        }
        if may_skip_wakeup && polls_first {
            self.kernel.poll();
        }
        match self.kernel.sendto() {
            Ok(()) => Ok(KickResult::Done),
            Err(error) => match error.raw_os_error() {
                Some(libc::EAGAIN | libc::ENOBUFS | libc::ENOMEM | libc::ENETDOWN) => Ok(KickResult::Again),
                // The call frees the dropped packet last, so its completion is the newest.
                Some(libc::EBUSY) => Ok(KickResult::Dropped(self.completion.newest())),
                _ => Err(error),
            },
        }
    }

    /// Visits the address of every packet that the kernel has finished with, in any order, and says how many.
    #[inline]
    pub fn complete(&mut self, visit: impl FnMut(u64)) -> u32 {
        self.completion.pop(u32::MAX, visit)
    }
}

impl Kernel {
    fn poll(&self) {
        match self {
            Self::Real(fd) => {
                let mut ready = libc::pollfd { fd: fd.as_raw_fd(), events: libc::POLLOUT, revents: 0 };
                // SAFETY: the pointer is to one `pollfd`.
                unsafe { libc::poll(&raw mut ready, 1, 0) };
            }
            Self::Simulated(kernel) => _ = kernel.poll.fetch_add(1, Relaxed),
        }
    }

    #[inline]
    fn sendto(&self) -> io::Result<()> {
        match self {
            Self::Real(fd) => {
                // SAFETY: no buffer is passed.
                let sent = unsafe { libc::sendto(fd.as_raw_fd(), null(), 0, libc::MSG_DONTWAIT, null(), 0) };
                check(sent as c_int)?;
            }
            Self::Simulated(kernel) => _ = kernel.sendto.fetch_add(1, Relaxed),
        }
        Ok(())
    }

    #[inline]
    fn recvfrom(&self) {
        match self {
            Self::Real(fd) => {
                // SAFETY: no buffer is passed. A failure means that the link is down, which leaves nothing to receive.
                unsafe { libc::recvfrom(fd.as_raw_fd(), null_mut(), 0, libc::MSG_DONTWAIT, null_mut(), null_mut()) };
            }
            Self::Simulated(kernel) => _ = kernel.recvfrom.fetch_add(1, Relaxed),
        }
    }
}

fn set<T>(fd: impl AsFd, level: c_int, name: c_int, value: T) -> io::Result<()> {
    // SAFETY: the pointer and length describe `value`.
    check(unsafe {
        libc::setsockopt(fd.as_fd().as_raw_fd(), level, name, (&raw const value).cast(), size_of::<T>() as u32)
    })
    .map(drop)
}

/// `T` is one of the kernel's structures of integers.
fn get<T: Copy>(fd: impl AsFd, level: c_int, name: c_int) -> io::Result<T> {
    let mut value = std::mem::MaybeUninit::<T>::zeroed();
    let mut len = size_of::<T>() as u32;
    // SAFETY: the pointer and length describe `value`, for which any bytes are valid.
    unsafe {
        check(libc::getsockopt(fd.as_fd().as_raw_fd(), level, name, value.as_mut_ptr().cast(), &raw mut len))?;
        Ok(value.assume_init())
    }
}
