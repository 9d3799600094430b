//! What a driver says that it can do with XDP, by the `netdev` family of generic netlink (Linux 6.3 and later).

use super::netlink;
use netlink_packet_core::{
    DefaultNla, Emitable, NetlinkDeserializable, NetlinkHeader, NetlinkSerializable, NlasIterator,
};
use std::convert::Infallible;
use std::io;

#[derive(Clone, Copy, Debug)]
pub(crate) struct XdpFeatures {
    pub native: bool,
    pub zero_copy: bool,
}

/// A generic netlink message: a command and its version, then attributes.
struct GenericNetlinkMessage {
    family: u16,
    bytes: Vec<u8>,
}

impl NetlinkSerializable for GenericNetlinkMessage {
    fn message_type(&self) -> u16 {
        self.family
    }

    fn buffer_len(&self) -> usize {
        self.bytes.len()
    }

    fn serialize(&self, buffer: &mut [u8]) {
        buffer.copy_from_slice(&self.bytes);
    }
}

impl NetlinkDeserializable for GenericNetlinkMessage {
    type Error = Infallible;

    fn deserialize(header: &NetlinkHeader, payload: &[u8]) -> Result<Self, Infallible> {
        Ok(Self { family: header.message_type, bytes: payload.to_vec() })
    }
}

/// Sends a command with one attribute, and gives the `wanted` one of the answer.
fn ask<const N: usize>(family: u16, command: u8, attribute: DefaultNla, wanted: u16) -> io::Result<[u8; N]> {
    let mut bytes = [vec![command, 1, 0, 0], vec![0; attribute.buffer_len()]].concat();
    attribute.emit(&mut bytes[4..]);
    let answers =
        netlink::ask(&netlink::open(libc::NETLINK_GENERIC as isize)?, GenericNetlinkMessage { family, bytes }, 0)?;
    let mut attributes =
        answers.iter().flat_map(|answer| NlasIterator::new(answer.bytes.get(4..).unwrap_or_default())).flatten();
    let found = attributes.find(|attribute| attribute.kind() == wanted);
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
