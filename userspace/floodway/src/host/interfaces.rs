//! The interfaces of this network namespace, by rtnetlink.

use super::netlink;
use netlink_packet_core::NLM_F_DUMP;
use netlink_packet_route::RouteNetlinkMessage;
use netlink_packet_route::link::{
    BondMode, BondPortState, BridgeStpState, InfoBond, InfoBondPort, InfoBridge, InfoData, InfoKind, InfoPortData,
    LinkAttribute, LinkFlags, LinkInfo, LinkLayerType, LinkMessage, LinkXdp, MiiStatus, XdpAttached,
};
use netlink_sys::Socket;
use std::io;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Link {
    pub index: u32,
    pub name: String,
    pub mac: [u8; 6],
    pub mtu: u32,
    /// It is set up, whatever its cable.
    pub is_up: bool,
    /// It is up, and so is its cable.
    pub carrier: bool,
    /// It is Ethernet, and finds its neighbours by asking.
    pub has_arp: bool,
    pub has_xdp: bool,
    pub controller: Option<u32>,
    /// The device that it is stacked on, like a VLAN or a macvlan.
    pub parent: Option<u32>,
    /// Its settings, if it is a bridge.
    pub bridge: Option<BridgeSettings>,
    /// Its mode, if it is a bond.
    pub bond: Option<BondMode>,
    pub is_team: bool,
    /// It is a bond's member, and the bond neither sends on it nor takes what it receives.
    pub is_standby: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct BridgeSettings {
    pub stp: bool,
    pub vlan_filtering: bool,
}

impl From<LinkMessage> for Link {
    fn from(message: LinkMessage) -> Self {
        let carrier = message.header.flags.contains(LinkFlags::Up | LinkFlags::LowerUp);
        let is_up = message.header.flags.contains(LinkFlags::Up);
        let has_arp =
            message.header.link_layer_type == LinkLayerType::Ether && !message.header.flags.contains(LinkFlags::NoArp);
        let mut link = Self { index: message.header.index, is_up, carrier, has_arp, ..Self::default() };
        for attribute in message.attributes {
            match attribute {
                LinkAttribute::IfName(name) => link.name = name,
                LinkAttribute::Address(mac) => link.mac = mac.try_into().unwrap_or_default(),
                LinkAttribute::Mtu(mtu) => link.mtu = mtu,
                LinkAttribute::Xdp(xdp) => {
                    link.has_xdp =
                        xdp.iter().any(|part| matches!(part, LinkXdp::Attached(mode) if *mode != XdpAttached::None))
                }
                LinkAttribute::Controller(index) => link.controller = Some(index),
                LinkAttribute::Link(index) => link.parent = Some(index),
                LinkAttribute::LinkInfo(infos) => infos.into_iter().for_each(|info| link.note(info)),
                _ => {}
            }
        }
        link
    }
}

impl Link {
    fn note(&mut self, info: LinkInfo) {
        match info {
            LinkInfo::Kind(InfoKind::Team) => self.is_team = true,
            LinkInfo::Data(InfoData::Bridge(settings)) => {
                self.bridge = Some(BridgeSettings {
                    stp: !settings.contains(&InfoBridge::StpState(BridgeStpState::Disabled)),
                    vlan_filtering: settings.contains(&InfoBridge::VlanFiltering(true)),
                });
            }
            LinkInfo::Data(InfoData::Bond(settings)) => {
                let mode = |setting| if let InfoBond::Mode(mode) = setting { Some(mode) } else { None };
                self.bond = settings.into_iter().find_map(mode);
            }
            LinkInfo::PortData(InfoPortData::BondPort(state)) => {
                let is_active = state.contains(&InfoBondPort::BondPortState(BondPortState::Active));
                self.is_standby = !is_active || !state.contains(&InfoBondPort::MiiStatus(MiiStatus::Up));
            }
            _ => {}
        }
    }
}

/// A way to ask about interfaces. It stays in the namespace in which it was opened.
pub(crate) struct Interfaces(Socket);

impl Interfaces {
    pub(crate) fn open() -> io::Result<Self> {
        netlink::open(libc::NETLINK_ROUTE).map(Self)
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

    /// The devices that receive an interface's frames: a bond's members, or else the interface itself.
    pub(crate) fn devices_of(&self, interface: &Link) -> io::Result<Vec<Link>> {
        if interface.bond.is_none() {
            return Ok(vec![interface.clone()]);
        }
        let mut request = LinkMessage::default();
        request.attributes.push(LinkAttribute::Controller(interface.index));
        self.get(request, NLM_F_DUMP)
    }

    /// Costs the same however many other interfaces there are, and follows a device that is renamed.
    pub(crate) fn numbered(&self, index: u32) -> io::Result<Link> {
        let mut request = LinkMessage::default();
        request.header.index = index;
        self.get(request, 0)?.pop().ok_or(io::ErrorKind::NotFound.into())
    }

    pub(super) fn socket(&self) -> &Socket {
        &self.0
    }

    pub(super) fn change(&self, request: RouteNetlinkMessage, flags: u16) -> io::Result<()> {
        netlink::ask(&self.0, request, flags).map(drop)
    }

    fn get(&self, request: LinkMessage, flags: u16) -> io::Result<Vec<Link>> {
        let answers = netlink::ask(&self.0, RouteNetlinkMessage::GetLink(request), flags)?.into_iter();
        let link = |answer| if let RouteNetlinkMessage::NewLink(link) = answer { Some(Link::from(link)) } else { None };
        Ok(answers.filter_map(link).collect())
    }
}
