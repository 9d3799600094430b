//! What netfilter's NAT does with a datagram.

use super::netlink;
use netlink_packet_core::NLM_F_DUMP;
use netlink_packet_netfilter::conntrack::{ConntrackAttribute, ConntrackMessage, IPTuple, ProtoTuple, Protocol, Tuple};
use netlink_packet_netfilter::nftables::{ChainAttribute, ChainMessage, NfTablesMessage};
use netlink_packet_netfilter::{NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily};
use std::io;
use std::net::SocketAddr;

pub(crate) struct NatLookup(netlink_sys::Socket);

impl NatLookup {
    pub(crate) fn open() -> io::Result<Self> {
        netlink::open(libc::NETLINK_NETFILTER).map(Self)
    }

    fn ask(
        &self,
        family: NetfilterProtoFamily,
        request: NetfilterMessageInner,
        flags: u16,
    ) -> Vec<NetfilterMessageInner> {
        let request = NetfilterMessage::new(NetfilterHeader::new(family, 0, 0), request);
        // An error means that there is no such entry, or no such part in this kernel.
        netlink::ask_0_9(&self.0, request, flags).unwrap_or_default().into_iter().map(|answer| answer.inner).collect()
    }

    /// Whether nftables or iptables has a NAT chain.
    pub(crate) fn is_configured(&self) -> bool {
        let request = NfTablesMessage::GetChain(ChainMessage { attributes: Vec::new() });
        let is_nat = |answer: &NetfilterMessageInner| {
            matches!(answer, NetfilterMessageInner::NfTables(NfTablesMessage::NewChain(chain))
                if chain.attributes.contains(&ChainAttribute::Type("nat".into())))
        };
        let has_table = |file: &&str| {
            let tables = std::fs::read_to_string(format!("/proc/thread-self/net/{file}"));
            tables.is_ok_and(|tables| tables.lines().any(|table| table == "nat"))
        };
        self.ask(NetfilterProtoFamily::Unspec, request.into(), NLM_F_DUMP).iter().any(is_nat)
            || ["ip_tables_names", "ip6_tables_names"].iter().any(has_table)
    }

    /// Where a UDP flow that has been seen lately goes, if that is not where it was sent.
    pub(crate) fn translation(&self, from: SocketAddr, to: SocketAddr) -> Option<SocketAddr> {
        let original = ConntrackAttribute::CtaTupleOrig(vec![
            Tuple::Ip(vec![IPTuple::SourceAddress(from.ip()), IPTuple::DestinationAddress(to.ip())]),
            Tuple::Proto(vec![
                ProtoTuple::Protocol(Protocol::Udp),
                ProtoTuple::SourcePort(from.port()),
                ProtoTuple::DestinationPort(to.port()),
            ]),
        ]);
        let family = if to.is_ipv4() { NetfilterProtoFamily::IPv4 } else { NetfilterProtoFamily::IPv6 };
        let answer = self.ask(family, ConntrackMessage::Get(vec![original]).into(), 0).pop()?;
        let NetfilterMessageInner::Conntrack(ConntrackMessage::New(attributes)) = answer else { return None };
        // Replies would come from where the datagram really went.
        let mut real = to;
        for attribute in attributes {
            let ConntrackAttribute::CtaTupleReply(reply) = attribute else { continue };
            for part in reply {
                match part {
                    Tuple::Ip(ends) => ends.iter().for_each(|end| {
                        if let IPTuple::SourceAddress(address) = end {
                            real.set_ip(*address);
                        }
                    }),
                    Tuple::Proto(ends) => ends.iter().for_each(|end| {
                        if let ProtoTuple::SourcePort(port) = end {
                            real.set_port(*port);
                        }
                    }),
                    _ => {}
                }
            }
        }
        (real != to).then_some(real)
    }
}
