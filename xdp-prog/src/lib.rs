//! floodway's XDP program, embedded, and its loader.
//!
//! One [`Program`] serves every interface. Port 0 faces the terminals; RX queues are numbered through all ports.

mod shared;
mod stations;

pub use libbpf_rs::Error;
pub use stations::{Station, Stations};

use floodway_engine::rules::{Cell, Table};
use floodway_engine::settings::{Settings, any_address};
use floodway_engine::{Direction, Passed, Router};
use ipnet::IpNet;
use libbpf_rs::{MapCore, MapFlags, MapHandle, MapType, Object, ObjectBuilder, PrintLevel, libbpf_sys};
use shared::{Mapped, Queue, Shared};
use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};
use zerocopy::IntoBytes;

static OBJECT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/steer.bpf.o"));
static ASKING_OBJECT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/steer-asking.bpf.o"));

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// In the driver.
    Native,
    /// In the network stack, for any driver.
    Generic,
}

/// The program on one interface. It detaches when this is dropped, and when the process dies.
pub struct Attachment {
    link: OwnedFd,
}

/// What XDP did with a frame, numbered as in the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Shed = 1,
    Pass = 2,
    Steer = 4,
}

/// The table that XDP walks, with its counters.
struct Installed {
    cells: Mapped<AtomicU64>,
    hits: usize,
    entries: usize,
}

pub struct Program {
    program: OwnedFd,
    /// All of them, by name, for programs that are bound to one device.
    maps: HashMap<OsString, MapHandle>,
    sockets: MapHandle,
    tables: MapHandle,
    table: Option<Installed>,
    workers: usize,
    gauges: Gauges,
}

/// What workers tell XDP as they run, and what XDP counts. No system call is involved.
#[derive(Clone)]
pub struct Gauges {
    shared: Arc<Mapped<Shared>>,
    queues: Arc<Mapped<Queue>>,
}

fn handle(object: &Object, name: &str) -> Result<MapHandle, Error> {
    MapHandle::try_from(&object.maps().find(|map| map.name() == name).expect("the program has this map"))
}

fn only_program(object: &Object) -> io::Result<OwnedFd> {
    object.progs().next().expect("there is one program").as_fd().try_clone_to_owned()
}

/// `struct address` in `parse.h`.
fn prefix_key(net: IpNet) -> Vec<u8> {
    let (v6, address) = match net {
        IpNet::V4(net) => (0, u128::from(net.network().to_bits()) << 96),
        IpNet::V6(net) => (1, net.network().to_bits()),
    };
    [[32 + u32::from(net.prefix_len()), v6].as_bytes(), &address.to_be_bytes()].concat()
}

impl Program {
    /// Loads the program for so many RX queues and workers in all. It steers nothing until it has ports and sockets.
    pub fn load(settings: &Settings, router: &Router, queues: usize, workers: usize) -> Result<Self, Error> {
        libbpf_rs::set_print(Some((PrintLevel::Warn, |_, line| tracing::debug!("{}", line.trim_end()))));
        let mut open = ObjectBuilder::default().name("floodway")?.open_memory(OBJECT)?;
        let from: Vec<_> = settings.from.iter().map(|&net| (net, 1)).collect();
        let prefixes = [("from", &from[..]), ("to", router.to_prefixes())];
        for mut map in open.maps_mut() {
            match map.name().to_str() {
                Some("queues" | "sockets") => map.set_max_entries(queues as u32)?,
                Some("from") => map.set_max_entries(from.len() as u32)?,
                Some("to") => map.set_max_entries(router.to_prefixes().len() as u32)?,
                _ => {}
            }
        }
        let object = open.load()?;
        for (name, prefixes) in prefixes {
            let map = handle(&object, name)?;
            prefixes
                .iter()
                .try_for_each(|&(net, set)| map.update(&prefix_key(net), u32::from(set).as_bytes(), MapFlags::ANY))?;
        }

        let shared = handle(&object, "shared")?;
        let queue_map = handle(&object, "queues")?;
        assert_eq!(
            [shared.value_size(), queue_map.value_size()],
            [size_of::<Shared>() as u32, size_of::<Queue>() as u32]
        );
        let gauges =
            Gauges { shared: Arc::new(Mapped::new(&shared, 1)?), queues: Arc::new(Mapped::new(&queue_map, queues)?) };
        let shared = gauges.shared();
        let is_any = |nets: &[IpNet]| any_address().iter().all(|all| nets.contains(all));
        shared.priorities.store(settings.priorities.len() as u32, Relaxed);
        shared.any_from.store(is_any(&settings.from).into(), Relaxed);
        for (index, backend) in settings.backends.iter().enumerate() {
            shared.any_to.fetch_or(u32::from(is_any(&backend.to)) << index, Relaxed);
            shared.bridged.fetch_or(u32::from(backend.bridged) << index, Relaxed);
        }
        shared.mtu.as_flattened().iter().for_each(|mtu| mtu.store(u32::MAX, Relaxed));
        shared.backends_of_port.iter().zip(router.ports()).for_each(|(to, &backends)| to.store(backends, Relaxed));

        let maps = object.maps().map(|map| Ok((map.name().to_owned(), MapHandle::try_from(&map)?)));
        Ok(Self {
            program: only_program(&object)?,
            maps: maps.collect::<Result<_, Error>>()?,
            sockets: handle(&object, "sockets")?,
            tables: handle(&object, "tables")?,
            table: None,
            workers,
            gauges,
        })
    }

