//! Real clients and real servers: DNS, RADIUS and SIP.

use crate::rig::*;
use anyhow::Result;
use floodway_testbed::{GATEWAY, Host, Namespace, Process, TERMINAL, TO_TERMINALS, Testbed};
use std::net::Ipv4Addr;
use tempfile::TempDir;

const SERVER: Host = Host::server(1);

pub fn write(folder: &TempDir, name: &str, text: &str) -> Result<String> {
    std::fs::write(folder.path().join(name), text)?;
    Ok(folder.path().join(name).display().to_string())
}

#[test]
fn dig_gets_short_and_fragmented_answers_from_unbound() -> Result<()> {
    let testbed = routed()?;
    let folder = TempDir::new()?;
    let texts = String::from_iter((0..15).map(|at| format!("local-data: 'long.test. TXT \"{at:0>200}\"'\n")));
    let config = format!(
        "server:\ninterface: {}\ninterface: {}\naccess-control: 0.0.0.0/0 allow\naccess-control: ::/0 allow\n\
         username: ''\nchroot: ''\npidfile: ''\nuse-syslog: no\nmodule-config: iterator\nmax-udp-size: 4096\n\
         local-zone: . static\nlocal-data: 'host.test. A 203.0.113.9'\n{texts}",
        SERVER.v4, SERVER.v6
    );
    let command = format!("unbound -d -c {}", write(&folder, "unbound.conf", &config)?);
    let _unbound = spawn_listening(&testbed.backend.namespace, &command, &format!("{}:53", SERVER.v4))?;
    let dig = |server: &str, query: &str| {
        run(
            &testbed.terminals.namespace,
            &format!("dig @{server} +short +tries=1 +time=10 +ignore +bufsize=4096 {query}"),
        )
    };
    let both = [SERVER.v4.into(), std::net::IpAddr::from(SERVER.v6)];
    // With the gateway's address, terminals of either IP version reach a server of the other.
    for (source, servers) in [("terminal", &both[..]), ("gateway", &both[..1]), ("gateway", &both[1..])] {
        let backend = udp_servers(servers.to_vec(), source, "1000/s");
        let check = "check = { send = '1234 0000 0001 0000 0000 0000 00 0002 0001' }";
        let gateway = start(&testbed.gateway, &config_on(TO_TERMINALS, 53, &(backend + check), ""))?;
        for address in [GATEWAY.v4.to_string(), GATEWAY.v6.to_string()] {
            assert_eq!(dig(&address, "host.test")?, "203.0.113.9\n", "{source}");
            assert_eq!(dig(&address, "long.test TXT")?.lines().count(), 15, "{source}");
        }
        let account = gateway.account_at_rest(8)?;
        assert_eq!((account.receive("bulk").delivered, account.transmit("urgent").delivered), (4, 4));
    }
    Ok(())
}

/// It accepts the password "right" from the terminal, whose secret is "shared".
pub fn freeradius(namespace: &Namespace, address: Ipv4Addr, folder: &TempDir) -> Result<Process> {
    let config = format!(
        "libdir = /usr/lib/freeradius\nlogdir = {folder}\nrun_dir = {folder}\n\
         client terminal {{\nipaddr = {}\nsecret = shared\n}}\n\
         modules {{\n}}\n\
         server default {{\nlisten {{\ntype = auth\nipaddr = {}\nport = 1812\n}}\n\
         authorize {{\nif (&User-Password == \"right\") {{\nupdate control {{\nAuth-Type := Accept\n}}\n}}\n}}\n}}\n",
        TERMINAL.v4,
        address,
        folder = folder.path().display()
    );
    write(folder, "radiusd.conf", &config)?;
    let command = format!("freeradius -f -l stdout -d {}", folder.path().display());
    spawn_listening(namespace, &command, &format!("{address}:1812"))
}

#[test]
fn freeradius_knows_radclient_by_its_own_address() -> Result<()> {
    let testbed = routed()?;
    let folder = TempDir::new()?;
    let _radius = freeradius(&testbed.backend.namespace, SERVER.v4, &folder)?;
    let backend = udp_servers([SERVER.v4], "terminal", "1000/s");
    let gateway = start(&testbed.gateway, &config_on(TO_TERMINALS, 1812, &backend, ""))?;

    // Proxy-State comes back, so both ways are in fragments.
    let long = format!("Proxy-State = 0x{}\n", "ab".repeat(250)).repeat(12);
    for extra in ["", &long] {
        let request = write(&folder, "request", &format!("User-Name = ann\nUser-Password = right\n{extra}"))?;
        let client = format!("radclient -r 1 -t 10 -c 20 -f {request} {} auth shared", GATEWAY.v4);
        assert_eq!(run(&testbed.terminals.namespace, &client)?.matches("Received Access-Accept").count(), 20);
    }
    assert_eq!(gateway.account_at_rest(80)?.transmit("urgent").delivered, 40);
    Ok(())
}

fn sipp_calls(testbed: &Testbed, source: &str) -> Result<()> {
    let options = "-nr -nostdin -timeout 60s -timeout_error";
    let callee = |address| {
        let command = format!("sipp -sn uas -i {address} -p 5060 {options}");
        spawn_listening(&testbed.backend.namespace, &command, &format!("{address}:5060"))
    };
    let _callees = first_servers(2).map(callee).collect::<Result<Vec<_>>>()?;
    let backend = udp_servers(first_servers(2), source, "1000/s");
    let gateway = start(&testbed.gateway, &config_on(TO_TERMINALS, 5060, &backend, ""))?;
    // From port 5060 too, so that a reply looks like a request in all but its sender.
    let caller = |number| {
        let arguments = format!("{} -sn uac -i {} -p 5060 -m 10 -r 20 -d 100 {options}", GATEWAY.v4, device(number));
        Process::spawn(testbed.terminals.namespace.command("sipp").args(arguments.split(' ')))
    };
    for mut caller in (0..6).map(caller).collect::<Result<Vec<_>>>()? {
        assert!(caller.wait()?.success(), "{}", caller.log());
    }
    let servers = wait_for_servers(&gateway, |_| true)?;
    assert!(servers.iter().all(|server| server["sent"].as_u64() > Some(0)), "{servers:?}");
    assert_eq!(gateway.account()?.receive("bulk").delivered, 6 * 10 * 3);
    Ok(())
}

#[test]
fn sipp_completes_calls_with_two_servers() -> Result<()> {
    let testbed = routed()?;
    BOTH_SOURCES.into_iter().try_for_each(|source| sipp_calls(&testbed, source))
}
