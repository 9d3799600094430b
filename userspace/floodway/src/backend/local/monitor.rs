//! The thread that keeps the TAP device in order, and finds out for the worker what is slow or takes privileges.

use crate::host::{Interfaces, KernelLookup, Link, Listener, Mac, NatLookup, Route, SockDiag, Tap};
use crate::{Error, Result};
use crossbeam_queue::ArrayQueue;
use floodway_engine::Rate;
use floodway_engine::settings::Backend;
use std::net::SocketAddr;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::thread::Thread;
use std::time::{Duration, Instant};

/// How often the devices and the sockets are looked at, and how often the host's other settings.
const ROUND: Duration = Duration::from_millis(50);
const SLOW_ROUND: Duration = Duration::from_millis(500);
const STACKED_DEVICES: usize = 16;
const MAX_NAT_QUERIES: usize = 64;

/// What the monitor has found. The worker never waits for it.
pub(super) struct HostState {
    pub interface: String,
    pub ports: Vec<u16>,
    /// The backend has a `rate`.
    pub is_paced: AtomicBool,
    tap: Tap,
    /// The TAP device is up and redirected to the interface, and the worker is writing to it.
    is_redirected: AtomicBool,
    is_writing: AtomicBool,
    pub has_carrier: AtomicBool,
    pub index: AtomicU32,
    /// The bridge that the interface is a port of, or 0.
    pub controller: AtomicU32,
    mac: AtomicU64,
    /// Those of the VLANs, macvlans and bridge above it.
    stacked_macs: [AtomicU64; STACKED_DEVICES],
    /// Whether it forwards IPv4, and IPv6.
    pub forwards: [AtomicBool; 2],
    pub has_nat: AtomicBool,
    /// How many sockets are on the backend's ports.
    pub listeners: AtomicU32,
    /// Which of them gets a datagram depends on its sender.
    pub depends_on_sender: AtomicBool,
    /// Another device that one of them is bound to, or 0.
    pub bound_to: AtomicU32,
    /// Flows, and for each flow's destination what NAT has made of it.
    nat_queries: ArrayQueue<(SocketAddr, SocketAddr)>,
    pub nat_answers: ArrayQueue<(SocketAddr, Option<SocketAddr>)>,
    thread: OnceLock<Thread>,
}

fn number(mac: &[u8]) -> u64 {
    mac.iter().fold(0, |number, &byte| number << 8 | u64::from(byte))
}

/// The TAP device, while the monitor leaves it alone.
pub(super) struct TapWriter<'a>(&'a HostState);

impl TapWriter<'_> {
    /// Says whether the device took the frame. Unless it `keeps_mac`, a frame for a MAC address that the host no
    /// longer has gets the interface's.
    pub(super) fn write(&self, frame: &mut [u8], keeps_mac: bool) -> bool {
        if !keeps_mac && self.0.is_foreign(frame) {
            frame[..6].copy_from_slice(&self.0.mac.load(Relaxed).to_be_bytes()[2..]);
        }
        let is_written = self.0.tap.write(frame).is_ok();
        if !is_written {
            self.0.is_redirected.store(false, SeqCst);
            self.0.wake();
        }
        is_written
    }
}

impl HostState {
    pub(super) fn is_redirected(&self) -> bool {
        self.is_redirected.load(SeqCst)
    }

    /// The kernel redirects nothing to an interface without carrier.
    pub(super) fn is_ready(&self) -> bool {
        self.is_redirected() && self.has_carrier.load(Relaxed)
    }