    pub fn gauges(&self) -> &Gauges {
        &self.gauges
    }

    /// Steers the set of `backends` on an interface, whose queues are `first_queue` and those after it.
    pub fn set_port(&self, port: usize, ifindex: u32, first_queue: usize, queues: usize, backends: u32) {
        let port = &self.gauges.shared().ports[port];
        port.first_queue.store(first_queue as u32, Relaxed);
        port.queues.store(queues as u32, Relaxed);
        port.backends.store(backends, Relaxed);
        port.ifindex.store(ifindex, Release);
    }

    /// From now on all that arrives at a port passes, uncounted. The rest of its entry stays, as a frame that XDP has
    /// begun on may still read it.
    pub fn clear_port(&self, port: usize) {
        self.gauges.shared().ports[port].ifindex.store(0, Release);
    }

    /// Longer messages are left to the kernel, since AF_XDP does not check the MTU of the way out.
    pub fn set_mtu(&self, backend: usize, direction: Direction, mtu: u32) {
        self.gauges.shared().mtu[direction as usize][backend].store(mtu, Relaxed);
    }

    /// Goes on steering and shedding for a backend while its worker hangs, since the kernel has no way to reach it.
    pub fn set_fail_closed(&self, backend: usize) {
        self.gauges.shared().fail_closed.fetch_or(1 << backend, Relaxed);
    }

    pub fn stations(&self) -> Result<Stations, Error> {
        Ok(Stations::new(MapHandle::try_from(&self.maps[OsStr::new("stations")])?, self.gauges.clone()))
    }

    /// Says who serves a queue whose RX ring has `ring` entries, and by backend whom its messages go to.
    /// The queue starts with no room.
    pub fn set_queue(&self, queue: usize, ring: u32, worker: usize, owners: impl Iterator<Item = usize>) {
        let queue = &self.gauges.queues[queue];
        queue.limit.store(queue.steered.load(Relaxed), Relaxed);
        queue.shed_below.store(ring / 4, Relaxed);
        queue.worker.store(worker as u8, Relaxed);
        queue.owner.iter().zip(owners).for_each(|(slot, owner)| slot.store(owner as u8, Relaxed));
    }

    pub fn set_socket(&self, queue: usize, socket: BorrowedFd<'_>) -> Result<(), Error> {
        self.sockets.update((queue as u32).as_bytes(), socket.as_raw_fd().as_bytes(), MapFlags::ANY)
    }

    /// Swaps the table whole. When this returns no frame is being judged by the old one, whose hits it gives back.
    pub fn set_table(&mut self, table: &Table) -> Result<Vec<u64>, Error> {
        let (cells, hits) = table.cells(self.workers);
        let options = libbpf_sys::bpf_map_create_opts {
            sz: size_of::<libbpf_sys::bpf_map_create_opts>() as _,
            map_flags: libbpf_sys::BPF_F_MMAPABLE | libbpf_sys::BPF_F_INNER_MAP,
            ..Default::default()
        };
        let map = MapHandle::create(
            MapType::Array,
            Some("table"),
            4,
            size_of::<Cell>() as u32,
            cells.len() as u32,
            &options,
        )?;
        let words = cells.as_flattened().as_chunks().0;
        let cells = Mapped::<AtomicU64>::new(&map, words.len())?;
        cells.iter().zip(words).for_each(|(to, &word)| to.store(u64::from_ne_bytes(word), Relaxed));
        // The kernel waits for every running program before it answers an update of a map of maps.
        self.tables.update(0u32.as_bytes(), map.as_fd().as_raw_fd().as_bytes(), MapFlags::ANY)?;
        let old_hits = self.hits();
        self.table = Some(Installed { cells, hits: hits * size_of::<Cell>() / 8, entries: table.rules() + 1 });
        Ok(old_hits)
    }

