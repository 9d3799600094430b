//! Stacked interfaces toward the terminals: each is either ranked, or refused with a remedy.

use super::bonded_link::{BondedLink, Side};
use super::checks::*;
use crate::rig::*;
use anyhow::Result;
use floodway_testbed::*;

fn config(interface: &str, backend: &str) -> String {
    format!(
        "terminals = {{ interface = '{interface}', from = ['any'] }}
        backend = [{{ name = 'collector', udp_ports = [514], {backend} }}]
        pool = {{ frames = 4096, ring = 1024 }}
        priority = [{{ name = 'bulk' }}]"
    )
}

fn assert_refused(testbed: &Testbed, interface: &str, remedy: &str) {
    for backend in ["local = true", &format!("interface = '{TO_BACKEND}', rate = '1000/s'")] {
        let error = launch(testbed, &config(interface, backend)).err().expect("floodway has started");
        let refusal = format!("{error:#}");
        assert!(refusal.contains(&format!("{interface:?}")) && refusal.contains(remedy), "{refusal}");
    }
}

/// Puts a device of this kind on the terminals' port, and gives it the port's name and place.
fn stack_on_the_port(testbed: &Testbed, kind: &str) -> Result<()> {
    let ip = |arguments: &str| testbed.gateway.ip(arguments).map(drop);
    ip(&format!("link set {TO_TERMINALS} down nomaster"))?;
    ip(&format!("link set {TO_TERMINALS} name lower up"))?;
    ip(&format!("link add link lower name {TO_TERMINALS} up master {BRIDGE} type {kind}"))
}

fn assert_ranks_in_generic_mode(testbed: Testbed) -> Result<()> {
    let mut rig = small().start(testbed)?;
    wait_for_the_bridge(&rig)?;
    assert_modes(&rig, [("generic", false), ("native", false)])?;
    let Testbed { terminals, backend, .. } = &rig.testbed;
    assert_all_ranked(&rig, terminals, backend)?;
    assert_all_ranked(&rig, backend, terminals)?;
    rig.stop()
}

#[test]
#[ignore = "scripts/vm runs it"]
fn a_vlan_device_is_ranked() -> Result<()> {
    let mut testbed = Testbed::new()?;
    stack_on_the_port(&testbed, "vlan id 7")?;
    let Endpoint { namespace, interface, host, .. } = &mut testbed.terminals;
    namespace.ip(&format!("address flush dev {interface}"))?;
    namespace.ip(&format!("link add link {interface} name tagged up type vlan id 7"))?;
    namespace.ip(&format!("address add {}/24 dev tagged", host.v4))?;
    *interface = "tagged";
    assert_ranks_in_generic_mode(testbed)
}

#[test]
#[ignore = "scripts/vm runs it"]
fn a_macvlan_is_ranked() -> Result<()> {
    let testbed = Testbed::new()?;
    // In its other modes it takes only what is for its own address, and is no use in a bridge.
    stack_on_the_port(&testbed, "macvlan mode passthru")?;
    assert_ranks_in_generic_mode(testbed)
}

/// A bridge cannot be another's port, so the backend is local.
#[test]
#[ignore = "scripts/vm runs it"]
fn a_bridge_is_ranked() -> Result<()> {
    let testbed = Testbed::new()?;
    let service = Sink::slow_backend(&gateway_end(&testbed), 514, 100_000, None)?;
    let gateway = launch(&testbed, &config(BRIDGE, "local = true"))?;
    Load { to: Some(GATEWAY), batch: 1, ..mix(100, 2000) }.run(&testbed.terminals)?;
    service.wait_for(100)?;
    let account = gateway.account_when(|account| account.receive("bulk").delivered == 100)?;
    assert_eq!(all_passed(&account), 0);
    Ok(())
}

fn gateway_end(testbed: &Testbed) -> Endpoint {
    let mut end = testbed.backend.clone();
    end.namespace = testbed.gateway.clone();
    end
}

#[test]
#[ignore = "scripts/vm runs it"]
fn a_member_is_refused_for_its_bond() -> Result<()> {
    let testbed = Testbed::new()?;
    let link = BondedLink::new(&testbed, Side::Terminals, "active-backup")?;
    assert_refused(&testbed, &link.member(0), &format!("name {:?}", link.name));
    Ok(())
}

#[test]
#[ignore = "scripts/vm runs it"]
fn a_bond_in_another_mode_is_refused() -> Result<()> {
    let testbed = Testbed::new()?;
    let link = BondedLink::new(&testbed, Side::Terminals, "balance-alb")?;
    assert_refused(&testbed, link.name, "use active-backup");
    Ok(())
}
