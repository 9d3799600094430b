//! Binds a device's AF_XDP sockets in the best mode that is safe, and gives them to the workers.

use super::Steering;
use super::port::Port;
use crate::host::Link;
use crate::plan::{MAX_QUEUES, TERMINALS_PORT};
use crate::transport::{IN_FLIGHT, XdpQueue, XskConfig, XskTransport, driver_frames};
use crate::worker::Workers;
use crate::{Error, Result, stats};
use af_xdp::{BindMode, RingSizes, Socket};
use floodway_xdp::AttachMode;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;

/// An RX ring must take a few batches before it sheds.
const SHALLOWEST_RING: u32 = 256;

/// Sockets that have registered the UMEM, which is slow and counts against the memlock limit each time. Later ones
/// share that, and inherit the mode.
#[derive(Default)]
pub(super) struct UmemRegistrations {
    zero_copy: Option<OwnedFd>,
    copy: Option<OwnedFd>,
    /// The kernel has refused a multi-buffer socket.
    lacks_multi_buffer: bool,
}

/// How a device's sockets are bound.
#[derive(Clone, Copy)]
struct SocketMode {
    zero_copy: bool,
    takes_jumbo: bool,
    ring: u32,
    driver_frames: u32,
}

impl Steering {
    /// Attaches the program to a port's device if need be, and gives it sockets. XDP steers to them once the port is
    /// [published](Self::publish).
    pub(super) fn bind(
        &mut self,
        number: usize,
        link: Link,
        registrations: &mut UmemRegistrations,
        workers: &Workers,
    ) -> Result<()> {
        self.prepare_device(number, link)?;
        let (first, mode) = self.bind_first_socket(number, registrations)?;
        self.ports[number].reset_busy_polling(self.options.busy_poll);
        self.give_to_worker(number, 0, first, mode, workers)?;
        for queue in 1..self.ports[number].sockets {
            let port = &self.ports[number];
            let socket = self.bind_socket(port, queue, mode, registrations).map_err(cannot_bind(port, queue))?;
            self.give_to_worker(number, queue, socket, mode, workers)?;
        }
        let port = &mut self.ports[number];
        let unused = port.queue_number(port.sockets)..port.queue_numbers().end;
        workers.ask_all(move |worker| worker.replace_sockets(unused, Vec::new()))?;
        port.carrier.megabits.store(port.link.megabits(), Relaxed);
        port.start_busy_polling_if_ready();
        log_steering(port.stats(), mode.ring);
        Ok(())
    }

    /// Attaches the program, and decides which queues get a socket.
    fn prepare_device(&mut self, number: usize, link: Link) -> Result<()> {
        let port = &mut self.ports[number];
        port.link = link;
        let name = port.name().to_owned();
        let read_nic =
            |link: &Link| link.nic_settings().map_err(Error::cannot(format!("read the settings of {name:?}")));
        match &mut port.attachment {
            Some(attachment) => attachment.narrowed_rss = None,
            None => {
                port.nic = read_nic(&port.link)?;
                port.carrier.busy_polls.store(false, Relaxed);
                port.attach(&self.program, self.options.mode)?;
            }
        }
        // Read after attaching, which makes some drivers change them.
        let queues = self.interfaces.queues(&name).map_err(Error::cannot("count an interface's queues"))?;
        port.nic = read_nic(&port.link)?;
        let owners = port.plan.backends.iter().flat_map(|backend| &self.layout.owners[backend]);
        let needed = owners.max().map_or(0, |last| last + 1);
        if (queues.receive.min(queues.transmit) as usize) < needed {
            return Err(Error::Failure(format!(
                "{name:?} now has too few queues for {needed} workers; add queues with `ethtool -L`, or restart floodway"
            )));
        }
        port.queues = queues.receive;
        port.sockets = port.plan.queues_to_serve(port.queues, &port.nic);
        if port.sockets < port.queues && port.nic.rss_queues != Some(port.sockets) {
            port.narrow_rss();
        }
        if port.sockets > MAX_QUEUES {
            return Err(Error::Failure(format!(
                "{name:?} has {} queues, and floodway serves {MAX_QUEUES}; lower them with `ethtool -L`",
                port.queues
            )));
        }
        port.most_sockets = port.most_sockets.max(port.sockets);
        Ok(())
    }

