//! A bond of two veths in the place of one of the testbed's links.

use crate::rig::*;
use anyhow::{Context, Result};
use floodway_testbed::*;
use serde_json::Value;

pub const MEMBERS: [usize; 2] = [0, 1];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Terminals,
    Backend,
}

/// The bond has the name of the port that it replaces, so the config names it.
pub struct BondedLink {
    gateway: Namespace,
    pub name: &'static str,
    /// A switch, or for 802.3ad another bond.
    pub far: Endpoint,
}

fn describe(namespace: &Namespace, interface: &str) -> Result<Value> {
    let listing = namespace.ip(&format!("-json -details link show dev {interface}"))?;
    Ok(serde_json::from_str::<Value>(&listing)?[0]["linkinfo"].take())
}

/// Whether a switch's port or a bond's member is ready for traffic.
fn is_ready(namespace: &Namespace, interface: &str) -> bool {
    const COLLECTING_AND_DISTRIBUTING: u64 = 0x30;
    describe(namespace, interface).is_ok_and(|link| {
        let member = &link["info_slave_data"];
        match member["ad_actor_oper_port_state"].as_u64() {
            Some(state) => state & COLLECTING_AND_DISTRIBUTING == COLLECTING_AND_DISTRIBUTING,
            None => member["state"] == "forwarding" || member["mii_status"] == "UP",
        }
    })
}

impl BondedLink {
    pub fn new(testbed: &Testbed, side: Side, mode: &str) -> Result<Self> {
        let (name, far) = match side {
            Side::Terminals => (TO_TERMINALS, &testbed.terminals),
            Side::Backend => (TO_BACKEND, &testbed.backend),
        };
        let link = Self { gateway: testbed.gateway.clone(), name, far: far.clone() };
        let bond = format!("bond mode {mode} miimon 100");
        let [near_kind, far_kind] = match mode {
            "802.3ad" => [(); 2].map(|()| format!("{bond} lacp_rate fast")),
            // It learns nothing, so whatever it sends reaches the backup member too.
            _ => [bond, "bridge mcast_snooping 0 ageing_time 0".into()],
        };
        let Endpoint { namespace, interface, host, .. } = far;
        link.gateway.ip(&format!("link delete {name}"))?;
        link.gateway.ip(&format!("link add name {name} up master {BRIDGE} type {near_kind}"))?;
        namespace.ip(&format!("link add name {interface} address {} up type {far_kind}", host.mac_text()))?;
        namespace.ip(&format!("address add {}/24 dev {interface}", host.v4))?;
        // A sink's address is not the host's.
        namespace.ip(&format!("link set {interface} promisc on"))?;
        for member in MEMBERS {
            let cable = link.cable(member).interface;
            let peer = format!("name {cable} index {} netns {}", 1001 + member, namespace.path());
            link.gateway.ip(&format!("link add name {} type veth peer {peer}", link.member(member)))?;
            namespace.ip(&format!("link set {cable} master {interface}"))?;
            namespace.ip(&format!("link set {cable} up"))?;
            link.gateway.ip(&format!("link set {} master {name}", link.member(member)))?;
        }
        MEMBERS.into_iter().try_for_each(|member| link.wait_for(member))?;
        wait_until("the bond", || is_ready(&link.gateway, name))?;
        Ok(link)
    }

    pub fn member(&self, member: usize) -> String {
        format!("{}{member}", self.name)
    }

    /// The far end of a member's cable. What is sent there arrives on that member alone.
    pub fn cable(&self, member: usize) -> Endpoint {
        let mut end = self.far.clone();
        end.interface = ["cable0", "cable1"][member];
        end
    }

    fn wait_for(&self, member: usize) -> Result<()> {
        let cable = self.cable(member);
        wait_until("a member's link", || {
            is_ready(&self.gateway, &self.member(member)) && is_ready(&cable.namespace, cable.interface)
        })
    }

    pub fn active(&self) -> Result<usize> {
        let bond = describe(&self.gateway, self.name)?;
        let is_active = |&member: &usize| bond["info_data"]["active_slave"] == self.member(member);
        MEMBERS.into_iter().find(is_active).context("no member is active")
    }

    pub fn make_active(&self, member: usize) -> Result<()> {
        self.gateway.ip(&format!("link set {} type bond active_slave {}", self.name, self.member(member))).map(drop)
    }

    /// Returns once the bond has noticed.
    pub fn pull(&self, member: usize) -> Result<()> {
        let cable = self.cable(member);
        cable.namespace.ip(&format!("link set {} down", cable.interface))?;
        let is_down = |link: Value| link["info_slave_data"]["mii_status"] == "DOWN";
        wait_until("the bond to notice", || describe(&self.gateway, &self.member(member)).is_ok_and(is_down))
    }

    pub fn plug_in(&self, member: usize) -> Result<()> {
        let cable = self.cable(member);
        cable.namespace.ip(&format!("link set {} up", cable.interface))?;
        self.wait_for(member)
    }

    pub fn leave(&self, member: usize) -> Result<()> {
        self.gateway.ip(&format!("link set {} nomaster", self.member(member))).map(drop)
    }

    pub fn join(&self, member: usize) -> Result<()> {
        self.gateway.ip(&format!("link set {} master {}", self.member(member), self.name))?;
        self.wait_for(member)
    }

    pub fn has_xdp(&self, member: usize) -> Result<bool> {
        Ok(run(&self.gateway, &format!("ip link show dev {}", self.member(member)))?.contains("xdp"))
    }
}
