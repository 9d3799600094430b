//! Real captures, from the folder that `FLOODWAY_CAPTURES` names, against tshark's reading of them.

use crate::offline::{preset, replay, tshark_counts};
use anyhow::{Context, Result};
use floodway::Config;
use std::io::Write;
use std::path::PathBuf;

/// UDP in the outermost IP header, behind two VLAN tags at most.
const UDP: &str = r#"frame.protocols matches "^(eth:ethertype:|sll:ethertype:|null:|raw:)?(vlan:ethertype:)?(vlan:ethertype:)?(ip|ipv6(:ipv6[.][a-z]+|:ah)*):udp""#;
const REASSEMBLED: &str = "(ip.fragment.count || ipv6.fragment.count)";
const CUT: &str = "frame.cap_len < frame.len";
const MULTICAST: &str = "eth.dst.ig#1 == 1";

/// The captures whose names start with `prefix`, of which there must be some. None if there is no folder.
pub fn captures(prefix: &str) -> Result<Vec<PathBuf>> {
    let Some(folder) = std::env::var_os("FLOODWAY_CAPTURES") else {
        // Past the test harness, which would keep it to itself.
        writeln!(std::io::stderr(), "\nNOT RUN: real captures {prefix}*; set FLOODWAY_CAPTURES to their folder")?;
        return Ok(Vec::new());
    };
    let mut paths = Vec::new();
    for entry in std::fs::read_dir(&folder).context("cannot read FLOODWAY_CAPTURES")? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        paths.extend((name.starts_with(prefix) && name.contains(".pcap")).then(|| entry.path()));
    }
    anyhow::ensure!(!paths.is_empty(), "{} has no {prefix}*.pcap*", folder.display());
    Ok(paths)
}

fn message() -> String {
    format!("{UDP} && !({CUT})")
}

#[test]
fn every_capture_has_the_counts_that_tshark_gives() -> Result<()> {
    let config = format!(
        "terminals = {{ interface = 'in', from = ['any'] }}\npriority = [{{ name = 'all' }}]\n\
         backend = [{{ name = 'all', interface = 'out', rate = 'unlimited', udp_ports = {:?} }}]",
        (1..=u16::MAX).collect::<Vec<_>>()
    );
    let message = message();
    let filters = [
        "frame".into(),
        format!("{message} && !({MULTICAST})"),
        format!("{message} && {MULTICAST}"),
        CUT.into(),
        format!("{message} && {REASSEMBLED}"),
    ];
    let mut reassembled = 0;
    for path in captures("")? {
        let replayed = replay(&config, &std::fs::read(&path)?).with_context(|| path.display().to_string())?;
        let delivered = replayed.account.receive("all").delivered;
        let cut = replayed.count("cut_by_snap_length");
        let counts = [replayed.count("frames"), delivered, replayed.account.passed("multicast"), cut];
        let mut expected = tshark_counts(&path, &filters)?;
        reassembled += expected.pop().unwrap();
        assert_eq!(counts[..], expected, "{}", path.display());
    }
    assert!(reassembled > 0 || std::env::var_os("FLOODWAY_CAPTURES").is_none(), "no capture has fragments");
    Ok(())
}