    /// Calls `write`, unless the device is being changed.
    pub(super) fn write_with(&self, write: impl FnOnce(TapWriter<'_>)) {
        self.is_writing.store(true, SeqCst);
        if self.is_redirected() {
            write(TapWriter(self));
        }
        self.is_writing.store(false, SeqCst);
    }

    /// Whether a frame is for a unicast MAC address that is not this host's.
    pub(super) fn is_foreign(&self, frame: &[u8]) -> bool {
        let mac = number(&frame[..6]);
        frame[0] & 1 == 0 && [&self.mac].into_iter().chain(&self.stacked_macs).all(|own| own.load(Relaxed) != mac)
    }

    /// Asks what NAT has made of a flow that was just written. Says whether an answer will come.
    pub(super) fn ask_nat(&self, from: SocketAddr, to: SocketAddr) -> bool {
        self.nat_queries.push((from, to)).inspect(|()| self.wake()).is_ok()
    }

    fn wake(&self) {
        self.thread.get().inspect(|thread| thread.unpark());
    }
}

pub(super) struct LocalMonitor {
    backend: Backend,
    host: Arc<HostState>,
    interfaces: Interfaces,
    sockets: SockDiag,
    /// None in a kernel without netfilter.
    nat: Option<NatLookup>,
    /// The interface's index and MAC address, as the TAP device is redirected to them.
    target: (u32, Mac),
    next_slow_round: Instant,
    /// What was last logged about the TAP device and about NAT, so that each is said once.
    tap_failure: String,
    translations: Vec<(SocketAddr, SocketAddr)>,
}

impl LocalMonitor {
    pub(super) fn open(backend: &Backend, interface: &str) -> Result<Self> {
        let interfaces = Interfaces::open().map_err(Error::cannot("open a netlink socket"))?;
        let tap = Tap::new(&interfaces, "floodway").map_err(Error::cannot(
            "make a TAP device (`local` needs /dev/net/tun, and the tun and sch_ingress modules)",
        ))?;
        interfaces.named(interface).and_then(|target| tap.redirect_to(&interfaces, &target)).map_err(Error::cannot(
            format!("redirect to {interface:?} (`local` needs the cls_u32 and act_mirred modules)"),
        ))?;
        let sockets = SockDiag::open().and_then(|sockets| sockets.listening(&backend.ports).map(|_| sockets));
        let sockets = sockets.map_err(Error::cannot("watch UDP sockets (`local` needs the udp_diag module)"))?;
        let host = HostState {
            interface: interface.into(),
            ports: backend.ports.clone(),
            is_paced: (backend.rate != Rate::Unlimited).into(),
            tap,
            is_redirected: false.into(),
            is_writing: false.into(),
            has_carrier: false.into(),
            index: 0.into(),
            controller: 0.into(),
            mac: 0.into(),
            stacked_macs: Default::default(),
            forwards: Default::default(),
            has_nat: false.into(),
            listeners: 0.into(),
            depends_on_sender: false.into(),
            bound_to: 0.into(),
            nat_queries: ArrayQueue::new(MAX_NAT_QUERIES),
            nat_answers: ArrayQueue::new(2 * MAX_NAT_QUERIES),
            thread: OnceLock::new(),
        };
        let mut monitor = Self {
            backend: backend.clone(),
            host: Arc::new(host),
            interfaces,
            sockets,
            nat: NatLookup::open().ok(),
            target: Default::default(),
            next_slow_round: Instant::now(),
            tap_failure: String::new(),
            translations: Vec::new(),
        };
        monitor.refresh();
        Ok(monitor)
    }

    pub(super) fn host(&self) -> Arc<HostState> {
        self.host.clone()
    }

    /// Says how long to sleep, unless the worker asks for something.
    pub(super) fn round(&mut self) -> Duration {
        self.host.thread.get_or_init(std::thread::current);
        while let Some((from, to)) = self.host.nat_queries.pop() {
            let translation = self.nat.as_ref().and_then(|nat| nat.translation(from, to));
            self.host.nat_answers.force_push((to, translation));
            translation.into_iter().for_each(|real| self.log_translation(to, real));
        }
        self.refresh();
        ROUND
    }

    fn log_translation(&mut self, to: SocketAddr, real: SocketAddr) {
        if self.translations.len() < MAX_NAT_QUERIES && !self.translations.contains(&(to, real)) {
            self.translations.push((to, real));
            let news = format!("{:?}: NAT takes messages for {to} to {real}", self.backend.name);
            let is_local =
                KernelLookup::open().is_ok_and(|lookup| lookup.route(real.ip(), self.target.0) == Route::Local);
            if is_local || self.host.is_paced.load(Relaxed) {
                tracing::info!("{news}");
            } else {
                tracing::warn!("{news}, where no socket can be seen to set their pace; give this backend a `rate`");
            }
        }
    }

