//! A way into this host's stack: a TAP device whose frames tc redirects to another interface's ingress.
//!
//! The device lives as long as its descriptor, and takes its filter with it, so not even a crash leaves anything behind.

use super::{Interfaces, Link};
use netlink_packet_core::{NLM_F_CREATE, NLM_F_REPLACE};
use netlink_packet_route::RouteNetlinkMessage::{NewFilter, NewQdisc, SetLink};
use netlink_packet_route::link::{AfSpecInet6, AfSpecUnspec, In6AddrGenMode, LinkAttribute, LinkFlags, LinkMessage};
use netlink_packet_route::tc::{
    TcAction, TcActionAttribute, TcActionGeneric, TcActionMirror, TcActionMirrorOption, TcActionOption, TcActionType,
    TcAttribute, TcFilterU32, TcFilterU32Option, TcHandle, TcMessage, TcMirror, TcMirrorActionType, TcOption, TcU32Key,
    TcU32Selector, TcU32SelectorFlags,
};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

const INGRESS: TcHandle = TcHandle::new(0xffff, 0);
/// The first entry of u32's first table. Naming it lets the filter be replaced.
const FILTER: TcHandle = TcHandle::new(0x8000, 0x0800);

pub(crate) struct Tap {
    file: File,
    prefix: &'static str,
    index: AtomicU32,
}

impl Tap {
    /// Its name is `prefix` and the first free number.
    pub(crate) fn new(interfaces: &Interfaces, prefix: &'static str) -> io::Result<Self> {
        let file = File::options().write(true).custom_flags(libc::O_NONBLOCK).open("/dev/net/tun")?;
        let tap = Self { file, prefix, index: AtomicU32::new(0) };
        tap.create(interfaces).map(|()| tap)
    }

    pub(crate) fn index(&self) -> u32 {
        self.index.load(Relaxed)
    }

    /// Makes the device, or makes it again after someone has deleted it.
    #[allow(unsafe_code)]
    pub(crate) fn create(&self, interfaces: &Interfaces) -> io::Result<()> {
        let ifr_ifru = libc::__c_anonymous_ifr_ifru { ifru_flags: (libc::IFF_TAP | libc::IFF_NO_PI) as _ };
        let mut pattern = self.prefix.bytes().chain(*b"%d");
        let mut request = libc::ifreq { ifr_name: std::array::from_fn(|_| pattern.next().unwrap_or(0) as _), ifr_ifru };
        // SAFETY: `request` is the structure that this call takes, and outlives it.
        nix::errno::Errno::result(unsafe { libc::ioctl(self.file.as_raw_fd(), libc::TUNSETIFF, &raw mut request) })?;
        let name: String = request.ifr_name.iter().map(|&byte| byte as u8 as char).take_while(|&c| c != '\0').collect();
        self.index.store(interfaces.named(&name)?.index, Relaxed);

        let no_address = AfSpecUnspec::Inet6(vec![AfSpecInet6::AddrGenMode(In6AddrGenMode::None)]);
        // It fails only without IPv6, and then there is no address to prevent.
        let _ = interfaces.change(SetLink(self.setting(LinkAttribute::AfSpecUnspec(vec![no_address]))), 0);
        let mut qdisc = TcMessage::with_index(self.index() as i32);
        qdisc.header.handle = INGRESS;
        qdisc.header.parent = TcHandle::INGRESS;
        qdisc.attributes.push(TcAttribute::Kind("ingress".into()));
        interfaces.change(NewQdisc(qdisc), NLM_F_CREATE)
    }

    fn setting(&self, attribute: LinkAttribute) -> LinkMessage {
        let mut message = LinkMessage::default();
        message.header.index = self.index();
        message.attributes.push(attribute);
        message
    }

    /// From now on, what is written seems to arrive on `target`.
    pub(crate) fn redirect_to(&self, interfaces: &Interfaces, target: &Link) -> io::Result<()> {
        // The stack decides whether a frame is for this host before the redirect, by the address of this device.
        let mut link = self.setting(LinkAttribute::Address(target.mac.into()));
        link.header.flags = LinkFlags::Up;
        link.header.change_mask = LinkFlags::Up;
        interfaces.change(SetLink(link), 0)?;

        let mut verdict = TcActionGeneric::default();
        verdict.action = TcActionType::Stolen;
        let redirect = TcMirror::new(verdict, TcMirrorActionType::IngressRedir, target.index);
        let mut action = TcAction::default();
        action.attributes = vec![
            TcActionAttribute::Kind(TcActionMirror::KIND.into()),
            TcActionAttribute::Options(vec![TcActionOption::Mirror(TcActionMirrorOption::Params(redirect))]),
        ];
        let mut all = TcU32Selector::default();
        all.flags = TcU32SelectorFlags::Terminal;
        all.keys = vec![TcU32Key::default()];
        let options = [TcFilterU32Option::Selector(all), TcFilterU32Option::Action(vec![action])];
        let mut filter = TcMessage::with_index(self.index() as i32);
        filter.header.handle = FILTER;
        filter.header.parent = INGRESS;
        filter.header.info = 1 << 16 | u32::from((libc::ETH_P_ALL as u16).to_be());
        filter.attributes =
            vec![TcAttribute::Kind(TcFilterU32::KIND.into()), TcAttribute::Options(options.map(TcOption::U32).into())];
        interfaces.change(NewFilter(filter), NLM_F_CREATE | NLM_F_REPLACE)
    }

    /// The stack takes the frame during the call, on the calling core.
    pub(crate) fn write(&self, frame: &[u8]) -> io::Result<()> {
        (&self.file).write(frame).map(drop)
    }
}
