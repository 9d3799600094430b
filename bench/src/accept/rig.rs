//! What the checks work with: the traffic in both directions, and the floodway in between.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use floodway_testbed::{StatsSnapshot, TrafficClass};

use super::gateway::{Gateway, Mode, Setup};
use super::hardware::Hardware;
use super::marker::Markers;
use super::network::Network;
use super::tally::{Account, Tally};
use super::waiting::{PATIENCE, watch};
use super::way::{ETHERNET_HEADER, Way};

pub struct Rig<'a> {
    pub network: &'a Network,
    /// The gateway's NIC.
    pub nic: Hardware,
    pub requests: Way,
    pub replies: Way,
    pub markers: Markers,
    pub link_wait: Duration,
    /// For the next start.
    pub setup: Setup,
    gateway: Option<Gateway>,
    /// What was counted before floodway first started.
    pub at_start: Tally,
    /// Of each floodway that has stopped.
    earlier_account: Account,
    pub log: String,
}

impl<'a> Rig<'a> {
    /// floodway is not started yet.
    pub fn new(network: &'a Network, setup: Setup, nic: Hardware, link_wait: Duration) -> Result<Self> {
        let (requests, replies) = Way::both(&network.terminals, &network.backend)?;
        Ok(Self {
            network,
            nic,
            requests,
            replies,
            markers: Markers::open(&network.terminals, &network.backend)?,
            link_wait,
            setup,
            gateway: None,
            at_start: Tally::default(),
            earlier_account: Account::default(),
            log: String::new(),
        })
    }

    pub fn longest_frame(&self) -> usize {
        self.nic.mtu + ETHERNET_HEADER
    }

    pub fn gateway(&mut self) -> Result<&mut Gateway> {
        self.gateway.as_mut().context("floodway is not running")
    }

    /// None if floodway is not running, or does not answer.
    pub fn mode(&self) -> Option<Mode> {
        self.gateway.as_ref()?.mode().ok()
    }

    /// Returns once traffic crosses again, as attaching XDP makes many drivers reset their link.
    pub fn start_gateway(&mut self) -> Result<()> {
        let gateway = self.gateway.insert(Gateway::start(&self.setup, &self.network.gateway)?);
        ensure!(self.markers.wait_for_link(self.link_wait)?, "nothing crosses the cable once floodway has started");
        let is_steering = || gateway.stats().map(|StatsSnapshot(stats)| stats["steering"] == true);
        ensure!(watch(self.link_wait, is_steering, |&steers| steers)?, "floodway started, but does not steer");
        Ok(())
    }

    pub fn stop_gateway(&mut self) -> Result<()> {
        if let Ok(tally) = self.tally() {
            self.earlier_account = tally.account;
        }
        let mut gateway = self.gateway.take().context("floodway is not running")?;
        let stopped = gateway.stop();
        self.log += &gateway.log();
        stopped
    }

    /// Does `work` while floodway is stopped dead.
    pub fn while_frozen<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.gateway()?.freeze()?;
        let outcome = work(self);
        self.gateway()?.thaw()?;
        outcome
    }

    /// Sends each message once, and returns how many arrived. It asks floodway nothing.
    pub fn carry(&mut self, requests: &[TrafficClass], replies: &[TrafficClass]) -> Result<usize> {
        let before = self.received();
        self.requests.send_paced(requests)?;
        self.replies.send_paced(replies)?;
        let arrived = || Ok((self.received() - before) as usize);
        watch(PATIENCE, arrived, |&arrived| arrived >= requests.len() + replies.len())
    }

    fn received(&self) -> u64 {
        self.requests.received() + self.replies.received()
    }

    /// All that has been counted so far.
    pub fn tally(&self) -> Result<Tally> {
        let stats = self.gateway.as_ref().map(Gateway::stats).transpose()?;
        Ok(Tally {
            sent: self.requests.sent() + self.replies.sent(),
            received: self.received(),
            account: stats.as_ref().map(Account::new).unwrap_or_default().plus(self.earlier_account),
        })
    }

    /// What has been counted since `before`, once the counts agree or have stopped moving.
    pub fn settle(&self, before: Tally) -> Result<Tally> {
        watch(PATIENCE, || Ok(self.tally()?.since(before)), Tally::agrees)
    }
}
