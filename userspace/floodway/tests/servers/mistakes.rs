//! Wrong settings, names and certificates, and what `doctor` says.

use crate::rig::*;
use crate::rsyslog::{Certificates, Collector};
use anyhow::Result;
use floodway::Config;
use floodway_testbed::{GATEWAY, GatewayProcess, Host, SERVERS_ROUTER, Testbed, wait_until};

#[test]
fn a_wrong_setting_is_named() {
    let udp = "source = 'gateway'\nrate = '1/s'";
    for (servers, rest, advice) in [
        ("[]", "", "list 1 to 32 servers"),
        ("'udp://192.0.2.1'", udp, "expected a sequence"),
        ("['192.0.2.1:514']", udp, "write a URL like"),
        ("['http://192.0.2.1']", udp, "write a URL like"),
        ("['udp://192.0.2.1:0']", udp, "1 to 65535"),
        ("['udp://192.0.2.1:65536']", udp, "1 to 65535"),
        ("['udp://[2001:db8::1]514']", udp, "1 to 65535"),
        ("['udp://2001:db8::1']", udp, "in brackets"),
        ("['udp://[fe80::1]']", udp, "link-local"),
        ("['udp://224.0.0.1']", udp, "not the address of one host"),
        ("['udp://collector.example']", udp, "takes an IP address"),
        ("['tcp://192.0.2.256']", "", "neither an IP address nor a host name"),
        ("['tcp://']", "", "neither an IP address nor a host name"),
        ("['tls://ann:secret@siem.example']", "", "no login"),
        ("['udp://192.0.2.1', 'UDP://192.0.2.1:514/']", udp, "in the list already"),
        ("['udp://192.0.2.1', 'tcp://192.0.2.2']", udp, "either all"),
        ("['udp://192.0.2.1']", "rate = '1/s'", "whose address the servers see"),
        ("['udp://192.0.2.1']", "source = 'gateway'", "needs a `rate`"),
        ("['udp://192.0.2.1']", "source = 'client'", "`terminal` or `gateway`"),
        ("['udp://192.0.2.1']", &format!("{udp}\nframing = 'newline'"), "is for `tcp://`"),
        ("['udp://192.0.2.1']", &format!("{udp}\ncheck = {{ send = 'xyz' }}"), "is not hex"),
        ("['udp://192.0.2.1']", &format!("{udp}\ncheck = {{}}"), "write one of"),
        ("['tcp://192.0.2.1']", "source = 'terminal'", "is for `udp://`"),
        ("['tcp://192.0.2.1']", "tls_ca = 'ca.pem'", "is for `tls://`"),
        ("['tcp://192.0.2.1']", "balance = 'random'", "`hash`, `spread`, `failover`"),
        ("['tcp://192.0.2.1']", "format = '{host} {payload}'", "there is no {host}"),
        ("['tcp://192.0.2.1']", "format = '{terminal}'", "needs {payload}"),
        ("['tcp://192.0.2.1']", "framing = 'newline'\nformat = \"{payload}\\n\"", "would split"),
        ("['tls://192.0.2.1']", "tls_key = 'key.pem'", "together"),
    ] {
        let refusal = Config::parse(&config(&format!("servers = {servers}\n{rest}"))).expect_err(servers).to_string();
        assert!(refusal.contains(advice) && !refusal.contains("secret"), "{servers}: {refusal}");
    }
    let second = format!("[[backend]]\nname = 'b'\nudp_ports = [1]\nservers = ['udp://192.0.2.1:514']\n{udp}");
    let refusal = Config::parse(&config(&format!("servers = ['udp://192.0.2.1']\n{udp}\n{second}"))).unwrap_err();
    assert!(refusal.to_string().contains("another backend has this server"), "{refusal}");

    let spelt = Config::parse(&config("servers = [' TLS://SIEM.Example/ ', 'tcp://[2001:DB8:0::1]']")).unwrap();
    assert!(spelt.kinds.describe(0).starts_with("tls://siem.example:6514, tcp://[2001:db8::1]:514,"));
}

/// What `doctor` prints, and whether it finds that the gateway would start.
fn doctor(testbed: &Testbed, backend: &str) -> Result<(String, bool)> {
    let folder = tempfile::TempDir::new()?;
    let path = folder.path().join("floodway.toml");
    std::fs::write(&path, format!("{}\n[control]\nsocket = {:?}", config(backend), folder.path().join("socket")))?;
    let output = testbed.gateway.command(FLOODWAY).arg("doctor").arg(path).output()?;
    Ok((String::from_utf8(output.stdout)?, output.status.success()))
}