    fn refresh(&mut self) {
        let target = self.interfaces.named(&self.host.interface).ok();
        self.host.has_carrier.store(target.as_ref().is_some_and(|link| link.carrier), Relaxed);
        let Some(target) = target else { return };
        if Instant::now() >= self.next_slow_round {
            self.next_slow_round = Instant::now() + SLOW_ROUND;
            self.read_settings(&target);
        }
        self.count_listeners(target.index);
        match self.repair_tap(&target) {
            Ok(()) => self.tap_failure.clear(),
            Err(error) if error.to_string() != self.tap_failure => {
                tracing::warn!("{:?}: cannot mend its TAP device: {error}", self.backend.name);
                self.tap_failure = error.to_string();
            }
            Err(_) => {}
        }
    }

    /// Makes, raises and redirects the TAP device, as far as someone has undone that.
    fn repair_tap(&mut self, target: &Link) -> std::io::Result<()> {
        let host = &*self.host;
        let tap = self.interfaces.numbered(host.tap.index()).ok();
        let is_up = tap.as_ref().is_some_and(|tap| tap.carrier);
        let has_its_mac = tap.as_ref().is_some_and(|tap| tap.mac == target.mac);
        if host.is_redirected() && is_up && has_its_mac && self.target == (target.index, target.mac) {
            return Ok(());
        }
        host.is_redirected.store(false, SeqCst);
        if host.is_writing.load(SeqCst) {
            // The worker finishes its batch first.
            host.wake();
            std::thread::sleep(Duration::from_micros(200));
            return Ok(());
        }
        if tap.is_none() {
            host.tap.create(&self.interfaces)?;
        }
        host.tap.redirect_to(&self.interfaces, target)?;
        if !is_up {
            let fault = if tap.is_some() { "set down" } else { "deleted" };
            tracing::warn!("{:?}: its TAP device was {fault}, and is restored", self.backend.name);
        }
        self.target = (target.index, target.mac);
        host.index.store(target.index, Relaxed);
        host.mac.store(number(&target.mac), Relaxed);
        host.is_redirected.store(true, SeqCst);
        Ok(())
    }

    fn count_listeners(&self, interface: u32) {
        let Ok(mut listeners) = self.sockets.listening(&self.backend.ports) else { return };
        listeners.retain(|Listener { address, .. }| {
            let address = address.ip();
            address.is_unspecified()
                || (!address.is_loopback() && self.backend.to.iter().any(|to| to.contains(&address)))
        });
        listeners.sort_by_key(|listener| (listener.address, listener.is_v6));
        let is_shared = listeners.array_windows().any(|[a, b]| (a.address, a.is_v6) == (b.address, b.is_v6));
        let is_connected = listeners.iter().any(|listener| listener.is_connected);
        let bound_to = listeners.iter().map(|listener| listener.interface).find(|&to| to != 0 && to != interface);
        self.host.depends_on_sender.store(is_shared || is_connected, Relaxed);
        self.host.bound_to.store(bound_to.unwrap_or(0), Relaxed);
        self.host.listeners.store(listeners.len() as u32, Relaxed);
    }

    fn read_settings(&self, target: &Link) {
        let host = &*self.host;
        let all = self.interfaces.all().unwrap_or_default();
        let bridge = all.iter().find(|link| Some(link.index) == target.controller && link.bridge.is_some());
        let top = bridge.unwrap_or(target);
        let stacked = all.iter().filter(|link| link.parent == Some(top.index)).chain(bridge);
        let macs = stacked.map(|link| number(&link.mac)).chain(std::iter::repeat(u64::MAX));
        host.stacked_macs.iter().zip(macs).for_each(|(slot, mac)| slot.store(mac, Relaxed));
        host.controller.store(bridge.map_or(0, |bridge| bridge.index), Relaxed);
        for (forwards, folder) in host.forwards.iter().zip([format!("ipv4/conf/{}", top.name), "ipv6/conf/all".into()])
        {
            let setting = std::fs::read(format!("/proc/sys/net/{folder}/forwarding"));
            forwards.store(setting.is_ok_and(|setting| setting.starts_with(b"1")), Relaxed);
        }
        host.has_nat.store(self.nat.as_ref().is_some_and(NatLookup::is_configured), Relaxed);
    }
}
