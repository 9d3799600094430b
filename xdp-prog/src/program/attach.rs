//! Attaches the loaded program to interfaces.

use super::{Program, only_program, open_object};
use libbpf_rs::{Error, libbpf_sys};
use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

/// The build that asks the driver for stripped VLAN tags, which only a program bound to one device may do.
static DEVICE_BOUND_OBJECT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/steer-device-bound.bpf.o"));

/// Where the kernel runs the program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AttachMode {
    /// In the driver.
    Native,
    /// In the network stack, for any driver.
    Generic,
}

/// The program on one interface. It detaches when this is dropped, and when the process dies.
pub struct Attachment {
    link: OwnedFd,
}

impl Program {
    /// Attaches to an interface. Fails, and leaves it there, if another program is attached.
    #[allow(unsafe_code)]
    pub fn attach(&self, ifindex: u32, mode: AttachMode) -> io::Result<Attachment> {
        let flags = match mode {
            AttachMode::Native => libbpf_sys::XDP_FLAGS_DRV_MODE,
            AttachMode::Generic => libbpf_sys::XDP_FLAGS_SKB_MODE,
        };
        let options = libbpf_sys::bpf_link_create_opts {
            sz: size_of::<libbpf_sys::bpf_link_create_opts>() as _,
            flags,
            ..Default::default()
        };
        let program = self.program.as_raw_fd();
        // SAFETY: `options` outlives the call. libbpf-rs's own `attach_xdp` cannot choose the mode.
        let result = unsafe { libbpf_sys::bpf_link_create(program, ifindex as i32, libbpf_sys::BPF_XDP, &options) };
        match result {
            error @ ..0 => Err(io::Error::from_raw_os_error(-error)),
            // SAFETY: the descriptor is new, so nothing else owns it.
            link => Ok(Attachment { link: unsafe { OwnedFd::from_raw_fd(link) } }),
        }
    }

    /// Makes a native attachment ask the driver for the VLAN tags that it strips, and put them back into messages.
    /// Fails, and changes nothing, before Linux 6.8.
    #[allow(unsafe_code)]
    pub fn ask_for_tags(&self, attachment: &Attachment, ifindex: u32) -> Result<(), Error> {
        let program = self.load_device_bound(ifindex)?;
        let link = attachment.link.as_raw_fd();
        // SAFETY: both descriptors are open, and the options may be null.
        let result = unsafe { libbpf_sys::bpf_link_update(link, program.as_raw_fd(), std::ptr::null()) };
        match result {
            error @ ..0 => Err(Error::from_raw_os_error(-error)),
            _ => Ok(()),
        }
    }

    /// A second program, for one device, that uses this one's maps.
    fn load_device_bound(&self, ifindex: u32) -> Result<OwnedFd, Error> {
        let mut open = open_object(DEVICE_BOUND_OBJECT)?;
        for mut map in open.maps_mut() {
            map.reuse_fd(self.maps[map.name()].as_fd())?;
        }
        for mut program in open.progs_mut() {
            program.set_ifindex(ifindex);
            program.set_flags(libbpf_sys::BPF_F_XDP_DEV_BOUND_ONLY | libbpf_sys::BPF_F_XDP_HAS_FRAGS);
        }
        Ok(only_program(&open.load()?)?)
    }
}
