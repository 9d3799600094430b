//! What a driver says that it can do with XDP, by the `netdev` family of generic netlink (Linux 6.3 and later).

use super::netlink::{self, RawMessage};
use netlink_packet_core::{DefaultNla, Nla, NlasIterator};
use std::io;

#[derive(Clone, Copy, Debug)]
pub(crate) struct XdpFeatures {
    pub native: bool,
    pub zero_copy: bool,
}

/// Sends a command with one attribute, and gives the `wanted` one of the answer.
fn ask<const N: usize>(family: u16, command: u8, attribute: DefaultNla, wanted: u16) -> io::Result<[u8; N]> {
    // The command, its version and two bytes of padding.
    let mut bytes = vec![command, 1, 0, 0];
    attribute.emit(&mut bytes).map_err(io::Error::other)?;
    let answers = netlink::ask(&netlink::open(libc::NETLINK_GENERIC)?, RawMessage { kind: family, bytes }, 0)?;
    let lists = answers.iter().filter_map(|answer| NlasIterator::new(answer.bytes.get(4..)?).ok());
    let found = lists.flatten().find(|attribute| attribute.kind_bare() == wanted);
    found.and_then(|attribute| attribute.value().try_into().ok()).ok_or(io::ErrorKind::InvalidData.into())
}

pub(crate) fn xdp_features(ifindex: u32) -> io::Result<XdpFeatures> {
    const DEVICE_GET: u8 = 1;
    const IFINDEX: u16 = 1;
    const XDP_FEATURES: u16 = 3;
    const BASIC_AND_REDIRECT: u64 = 0b11;
    const ZERO_COPY: u64 = 1 << 3;
    let name = DefaultNla::new(libc::CTRL_ATTR_FAMILY_NAME as u16, b"netdev\0".to_vec());
    let family =
        ask(libc::GENL_ID_CTRL as u16, libc::CTRL_CMD_GETFAMILY as u8, name, libc::CTRL_ATTR_FAMILY_ID as u16)?;
    let device = DefaultNla::new(IFINDEX, ifindex.to_ne_bytes().to_vec());
    let features = u64::from_ne_bytes(ask(u16::from_ne_bytes(family), DEVICE_GET, device, XDP_FEATURES)?);
    Ok(XdpFeatures {
        native: features & BASIC_AND_REDIRECT == BASIC_AND_REDIRECT,
        zero_copy: features & ZERO_COPY != 0,
    })
}