    /// It shows whether the driver takes zero-copy.
    fn bind_first_socket(
        &mut self,
        number: usize,
        registrations: &mut UmemRegistrations,
    ) -> Result<(Socket, SocketMode)> {
        let port = &self.ports[number];
        let wanted = self.zero_copy_mode(port);
        let is_wanted = wanted.is_ok();
        let zero_copy = wanted.and_then(|mode| match self.bind_socket(port, 0, mode, registrations) {
            Ok(socket) => Ok((socket, mode)),
            Err(error) => Err(format!("the driver refuses zero-copy: {error}")),
        });
        let (socket, mode) = zero_copy.or_else(|cause| {
            tracing::info!("{:?}: copy mode, as {cause}", port.name());
            self.bind_first_in_copy_mode(port, registrations).map_err(cannot_bind(port, 0))
        })?;
        let port = &mut self.ports[number];
        port.zero_copy = mode.zero_copy;
        port.awaits_zero_copy = is_wanted && !mode.zero_copy && !port.link.is_up;
        port.carrier.unbound.store(false, Relaxed);
        Ok((socket, mode))
    }

    /// It shows whether the kernel has multi-buffer sockets.
    fn bind_first_in_copy_mode(
        &self,
        port: &Port,
        registrations: &mut UmemRegistrations,
    ) -> io::Result<(Socket, SocketMode)> {
        let takes_jumbo = !registrations.lacks_multi_buffer;
        let mode =
            SocketMode { zero_copy: false, takes_jumbo, ring: port.plan.ring(port.sockets, 0), driver_frames: 0 };
        match self.bind_socket(port, 0, mode, registrations) {
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) && takes_jumbo && registrations.copy.is_none() => {
                tracing::info!("jumbo frames pass unranked, as multi-buffer sockets need Linux 6.6");
                registrations.lacks_multi_buffer = true;
                self.bind_first_in_copy_mode(port, registrations)
            }
            bound => Ok((bound?, mode)),
        }
    }

    /// Or why zero-copy would not be safe.
    fn zero_copy_mode(&self, port: &Port) -> Result<SocketMode, String> {
        if port.attachment.as_ref().is_none_or(|attachment| attachment.mode != AttachMode::Native) {
            return Err("zero-copy needs native XDP".into());
        }
        if self.options.zero_copy_chunks(&port.link, &port.nic)? > self.umem.chunk_size() {
            return Err("this device needs larger frames for zero-copy, which a restart brings".into());
        }
        let driver_frames = driver_frames(port.nic.hardware_ring);
        let ring = port.plan.ring(port.sockets, driver_frames);
        if ring < SHALLOWEST_RING {
            return Err("the device's own rings now need more frames for zero-copy, which a restart brings".into());
        }
        Ok(SocketMode { zero_copy: true, takes_jumbo: false, ring, driver_frames })
    }

    fn bind_socket(
        &self,
        port: &Port,
        queue: u32,
        mode: SocketMode,
        registrations: &mut UmemRegistrations,
    ) -> io::Result<Socket> {
        let (registration, unshared) = match mode.zero_copy {
            true => (&mut registrations.zero_copy, BindMode::ZeroCopy),
            false if mode.takes_jumbo => (&mut registrations.copy, BindMode::CopyMultiBuffer),
            false => (&mut registrations.copy, BindMode::Copy),
        };
        let sizes = RingSizes { receive: (mode.ring + mode.driver_frames).next_power_of_two(), transmit: IN_FLIGHT };
        let bind_mode = registration.as_ref().map_or(unshared, |owner| BindMode::SharedWith(owner.as_fd()));
        let socket = Socket::bind(&self.umem, port.link.index, queue, sizes, bind_mode)?;
        if registration.is_none() {
            *registration = Some(socket.fd()?.try_clone_to_owned()?);
        }
        Ok(socket)
    }

    /// Returns once the worker has stocked the fill ring. In zero-copy the queue receives nothing until then, not even
    /// for the kernel.
    fn give_to_worker(
        &mut self,
        number: usize,
        queue: u32,
        mut socket: Socket,
        mode: SocketMode,
        workers: &Workers,
    ) -> Result<()> {
        self.ports[number].prepare_busy_polling(&mut socket);
        let port = &self.ports[number];
        let worker = queue as usize % port.plan.workers;
        let queue = port.queue_number(queue);
        let owners = (0..self.layout.owners.len()).map(|backend| self.layout.owner(backend, worker));
        self.program.set_queue(queue, mode.ring, worker, owners);
        let fd = socket.fd().expect("it is bound to a device");
        self.program.set_takes_jumbo(queue, mode.takes_jumbo);
        self.program.set_socket(queue, fd).map_err(Error::cannot("give a socket to XDP"))?;
        let is_bridge = self.ports[TERMINALS_PORT].plan.is_bridged;
        let config = XskConfig {
            id: queue,
            interface: port.interface,
            ring: mode.ring,
            driver_frames: mode.driver_frames,
            takes_jumbo: mode.takes_jumbo,
            arriving: port.arriving(),
            backends: port.plan.backends,
            carrier: port.carrier.clone(),
            may_busy_poll: port.awaits_napi,
            polls_to_send: port.driver().polls_to_send,
            xdp_queue: Some(XdpQueue { shared: self.shared_state().clone(), number: queue }),
            mac_samples: (is_bridge && port.interface == TERMINALS_PORT).then(|| self.mac_samples.clone()),
        };
        let socket = XskTransport::new(socket, config, self.umem.frames());
        workers.ask(worker, move |worker| worker.replace_sockets(queue..queue + 1, vec![socket]))
    }
}

