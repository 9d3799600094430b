//! Reading the interfaces' own counters. On a real NIC that can take milliseconds.

use super::drop_table::{DriverCounters, lost_frames};
use super::ethtool::{Device, GET_DRIVER, GET_STRINGS, NAME, text};
use super::{Interfaces, Link, netlink};
use netlink_packet_core::NLM_F_DUMP;
use netlink_packet_route::RouteNetlinkMessage::{GetLink, NewLink};
use netlink_packet_route::link::{InfoKind, LinkAttribute, LinkInfo, LinkMessage, Stats64};
use std::collections::HashMap;
use std::io;

const GET_COUNTERS: u32 = 0x1d;
const COUNTER_NAMES: u32 = 1;
/// The words of a driver's description, and the one that says how many counters it has.
const DESCRIPTION: usize = 49;
const COUNTER_COUNT: usize = 45;
/// The kernel writes as many counters as there are by then, so there is room for those of queues that were just added.
const SPARE_COUNTERS: usize = 32_768;

/// The frames that a NIC has lost for lack of buffers.
#[derive(Clone, Copy, Debug)]
pub(crate) struct NicDrops {
    pub count: u64,
    pub carrier_changes: u32,
}

/// What a link's message has beyond a [`Link`].
#[derive(Default)]
struct LinkCounters {
    link: Link,
    counts: Stats64,
    carrier_changes: u32,
    /// Where `link.parent` is, if that is elsewhere.
    parent_namespace: Option<i32>,
}

impl From<LinkMessage> for LinkCounters {
    fn from(message: LinkMessage) -> Self {
        let mut found = Self::default();
        for attribute in &message.attributes {
            match *attribute {
                LinkAttribute::Stats64(counts) => found.counts = counts,
                LinkAttribute::CarrierChanges(changes) => found.carrier_changes = changes,
                LinkAttribute::LinkNetNsId(namespace) => found.parent_namespace = Some(namespace),
                _ => {}
            }
        }
        Self { link: message.into(), ..found }
    }
}

impl Interfaces {
    /// None without a carrier, when some drivers report zeros.
    pub(crate) fn nic_drops(&self, index: u32) -> io::Result<Option<NicDrops>> {
        let LinkCounters { link, counts, carrier_changes, parent_namespace } = self.counters_of(index, None)?;
        if !link.carrier {
            return Ok(None);
        }
        let device = Device::new(&link)?;
        // A driver need not describe itself.
        let description = device.call(&[GET_DRIVER], DESCRIPTION - 1).unwrap_or_else(|_| vec![0; DESCRIPTION]);
        let count = match (text(&description[1..][..NAME]).as_str(), link.parent) {
            // When a veth's ring is full, it is the other end that counts the frame.
            ("veth", Some(peer)) => self.counters_of(peer, parent_namespace)?.counts.tx_dropped,
            (driver, _) => lost_frames(driver, &counts, || driver_counters(&device, description[COUNTER_COUNT]))?,
        };
        Ok(Some(NicDrops { count, carrier_changes }))
    }

    /// By the index of each of floodway's TAP devices, the frames that were written to it.
    pub(crate) fn tap_frames(&self) -> io::Result<HashMap<u32, u64>> {
        let mut request = LinkMessage::default();
        request.attributes.push(LinkAttribute::LinkInfo(vec![LinkInfo::Kind(InfoKind::Tun)]));
        let taps = self.counters(request, NLM_F_DUMP)?.into_iter().filter(|tap| tap.link.name.starts_with("floodway"));
        Ok(taps.map(|tap| (tap.link.index, tap.counts.rx_packets)).collect())
    }

    fn counters_of(&self, index: u32, namespace: Option<i32>) -> io::Result<LinkCounters> {
        let mut request = LinkMessage::default();
        request.header.index = index;
        request.attributes.extend(namespace.map(LinkAttribute::IfNetNsId));
        self.counters(request, 0)?.pop().ok_or(io::ErrorKind::NotFound.into())
    }

    fn counters(&self, request: LinkMessage, flags: u16) -> io::Result<Vec<LinkCounters>> {
        let answers = netlink::ask(self.socket(), GetLink(request), flags)?.into_iter();
        Ok(answers.filter_map(|answer| if let NewLink(link) = answer { Some(link.into()) } else { None }).collect())
    }
}

fn driver_counters(device: &Device, count: u32) -> io::Result<DriverCounters> {
    let room = count as usize + SPARE_COUNTERS;
    let names = device.call(&[GET_STRINGS, COUNTER_NAMES, count], room * NAME)?;
    let values = device.call(&[GET_COUNTERS, count], room * 2)?;
    if names[2] != count || values[1] != count {
        return Err(io::Error::other("the driver's counters changed while they were read"));
    }
    let values = values[2..].as_chunks::<2>().0.iter().map(|&halves| -> u64 { zerocopy::transmute!(halves) });
    Ok(names[3..].chunks(NAME).map(text).zip(values).take(count as usize).collect())
}

#[test]
fn a_driver_s_counters_are_those_that_ethtool_prints() -> anyhow::Result<()> {
    use floodway_testbed::{TO_TERMINALS, Testbed, output_of};
    let testbed = Testbed::new()?;
    let read = testbed.gateway.enter(|| {
        let device = Device::new(&Interfaces::open()?.named(TO_TERMINALS)?)?;
        driver_counters(&device, device.call(&[GET_DRIVER], DESCRIPTION - 1)?[COUNTER_COUNT])
    })?;
    let printed = output_of(testbed.gateway.command("ethtool").args(["-S", TO_TERMINALS]))?;
    let read: Vec<_> = read.iter().map(|(name, count)| format!("{name}: {count}")).collect();
    assert_eq!(read, printed.lines().skip(1).map(str::trim).collect::<Vec<_>>());
    assert!(read.len() > 1, "{read:?}");
    Ok(())
}