/// Each question is a priority and what tshark must see in its messages; a message belongs to the first that holds.
/// One for which none does has the default priority, or the first if it is a reply.
fn assert_ranks(name: &str, questions: &[(&str, &str)]) -> Result<()> {
    // One capture has RADIUS's CoA, which a proxy takes on a port of its own.
    let ports = if name == "radius" { "udp_ports = [1812, 1813, 3799]" } else { "" };
    let text = preset(name)?.replace("192.0.2.0/24", "any") + ports;
    let Config { settings, rules, .. } = Config::parse(&text)?;
    let any_port = |field: &str| {
        let ports: Vec<_> = settings.backends[0].ports.iter().map(|port| format!("udp.{field} == {port}")).collect();
        format!("({})", ports.join(" || "))
    };
    let steered = format!("{} && !({MULTICAST})", message());
    let sides = [
        (format!("{steered} && {}", any_port("dstport")), rules.of(0).default_priority()),
        (format!("{steered} && !{} && {}", any_port("dstport"), any_port("srcport")), 0),
    ];
    for path in captures(name)? {
        let account = replay(&text, &std::fs::read(&path)?)?.account;
        assert!(account.sum(|flow| flow.delivered) > 0, "{} has nothing for {name}", path.display());
        for (side, (mut rest, unmatched)) in sides.clone().into_iter().enumerate() {
            let mut filters = Vec::new();
            for (_, question) in questions {
                filters.push(format!("{rest} && ({question})"));
                rest += &format!(" && !({question})");
            }
            filters.push(rest);
            let names =
                questions.iter().map(|(name, _)| *name).chain([&*settings.backends[0].priorities[unmatched].name]);
            let counts: Vec<_> = names.zip(tshark_counts(&path, &filters)?).collect();
            for priority in settings.backends[0].priorities.iter().map(|priority| &priority.name) {
                let expected: u64 = counts.iter().filter(|(name, _)| name == priority).map(|(_, count)| count).sum();
                let flow = [account.receive(priority), account.transmit(priority)][side];
                assert_eq!(flow.delivered, expected, "{}: {priority}, side {side}", path.display());
            }
        }
    }
    Ok(())
}

#[test]
fn the_syslog_preset_ranks_real_logs() -> Result<()> {
    assert_ranks(
        "syslog",
        &[
            ("critical", "syslog.level <= 2"),
            ("warning", "syslog.level <= 4"),
            ("info", "syslog.level == 6"),
            ("debug", "syslog.level == 7"),
        ],
    )
}

#[test]
fn the_sip_preset_ranks_real_calls() -> Result<()> {
    assert_ranks(
        "sip",
        &[
            ("urgent", r#"sip.Method == "OPTIONS""#),
            ("dialog", r#"sip.Status-Code || sip.Method matches "ACK|BYE|UPDATE|INFO|REFER|NOTIFY""#),
            ("dialog", r#"sip.Method != "REGISTER" && sip.to.tag"#),
            ("call", r#"sip.Method matches "INVITE|CANCEL""#),
            ("background", "sip.Method"),
        ],
    )
}

#[test]
fn the_radius_preset_ranks_real_logins() -> Result<()> {
    assert_ranks(
        "radius",
        &[
            ("heartbeat", "radius.code == 12"),
            ("ongoing-login", "radius.code == 1 && radius.State"),
            ("login", "radius.code == 1"),
            ("accounting", "radius.code == 4 || radius.code == 5"),
            ("session", "radius.code"),
        ],
    )
}

#[test]
fn the_dns_preset_ranks_real_queries() -> Result<()> {
    assert_ranks("dns", &[("query", "dns.flags.response == 0 && dns.flags.opcode == 0")])
}

#[test]
fn the_gtpv2c_preset_ranks_real_sessions() -> Result<()> {
    assert_ranks(
        "gtpv2c",
        &[
            (
                "urgent",
                "gtpv2.message_type#1 <= 3 || (gtpv2.message_type#1 == 32 && gtpv2.mp#1 == 1 && !(gtpv2.mp#1 > 1))",
            ),
            ("new", "gtpv2.message_type#1 in {32, 101}"),
            ("session", "gtpv2"),
        ],
    )
}

#[test]
fn the_pfcp_preset_ranks_real_sessions() -> Result<()> {
    assert_ranks(
        "pfcp",
        &[
            ("urgent", "pfcp.msg_type <= 2 || (pfcp.msg_type == 50 && pfcp.mp <= 1)"),
            ("new", "pfcp.msg_type in {5..10, 14, 16, 50}"),
            ("session", "pfcp"),
        ],
    )
}

#[test]
fn the_coap_preset_ranks_real_exchanges() -> Result<()> {
    assert_ranks(
        "coap",
        &[
            ("heartbeat", "coap.code == 0 && (coap.type == 0 || coap.type == 3)"),
            ("exchange", "coap.type == 2 || coap.code >= 64"),
            ("confirmable", "coap.type == 0"),
            ("non-confirmable", "coap.type == 1"),
        ],
    )
}
