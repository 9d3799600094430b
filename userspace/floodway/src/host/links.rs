//! The interfaces of this network namespace, by rtnetlink.

use super::ethtool;
use netlink_packet_core::{NLM_F_DUMP, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use netlink_packet_route::RouteNetlinkMessage;
use netlink_packet_route::link::{
    BridgeStpState, InfoBridge, InfoData, LinkAttribute, LinkFlags, LinkInfo, LinkMessage,
};
use netlink_sys::{Socket, SocketAddr, protocols::NETLINK_ROUTE};
use std::io;
use std::os::fd::AsFd;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Link {
    pub index: u32,
    pub name: String,
    pub mac: [u8; 6],
    pub mtu: u32,
    /// It is up, and so is its cable.
    pub carrier: bool,
    pub controller: Option<u32>,
    /// Its settings, if it is a bridge.
    pub bridge: Option<Bridge>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Bridge {
    pub stp: bool,
    pub vlan_filtering: bool,
}

impl From<LinkMessage> for Link {
    fn from(message: LinkMessage) -> Self {
        let carrier = message.header.flags.contains(LinkFlags::Up | LinkFlags::LowerUp);
        let mut link = Self { index: message.header.index, carrier, ..Self::default() };
        for attribute in message.attributes {
            match attribute {
                LinkAttribute::IfName(name) => link.name = name,
                LinkAttribute::Address(mac) => link.mac = mac.try_into().unwrap_or_default(),
                LinkAttribute::Mtu(mtu) => link.mtu = mtu,
                LinkAttribute::Controller(index) => link.controller = Some(index),
                LinkAttribute::LinkInfo(infos) => {
                    link.bridge = infos.into_iter().find_map(|info| match info {
                        LinkInfo::Data(InfoData::Bridge(settings)) => Some(Bridge {
                            stp: !settings.contains(&InfoBridge::StpState(BridgeStpState::Disabled)),
                            vlan_filtering: settings.contains(&InfoBridge::VlanFiltering(true)),
                        }),
                        _ => None,
                    });
                }
                _ => {}
            }
        }
        link
    }
}

/// A way to ask about interfaces. It stays in the namespace in which it was opened.
pub(crate) struct Links(Socket);

impl Links {
    pub(crate) fn open() -> io::Result<Self> {
        let socket = Socket::new(NETLINK_ROUTE)?;
        socket.connect(&SocketAddr::new(0, 0))?;
        Ok(Self(socket))
    }

    pub(crate) fn all(&self) -> io::Result<Vec<Link>> {
        self.get(LinkMessage::default(), NLM_F_DUMP)
    }

    /// Costs the same however many other interfaces there are.
    pub(crate) fn named(&self, name: &str) -> io::Result<Link> {
        let mut request = LinkMessage::default();
        request.attributes.push(LinkAttribute::IfName(name.into()));
        self.get(request, 0)?.pop().ok_or(io::ErrorKind::NotFound.into())
    }

    /// The queues that an interface receives on, and sends on.
    pub(crate) fn queues(&self, name: &str) -> io::Result<(u32, u32)> {
        ethtool::queues(self.0.as_fd(), name)
    }

    fn get(&self, request: LinkMessage, flags: u16) -> io::Result<Vec<Link>> {
        let mut request = NetlinkMessage::from(RouteNetlinkMessage::GetLink(request));
        request.header.flags = NLM_F_REQUEST | flags;
        request.finalize();
        let mut bytes = vec![0; request.buffer_len()];
        request.serialize(&mut bytes);
        self.0.send(&bytes, 0)?;
        let mut links = Vec::new();
        loop {
            let (bytes, _) = self.0.recv_from_full()?;
            let mut rest = &bytes[..];
            while !rest.is_empty() {
                let reply = NetlinkMessage::<RouteNetlinkMessage>::deserialize(rest).map_err(io::Error::other)?;
                rest = rest.get((reply.header.length as usize).next_multiple_of(4)..).unwrap_or_default();
                match reply.payload {
                    NetlinkPayload::InnerMessage(RouteNetlinkMessage::NewLink(link)) => links.push(link.into()),
                    NetlinkPayload::Error(error) => return Err(error.into()),
                    _ => return Ok(links),
                }
            }
            if flags & NLM_F_DUMP == 0 {
                return Ok(links);
            }
        }
    }
}
