//! What only the ethtool call tells of an interface, or changes on it.

mod nic;

pub(crate) use nic::NicSettings;

use super::{Interfaces, Link};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixDatagram;

pub(super) const GET_DRIVER: u32 = 0x03;
pub(super) const GET_STRINGS: u32 = 0x1b;
const GET_FEATURES: u32 = 0x3a;
const SET_FEATURES: u32 = 0x3b;
const GET_CHANNELS: u32 = 0x3c;
const FEATURE_NAMES: u32 = 4;
/// Every name takes this many words.
pub(super) const NAME: usize = 8;

/// What makes a NIC take VLAN tags out of frames, and what makes it drop VLANs that the host has no device for.
const STRIPPING: [&str; 2] = ["rx-vlan-hw-parse", "rx-vlan-stag-hw-parse"];
const FILTERING: [&str; 2] = ["rx-vlan-filter", "rx-vlan-stag-filter"];

type IfName = [libc::c_char; libc::IFNAMSIZ];

/// Any socket of the namespace will do. Gives back the request's name.
#[allow(unsafe_code)]
fn ioctl(socket: BorrowedFd<'_>, call: libc::c_ulong, mut request: libc::ifreq) -> io::Result<IfName> {
    // SAFETY: `request` outlives the call, and so do the words that it may point to, which have the command's full size.
    let result = unsafe { libc::ioctl(socket.as_raw_fd(), call as _, &raw mut request) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(request.ifr_name) }
}

/// Runs a command whose structure is all `u32`s, the first being the command.
fn call<W: AsMut<[u32]>>(socket: BorrowedFd<'_>, ifr_name: IfName, mut words: W) -> io::Result<W> {
    let ifr_ifru = libc::__c_anonymous_ifr_ifru { ifru_data: words.as_mut().as_mut_ptr().cast() };
    ioctl(socket, libc::SIOCETHTOOL, libc::ifreq { ifr_name, ifr_ifru }).map(|_| words)
}

pub(super) fn text(words: &[u32]) -> String {
    words.iter().flat_map(|word| word.to_ne_bytes()).take_while(|&byte| byte != 0).map(char::from).collect()
}

/// How many queues an interface uses in each direction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct QueueCounts {
    pub receive: u32,
    pub transmit: u32,
}

impl Interfaces {
    /// A driver that cannot say has one of each.
    pub(crate) fn queues(&self, interface: &str) -> io::Result<QueueCounts> {
        let mut name = IfName::default();
        for (to, byte) in name[..libc::IFNAMSIZ - 1].iter_mut().zip(interface.bytes()) {
            *to = byte as libc::c_char;
        }
        match call(self.socket().as_fd(), name, [GET_CHANNELS, 0, 0, 0, 0, 0, 0, 0, 0]) {
            Ok([.., receive, transmit, _, combined]) => {
                Ok(QueueCounts { receive: (receive + combined).max(1), transmit: (transmit + combined).max(1) })
            }
            Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => Ok(QueueCounts { receive: 1, transmit: 1 }),
            Err(error) => Err(error),
        }
    }
}

/// A device, whatever it comes to be called.
pub(super) struct Device {
    socket: UnixDatagram,
    index: u32,
}

struct Feature {
    name: String,
    bit: usize,
    changeable: bool,
}

impl Device {
    pub(super) fn new(link: &Link) -> io::Result<Self> {
        Ok(Self { socket: UnixDatagram::unbound()?, index: link.index })
    }

    /// Runs a command that starts with `head` and has room for `rest` more words, and gives all of it back.
    pub(super) fn call(&self, head: &[u32], rest: usize) -> io::Result<Vec<u32>> {
        let ifr_ifru = libc::__c_anonymous_ifr_ifru { ifru_ifindex: self.index as libc::c_int };
        let name =
            ioctl(self.socket.as_fd(), libc::SIOCGIFNAME, libc::ifreq { ifr_name: IfName::default(), ifr_ifru })?;
        call(self.socket.as_fd(), name, [head, &vec![0; rest]].concat())
    }

    /// Empty if it does not say.
    fn driver(&self) -> String {
        self.call(&[GET_DRIVER], 48).map(|info| text(&info[1..][..NAME])).unwrap_or_default()
    }

    /// Features come in blocks of 32.
    fn blocks(&self) -> io::Result<u32> {
        Ok(self.call(&[GET_FEATURES, 0], 0)?[1])
    }

    /// Those that are on. Their bits differ between kernels; their names do not.
    fn features(&self) -> io::Result<Vec<Feature>> {
        let blocks = self.blocks()?;
        let states = self.call(&[GET_FEATURES, blocks], 4 * blocks as usize)?;
        let names = self.call(&[GET_STRINGS, FEATURE_NAMES, 0], 32 * NAME * blocks as usize)?;
        let feature = |(bit, name): (usize, &[u32])| {
            let [changeable, _, on, _] = states[2..].as_chunks().0[bit / 32].map(|word| word >> (bit % 32) & 1 != 0);
            on.then(|| Feature { name: text(name), bit, changeable })
        };
        Ok(names[3..].chunks(NAME).enumerate().filter_map(feature).collect())
    }

    fn switch(&self, bits: &[usize], on: bool) -> io::Result<()> {
        if bits.is_empty() {
            return Ok(());
        }
        let mut words = vec![SET_FEATURES, self.blocks()?];
        for block in 0..words[1] as usize {
            let chosen = bits.iter().filter(|&bit| bit / 32 == block).map(|bit| 1 << (bit % 32)).sum();
            words.extend([chosen, if on { chosen } else { 0 }]);
        }
        self.call(&words, 0).map(drop)
    }
}

/// Features that come back on when this is dropped.
struct FeatureRestoreGuard(Device, Vec<usize>);

impl Drop for FeatureRestoreGuard {
    fn drop(&mut self) {
        // A device that has gone has nothing to put back.
        let _ = self.0.switch(&self.1, true);
    }
}

impl Link {
    /// Switches VLAN stripping and filtering off, as far as the driver allows, until the result is dropped.
    pub(crate) fn leave_tags_alone(&self) -> io::Result<impl Send + use<>> {
        let device = Device::new(self)?;
        let is_in_the_way = |feature: &Feature| [STRIPPING, FILTERING].as_flattened().contains(&feature.name.as_str());
        let features = device.features()?.into_iter().filter(|feature| feature.changeable && is_in_the_way(feature));
        let bits: Vec<_> = features.map(|feature| feature.bit).collect();
        device.switch(&bits, false)?;
        Ok(FeatureRestoreGuard(device, bits))
    }

    /// Those of the named offloads that are on.
    pub(crate) fn offloads_among(&self, names: &[&str]) -> io::Result<Vec<String>> {
        let on = Device::new(self)?.features()?.into_iter().map(|feature| feature.name);
        Ok(on.filter(|name| names.contains(&name.as_str())).collect())
    }

    /// Whether a frame may reach XDP with its tag beside it. On a veth that is the other end's choice.
    pub(crate) fn strips_tags(&self) -> io::Result<bool> {
        let device = Device::new(self)?;
        Ok(device.driver() == "veth"
            || device.features()?.iter().any(|feature| STRIPPING.contains(&feature.name.as_str())))
    }
}