#[test]
fn the_gateway_itself_is_no_server() -> Result<()> {
    let testbed = routed()?;
    let own = udp_servers([SERVERS_ROUTER.v4], "gateway", "1/s");
    let refusal = GatewayProcess::start(FLOODWAY, &testbed.gateway, &config(&own)).err().unwrap();
    assert!(format!("{refusal:#}").contains("this gateway itself"), "{refusal:#}");
    let (report, would_start) = doctor(&testbed, &own)?;
    assert!(report.contains("this gateway itself") && !would_start, "{report}");

    let _server = Recorder::silent(&testbed.backend.namespace, Host::server(1).v4)?;
    let gateway = start(&testbed.gateway, &config(&udp_servers(first_servers(1), "gateway", "1/s")))?;
    gateway.rewrite_config(&config(&own))?;
    assert!(gateway.run(&["reload"]).unwrap_err().to_string().contains("this gateway itself"));
    testbed.gateway.ip(&format!("address add {}/32 dev lo", Host::server(1).v4))?;
    wait_for_fault(&gateway, 0, "this gateway itself")
}

#[test]
fn an_unknown_name_or_a_bad_certificate_is_named_and_messages_wait() -> Result<()> {
    let testbed = routed()?;
    let certificates = Certificates::new()?;
    let collector = |number| Collector::new(&testbed.backend.namespace, Host::server(number).v4, "tls", &certificates);
    let collectors = [collector(1)?, collector(3)?];
    let _running = collectors.iter().map(Collector::start).collect::<Result<Vec<_>>>()?;
    // So that asking a name server fails at once.
    testbed.gateway.ip("route replace unreachable default")?;
    let good = certificates.trust() + &certificates.identity();
    let other = Certificates::new()?;
    for (url, tls, cause) in [
        ("tls://siem.invalid:514", good.clone(), "its name cannot be resolved"),
        ("tls://198.51.100.2:514", good.clone(), "Connection refused"),
        ("tls://198.51.100.3:514", good.clone(), "not valid for name"),
        ("tls://198.51.100.1:514", other.trust() + &certificates.identity(), "invalid peer certificate"),
        ("tls://198.51.100.1:514", certificates.trust() + &other.identity(), "at once"),
    ] {
        let backend = format!("servers = ['{url}']\n{tls}");
        let (report, would_start) = doctor(&testbed, &backend)?;
        assert!(report.contains(cause) && would_start, "{report}");
        let gateway = GatewayProcess::start(FLOODWAY, &testbed.gateway, &config(&backend))?;
        socket(&testbed.terminals.namespace, device(0), 0)?.send_to(b"<14>waits", (GATEWAY.v4, PORT))?;
        wait_for_fault(&gateway, 0, cause)?;
        wait_until("the log", || gateway.process.log().contains(cause))?;
        gateway.account_when(|account| account.receive("bulk").queued == 1)?;
    }
    assert!(collectors.iter().all(|collector| collector.log().is_empty()));

    let (report, would_start) = doctor(&testbed, &format!("servers = ['tls://198.51.100.1:514']\n{good}"))?;
    assert!(report.contains("its certificate is valid") && would_start, "{report}");
    let (report, would_start) =
        doctor(&testbed, &format!("servers = ['tls://198.51.100.1']\ntls_ca = {:?}", certificates.path("ca.key")))?;
    assert!(report.contains("has no certificate") && !would_start, "{report}");
    Ok(())
}

#[test]
fn doctor_tries_each_server_and_names_the_return_route() -> Result<()> {
    let testbed = routed()?;
    let _server = Recorder::silent(&testbed.backend.namespace, Host::server(1).v4)?;
    run(&testbed.gateway, "sysctl -w net.ipv4.ip_forward=0")?;
    let addresses = [Host::server(1).v4, Host::server(2).v4, Host::server(9).v4];
    let backend = udp_servers(addresses, "terminal", "1/s");
    let (report, would_start) = doctor(&testbed, &backend)?;
    assert!(would_start, "{report}");
    for finding in [
        "on \"to-backend\", from 198.51.100.254, MTU 1500, by AF_XDP",
        "nothing refuses its probes",
        "nothing listens on its port 514",
        "198.51.100.9 does not answer",
        "ip route add 198.18.0.0/15 via 198.51.100.254",
        "to-backend driver",
    ] {
        assert!(report.contains(finding), "{finding}: {report}");
    }
    // The command that it gives mends what it finds.
    let command =
        report.lines().find_map(|line| Some(format!("sysctl {}", line.split_once("run: sysctl ")?.1))).unwrap();
    floodway_testbed::output_of(testbed.gateway.command("sh").args(["-c", &command]))?;
    assert!(doctor(&testbed, &backend)?.0.contains("on, for all else"));
    Ok(())
}
