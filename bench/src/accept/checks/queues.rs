//! Every RX queue that the NIC spreads flows over gets traffic, and delivers it.

use anyhow::Result;
use floodway_testbed::TrafficClass;

use super::finding::{Finding, ranges};
use crate::accept::hardware::rss_queues;
use crate::accept::network::terminal_addresses;
use crate::accept::rig::Rig;
use crate::accept::steered::SteeredCounts;

/// With so many, chance leaves no queue out.
const FLOWS_PER_QUEUE: usize = 32;
const LEAST_FLOWS: usize = 256;

pub fn check(rig: &mut Rig<'_>) -> Result<Finding> {
    let queues = rig.gateway()?.mode()?.queues.max(rig.nic.rx_queues.unwrap_or(1));
    let table = rss_queues(&rig.network.gateway, &rig.nic.name);
    let counts = SteeredCounts::open(&rig.network.gateway, &rig.nic.name)?;

    let steered_before = counts.read(queues)?;
    let before = rig.tally()?;
    rig.requests.send_paced(&many_flows(rig))?;
    let tally = rig.settle(before)?;
    let steered = counts.read(queues)?;

    let (hit, idle): (Vec<_>, Vec<_>) = (0..queues).partition(|&queue| steered[queue] != steered_before[queue]);
    let is_in_use = |queue: &usize| table.as_ref().is_none_or(|table| table.contains(queue));
    let (missed, unused): (Vec<_>, Vec<_>) = idle.into_iter().partition(is_in_use);
    let passed = tally.is_all_ranked() && missed.is_empty();

    let mut figures = format!("{} of {queues} RX queues got traffic: {}", hit.len(), tally.summary());
    if !missed.is_empty() {
        figures += &format!("; never hit: {}", ranges(missed));
    }
    if !unused.is_empty() {
        figures += &format!("; outside the RSS table, and so not tested: {}", ranges(unused));
    }
    Ok(Finding::new(passed, figures))
}

/// A request from each of enough terminals to reach every queue.
pub fn many_flows(rig: &Rig<'_>) -> Vec<TrafficClass> {
    let flows = LEAST_FLOWS.max(FLOWS_PER_QUEUE * rig.nic.rx_queues.unwrap_or(1));
    let requests = rig.requests.short_messages(flows).into_iter().zip(terminal_addresses());
    requests.map(|(request, terminal)| TrafficClass { first_terminal: terminal.into(), ..request }).collect()
}