    /// For each rule and then for no rule, the messages that were shed by its ranking.
    pub fn hits(&self) -> Vec<u64> {
        let Some(Installed { cells, hits, entries }) = &self.table else { return Vec::new() };
        let rows = || cells[*hits..].chunks(*entries).take(self.workers);
        (0..*entries).map(|rule| rows().map(|row| row[rule].load(Relaxed)).sum()).collect()
    }

    /// Attaches to an interface. Fails, and leaves it there, if another program is attached.
    #[allow(unsafe_code)]
    pub fn attach(&self, ifindex: u32, mode: Mode) -> io::Result<Attachment> {
        let options = libbpf_sys::bpf_link_create_opts {
            sz: size_of::<libbpf_sys::bpf_link_create_opts>() as _,
            flags: if mode == Mode::Native { libbpf_sys::XDP_FLAGS_DRV_MODE } else { libbpf_sys::XDP_FLAGS_SKB_MODE },
            ..Default::default()
        };
        // SAFETY: `options` outlives the call. libbpf-rs's own `attach_xdp` cannot choose the mode.
        match unsafe {
            libbpf_sys::bpf_link_create(self.program.as_raw_fd(), ifindex as i32, libbpf_sys::BPF_XDP, &options)
        } {
            error @ ..0 => Err(io::Error::from_raw_os_error(-error)),
            // SAFETY: the descriptor is new, so nothing else owns it.
            link => Ok(Attachment { link: unsafe { OwnedFd::from_raw_fd(link) } }),
        }
    }

    /// Makes a native attachment ask the driver for the VLAN tags that it strips, and put them back into messages.
    /// Fails, and changes nothing, before Linux 6.8.
    #[allow(unsafe_code)]
    pub fn ask_for_tags(&self, attachment: &Attachment, ifindex: u32) -> Result<(), Error> {
        let mut open = ObjectBuilder::default().name("floodway")?.open_memory(ASKING_OBJECT)?;
        for mut map in open.maps_mut() {
            map.reuse_fd(self.maps[map.name()].as_fd())?;
        }
        for mut program in open.progs_mut() {
            program.set_ifindex(ifindex);
            program.set_flags(libbpf_sys::BPF_F_XDP_DEV_BOUND_ONLY | libbpf_sys::BPF_F_XDP_HAS_FRAGS);
        }
        let program = only_program(&open.load()?)?;
        // SAFETY: both descriptors are open, and the options may be null.
        match unsafe { libbpf_sys::bpf_link_update(attachment.link.as_raw_fd(), program.as_raw_fd(), std::ptr::null()) }
        {
            error @ ..0 => Err(Error::from_raw_os_error(-error)),
            _ => Ok(()),
        }
    }

    /// Runs the program on a frame, as if it came in on the loopback interface, without sending it anywhere.
    #[allow(unsafe_code)]
    pub fn dry_run(&self, frame: &[u8]) -> io::Result<Verdict> {
        let mut options = libbpf_sys::bpf_test_run_opts {
            sz: size_of::<libbpf_sys::bpf_test_run_opts>() as _,
            data_in: frame.as_ptr().cast(),
            data_size_in: frame.len() as u32,
            ..Default::default()
        };
        // SAFETY: `options` and the frame that it points to outlive the call.
        let result = unsafe { libbpf_sys::bpf_prog_test_run_opts(self.program.as_raw_fd(), &mut options) };
        let verdict = [Verdict::Shed, Verdict::Pass, Verdict::Steer]
            .into_iter()
            .find(|&verdict| verdict as u32 == options.retval);
        verdict.filter(|_| result == 0).ok_or_else(|| io::Error::from_raw_os_error(-result))
    }
}

impl Gauges {
    #[inline]
    fn shared(&self) -> &Shared {
        &self.shared[0]
    }

    /// Shows that a worker is alive at `monotonic` nanoseconds. After a second without, its traffic passes to the kernel.
    pub fn pulse(&self, worker: usize, monotonic: u64) {
        self.shared().pulse[worker].store(monotonic, Relaxed);
    }

    /// Lets XDP steer `packets` more into a queue: one for each frame lent, and for each packet that the kernel lost.
    #[inline]
    pub fn grant(&self, queue: usize, packets: u32) {
        let limit = &self.queues[queue].limit;
        limit.store(limit.load(Relaxed).wrapping_add(packets), Release);
    }

    pub fn shed(&self, queue: usize, backend: usize, priority: usize) -> u64 {
        self.queues[queue].shed[backend][priority].load(Relaxed)
    }

    pub fn passed(&self, why: Passed) -> u64 {
        self.queues.iter().map(|queue| queue.passed[why as usize].load(Relaxed)).sum()
    }
}