impl Port {
    /// Keeps traffic to the queues that get a socket. If the driver refuses, all get one.
    fn narrow_rss(&mut self) {
        match self.link.narrow_rss(self.sockets, self.queues) {
            Ok(guard) => {
                let Self { sockets, queues, .. } = *self;
                tracing::info!("{:?}: RSS uses {sockets} of its {queues} queues while floodway runs", self.name());
                self.nic.rss_queues = Some(self.sockets);
                self.attachment.as_mut().expect("it is attached").narrowed_rss = Some(Box::new(guard));
            }
            Err(error) => {
                tracing::warn!(
                    "{:?}: every queue takes memory for a socket, as RSS stays as it is: {error}",
                    self.name()
                );
                self.sockets = self.queues;
            }
        }
    }
}

fn cannot_bind(port: &Port, queue: u32) -> impl FnOnce(io::Error) -> Error {
    move |error| {
        let name = port.name();
        let remedy = remedy(&error);
        Error::Failure(format!("cannot bind an AF_XDP socket to queue {queue} of {name:?}: {error}; {remedy}"))
    }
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

fn log_steering(interface: stats::Interface, ring: u32) {
    let stats::Interface { name, bond, queues, xdp_mode, zero_copy, busy_polling, .. } = interface;
    let bond = bond.map_or(String::new(), |bond| format!(", for the bond {bond:?}"));
    let plural = if queues == 1 { "" } else { "s" };
    let mode = xdp_mode.unwrap_or_default();
    let copy = if zero_copy { "zero-copy" } else { "copy mode" };
    let busy = if busy_polling { ", busy polling" } else { "" };
    tracing::info!("{name:?}: steering {queues} queue{plural} of {ring} frames, {mode} XDP, {copy}{busy}{bond}");
}
