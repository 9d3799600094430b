//! What the hosts behind a bridge port say of themselves: their MAC addresses, and ICMP errors.

use super::packet_socket;
use etherparse::{
    ArpHardwareId, ArpOperation, ArpPacket, EtherType, LaxNetSlice, LaxSlicedPacket, PacketBuilder, TransportSlice,
};
use socket2::{SockFilter, Socket};
use std::io::{self, Read};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};

pub(crate) type Mac = [u8; 6];

/// ARP requests come from here, an address that RFC 3927 keeps free. From 0.0.0.0, one would look like a rival's claim
/// to a host that is starting.
const ARP_SENDER: Ipv4Addr = Ipv4Addr::new(169, 254, 255, 254);
const SOLICITATION: u8 = 135;
const ADVERTISEMENT: u8 = 136;

/// Classic BPF that takes ARP, ICMP and ICMPv6, and nothing that leaves.
const FILTER: [SockFilter; 12] = {
    const fn load(size: u32, at: i32) -> SockFilter {
        SockFilter::new((libc::BPF_LD | size | libc::BPF_ABS) as u16, 0, 0, at as u32)
    }
    const fn skip_if(value: i32, equal: u8, other: u8) -> SockFilter {
        SockFilter::new((libc::BPF_JMP | libc::BPF_JEQ) as u16, equal, other, value as u32)
    }
    const fn keep(bytes: u32) -> SockFilter {
        SockFilter::new(libc::BPF_RET as u16, 0, 0, bytes)
    }
    [
        load(libc::BPF_W, libc::SKF_AD_OFF + libc::SKF_AD_PKTTYPE),
        skip_if(libc::PACKET_OUTGOING as i32, 9, 0),
        load(libc::BPF_H, 12),
        skip_if(libc::ETH_P_ARP, 6, 0),
        skip_if(libc::ETH_P_IP, 0, 2),
        load(libc::BPF_B, 23),
        skip_if(libc::IPPROTO_ICMP, 3, 4),
        skip_if(libc::ETH_P_IPV6, 0, 3),
        load(libc::BPF_B, 20),
        skip_if(libc::IPPROTO_ICMPV6, 0, 1),
        keep(256),
        keep(0),
    ]
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum IcmpUnreachable {
    Port,
    Host,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum NeighbourEvent {
    /// This address is at this MAC address.
    Neighbour(IpAddr, Mac),
    /// A UDP datagram has not arrived.
    Refusal { terminal: IpAddr, to: SocketAddr, what: IcmpUnreachable },
}

/// A packet socket on one port.
pub(crate) struct NeighbourSocket(Socket);

impl NeighbourSocket {
    pub(crate) fn open(interface: u32) -> io::Result<Self> {
        let socket = packet_socket::open()?;
        socket.attach_filter(&FILTER)?;
        packet_socket::bind(&socket, interface).map(|()| Self(socket))
    }

    /// Sends a frame as it is. One that the link refuses is like one that gets no answer.
    pub(crate) fn send(&self, frame: &[u8]) {
        let _ = self.0.send(frame);
    }

    /// Asks who has an address, from the port's own MAC address and in the VLAN that the `tags` name.
    pub(crate) fn solicit(&self, address: IpAddr, own: Mac, tags: &[u8]) {
        let mut frame = Vec::new();
        match address {
            IpAddr::V4(address) => {
                let kind = ArpHardwareId::ETHERNET;
                let request = ArpOperation::REQUEST;
                let arp = ArpPacket::new(
                    kind,
                    EtherType::IPV4,
                    request,
                    &own,
                    &ARP_SENDER.octets(),
                    &[0; 6],
                    &address.octets(),
                );
                let builder =
                    PacketBuilder::ethernet2(own, [0xff; 6]).arp(arp.expect("the addresses have their sizes"));
                builder.write(&mut frame).expect("a vector takes it");
            }
            IpAddr::V6(address) => {
                let [.., a, b, c] = address.octets();
                let group = [0xff, 2, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0xff, a, b, c];
                let from =
                    [0xfe, 0x80, 0, 0, 0, 0, 0, 0, own[0] ^ 2, own[1], own[2], 0xff, 0xfe, own[3], own[4], own[5]];
                let builder = PacketBuilder::ethernet2(own, [0x33, 0x33, 0xff, a, b, c]).ipv6(from, group, 255);
                // The target, then the option that says where to answer.
                let body = [&address.octets()[..], &[1, 1], &own].concat();
                builder.icmpv6_raw(SOLICITATION, 0, [0; 4]).write(&mut frame, &body).expect("a vector takes it");
            }
        }
        frame.splice(12..12, tags.iter().copied());
        self.send(&frame);
    }

    /// What up to `most` waiting frames say.
    pub(crate) fn receive(&self, most: usize) -> impl Iterator<Item = NeighbourEvent> {
        let next = || {
            let mut frame = [0; 256];
            (&self.0).read(&mut frame).ok().map(|len| parse(&frame[..len]))
        };
        std::iter::from_fn(next).take(most).flatten()
    }
}

impl AsFd for NeighbourSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn parse(frame: &[u8]) -> Option<NeighbourEvent> {
    let packet = LaxSlicedPacket::from_ethernet(frame).ok()?;
    if let Some(LaxNetSlice::Arp(arp)) = &packet.net {
        let address = <[u8; 4]>::try_from(arp.sender_protocol_addr()).ok()?;
        return Some(NeighbourEvent::Neighbour(address.into(), arp.sender_hw_addr().try_into().ok()?));
    }
    // "Prohibited" is a firewall's word on one sender, and says nothing of the service.
    let (what, quoted) = match packet.transport? {
        TransportSlice::Icmpv4(icmp) => match (icmp.type_u8(), icmp.code_u8()) {
            (3, 3) => (IcmpUnreachable::Port, icmp.payload()),
            (3, 0 | 1) => (IcmpUnreachable::Host, icmp.payload()),
            _ => return None,
        },
        TransportSlice::Icmpv6(icmp) => match (icmp.type_u8(), icmp.code_u8()) {
            (1, 4) => (IcmpUnreachable::Port, icmp.payload()),
            (1, 0 | 3) => (IcmpUnreachable::Host, icmp.payload()),
            (ADVERTISEMENT, 0) => {
                let (target, options) = icmp.payload().split_first_chunk::<16>()?;
                let mac = options.strip_prefix(&[2, 1]).unwrap_or(&frame[6..]).first_chunk()?;
                return Some(NeighbourEvent::Neighbour(Ipv6Addr::from(*target).into(), *mac));
            }
            _ => return None,
        },
        _ => return None,
    };
    let quoted = LaxSlicedPacket::from_ip(quoted).ok()?;
    let Some(TransportSlice::Udp(udp)) = quoted.transport else { return None };
    let (terminal, to): (IpAddr, IpAddr) = match quoted.net? {
        LaxNetSlice::Ipv4(ip) => (ip.header().source().into(), ip.header().destination().into()),
        LaxNetSlice::Ipv6(ip) => (ip.header().source().into(), ip.header().destination().into()),
        LaxNetSlice::Arp(_) => return None,
    };
    Some(NeighbourEvent::Refusal { terminal, to: SocketAddr::new(to, udp.destination_port()), what })
}
