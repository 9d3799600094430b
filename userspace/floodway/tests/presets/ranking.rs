//! The presets: valid as printed, and right about their protocols.

use crate::messages;
use crate::offline::{BACKEND, Frames, START, floodway, pcap, preset, replay, request, spaced, tshark_counts, udp};
use anyhow::Result;
use floodway::Config;
use floodway_engine::rules::Action;
use floodway_engine::{Direction, Packet};
use floodway_testbed::output_of;
use std::time::Duration;
use tempfile::NamedTempFile;

/// Each preset, tshark's name for its protocol, and its port.
const PRESETS: [(&str, &str, u16); 10] = [
    ("syslog", "syslog", 514),
    ("sip", "sip", 5060),
    ("radius", "radius", 1812),
    ("dns", "dns", 53),
    ("gtpv2c", "gtpv2", 2123),
    ("pfcp", "pfcp", 8805),
    ("coap", "coap", 5683),
    ("snmp", "snmp", 162),
    ("dhcp", "dhcp", 67),
    ("flow", "(cflow || sflow)", 2055),
];

/// Messages a second, in the replays.
const PACE: u32 = 2000;
const SECOND: Duration = Duration::from_secs(1);
const FLOODER: u8 = 66;
const QUIET: u8 = 1;
const SFLOW_PORT: u16 = 6343;

/// The preset with [`PACE`] as its rate.
fn paced(name: &str) -> Result<String> {
    let rate = format!("rate = '{PACE}/s'");
    let text = preset(name)?;
    Ok(text.lines().map(|line| if line.starts_with("rate =") { &rate } else { line }).collect::<Vec<_>>().join("\n"))
}

/// A payload for each priority, the most urgent first.
fn samples(name: &str) -> Result<Vec<Vec<u8>>> {
    let mix = messages::mix(name);
    let sample = |priority: &str| mix.iter().find(|(_, its)| *its == priority).map(|(payload, _)| payload.clone());
    let priorities = Config::parse(&preset(name)?)?.settings.backends.remove(0).priorities;
    // A mix leaves out at most the default priority.
    Ok(priorities.iter().map(|priority| sample(&priority.name).unwrap_or(b"\xff junk".into())).collect())
}

/// `rate` messages a second from one host, for three seconds.
fn stream(host: u8, port: u16, payload: &[u8], rate: u32) -> Frames {
    let frame = udp(([192, 0, 2, host], 40_000), (BACKEND, port), payload);
    spaced(SECOND / rate, vec![frame; 3 * rate as usize])
}

/// The frames that reach the backend, in order.
fn delivered(config: &str, mut frames: Frames) -> Result<Vec<Vec<u8>>> {
    frames.sort_by_key(|(time, _)| *time);
    Ok(replay(config, &pcap(&frames))?.delivered.into_iter().map(|(_, frame)| frame).collect())
}

fn payload(frame: &[u8]) -> &[u8] {
    &frame[42..]
}

/// The payloads all come at once, so a backlog forms.
fn assert_keeps_order(name: &str, port: u16, payloads: &[Vec<u8>]) -> Result<()> {
    let frames = payloads.iter().map(|payload| (START, request(port, payload))).collect();
    let delivered = delivered(&paced(name)?, frames)?;
    assert_eq!(delivered.len(), payloads.len(), "{name}");
    let misplaced = delivered.iter().zip(payloads).position(|(frame, sent)| payload(frame) != sent);
    assert_eq!(misplaced, None, "{name}");
    Ok(())
}

fn assert_ranks(name: &str, direction: Direction, cases: &[(impl AsRef<[u8]>, &str)]) -> Result<()> {
    let config = Config::parse(&preset(name)?)?;
    let table = config.rules.of(0).compile();
    for (payload, expected) in cases {
        let frame = request(1, payload);
        let rule = table.first_match(&Packet::parse(&frame).unwrap(), direction);
        let priority = Action::Rank(config.priority_named(0, expected)?);
        assert_eq!(table.action(rule, direction), priority, "{name}: {}", payload.as_ref().escape_ascii());
    }
    Ok(())
}

#[test]
fn every_preset_passes_check_without_a_warning() -> Result<()> {
    for (name, ..) in PRESETS {
        let file = NamedTempFile::new()?;
        std::fs::write(&file, preset(name)?)?;
        let checked = output_of(floodway().arg("check").arg(file.path()))?;
        assert!(!checked.contains("warning:"), "{name}: {checked}");
    }
    Ok(())
}

#[test]
fn an_unknown_preset_is_answered_with_the_known_ones() -> Result<()> {
    let output = floodway().args(["init", "smtp"]).output()?;
    assert_eq!(output.status.code(), Some(2));
    assert!(
        String::from_utf8(output.stderr)?.contains("syslog, sip, radius, dns, gtpv2c, pfcp, coap, snmp, dhcp, flow")
    );
    Ok(())
}

#[test]
fn every_preset_ranks_its_benchmark_mix() -> Result<()> {
    PRESETS.iter().try_for_each(|(name, ..)| assert_ranks(name, Direction::Receive, &messages::mix(name)))
}

/// So the offsets that the presets and the mixes agree on are the protocols' own.
#[test]
fn tshark_reads_the_mixes_the_same_way() -> Result<()> {
    let questions = [
        ("critical", "syslog.level <= 2"),
        (
            "urgent",
            r#"sip.Method == "OPTIONS" || sip.Resource-Priority || sip.r-uri in {"urn:service:sos", "tel:112"}"#,
        ),
        ("ongoing-login", "radius.code == 1 && radius.State"),
        ("query", "dns.flags.opcode == 0 && dns.flags.response == 0 && dns.qry.type != 255"),
        // tshark has one name for the MP flag and the priority.
        ("urgent", "gtpv2.message_type == 1 || (gtpv2.message_type == 32 && gtpv2.mp == 1 && !(gtpv2.mp > 1))"),
        ("urgent", "pfcp.msg_type == 1 || (pfcp.msg_type == 50 && pfcp.mp <= 1)"),
        ("confirmable", "coap.type == 0 && coap.code >= 1 && coap.code <= 31"),
        ("inform", "snmp.data == 6"),
        ("lease", "dhcp.ip.client != 0.0.0.0 && dhcp.option.dhcp in {3, 7}"),
        ("templates", "cflow.flowset_id <= 3"),
    ];
    for ((name, protocol, port), (priority, filter)) in PRESETS.into_iter().zip(questions) {
        let mix = messages::mix(name);
        let port_of = |payload: &[u8]| if name == "flow" && payload[1] == 0 { SFLOW_PORT } else { port };
        let file = NamedTempFile::new()?;
        let frames = spaced(Duration::from_secs(1), mix.iter().map(|(payload, _)| request(port_of(payload), payload)));
        std::fs::write(&file, pcap(&frames))?;
        let counts = tshark_counts(file.path(), &[format!("{protocol} && !_ws.malformed"), filter.into()])?;
        let ranked = mix.iter().filter(|(_, its)| *its == priority).count();
        assert_eq!(counts, [mix.len() as u64, ranked as u64], "{name}");
    }
    Ok(())
}

#[test]
fn syslog_goes_by_severity_in_every_facility_and_always_sweeps() -> Result<()> {
    let by_severity = ["critical", "critical", "critical", "warning", "warning", "notice", "info", "debug"];
    let mut cases: Vec<_> = (0..192).map(|pri| (format!("<{pri}>text"), by_severity[pri % 8])).collect();
    let invalid = ["", "<", "<>text", "<text>", "2024-01-01 text", "10 text", "<192>x", "<2048>x", "<1 minute left"];
    cases.extend(invalid.map(|it| (it.into(), "notice")));
    cases.extend(["\u{feff}<10>x", " <10>x"].map(|it| (it.into(), "critical")));
    assert!(Config::parse(&preset("syslog")?)?.settings.backends[0].priorities.iter().all(|priority| priority.sweep));
    assert_ranks("syslog", Direction::Receive, &cases)
}

#[test]
fn sip_keeps_cancel_with_its_invite_in_both_directions() -> Result<()> {
    let calls = [
        ("sip:desk@example.com", "", "call"),
        ("URN:Service:SOS.fire", "", "urgent"),
        ("sip:desk@example.com", "resource-priority : wps.0\r\n", "urgent"),
        ("sip:desk@example.com", "Supported: resource-priority\r\nAccept-Resource-Priority: ets.0\r\n", "call"),
        ("sip:desk@example.com", "Subject: urn:service:sos\r\n", "call"),
        ("tel:112", "", "urgent"),
        ("sips:911@example.com", "", "urgent"),
        ("sip:112;phone-context=example.com@example.com;user=phone", "", "urgent"),
        ("sip:1123@example.com", "To: <sip:112@example.com>\r\n", "call"),
        ("sip:desk@example.com", "From: <sip:a@example.com>;tag=1\r\nTo: <sip:desk@example.com>\r\n", "call"),
        ("sip:desk@example.com", "t: <sip:desk@example.com>;tag=2\r\n", "dialog"),
    ];
    for (method, direction) in ["INVITE", "CANCEL"].into_iter().flat_map(|it| Direction::BOTH.map(|way| (it, way))) {
        let cases =
            calls.map(|(uri, headers, priority)| (format!("{method} {uri} SIP/2.0\r\n{headers}\r\n"), priority));
        assert_ranks("sip", direction, &cases)?;
    }
    let others = [
        ("MESSAGE urn:service:sos SIP/2.0", "urgent"),
        ("MESSAGE sip:desk@example.com SIP/2.0", "background"),
        ("\0\x01\0\x08", "urgent"),
        ("INVITE sip:desk@example.com SIP/2.0\r\nPriority: Emergency\r\n\r\n", "urgent"),
        ("INVITE sip:desk@example.com SIP/2.0\r\nPriority: urgent\r\n\r\n", "call"),
        ("\r\n\r\n", "urgent"),
        ("\r\n", "urgent"),
        ("\r\n\r\nREGISTER sip:example.com SIP/2.0\r\n\r\n", "background"),
    ];
    assert_ranks("sip", Direction::Receive, &others)
}

#[test]
fn replies_never_rank_below_what_starts_new_work() -> Result<()> {
    let replies: [(&str, &[u8], &str); 9] = [
        ("sip", b"SIP/2.0 503 Service Unavailable", "dialog"),
        ("radius", &[2, 1], "session"),
        ("radius", &[11, 1], "session"),
        ("radius", &[5, 1], "accounting"),
        ("dns", &[0, 1, 0x81, 0x80, 0, 1], "urgent"),
        ("gtpv2c", &[0x48, 33], "session"),
        ("pfcp", &[0x21, 51], "session"),
        ("coap", &[0x64, 0x45], "exchange"),
        ("coap", &[0x70, 0], "heartbeat"),
    ];
    replies
        .iter()
        .try_for_each(|&(name, reply, priority)| assert_ranks(name, Direction::Transmit, &[(reply, priority)]))
}

#[test]
fn requests_expire_before_their_first_retransmission() -> Result<()> {
    for (name, millis) in [
        ("dhcp", 1000),
        ("sip", 500),
        ("radius", 1800),
        ("dns", 1000),
        ("gtpv2c", 2000),
        ("pfcp", 2000),
        ("coap", 2000),
    ] {
        let sent_once = ["exchange", "non-confirmable"];
        for priority in Config::parse(&preset(name)?)?.settings.backends[0]
            .priorities
            .iter()
            .filter(|it| !sent_once.contains(&&*it.name))
        {
            assert!(priority.max_age.is_some_and(|age| age.as_millis() < millis), "{name}: {}", priority.name);
        }
    }
    Ok(())
}

#[test]
fn one_hosts_flood_starves_no_lesser_priority() -> Result<()> {
    let mut starved = Vec::new();
    for (name, _, port) in PRESETS {
        let config = paced(name)?;
        let samples = samples(name)?;
        for flooded in 0..samples.len() - 1 {
            let flood = stream(FLOODER, port, &samples[flooded], 3 * PACE);
            let quiet = samples[flooded + 1..].iter().flat_map(|sample| stream(QUIET, port, sample, 10));
            let flood_frame = flood[0].1.clone();
            let delivered = delivered(&config, flood.into_iter().chain(quiet).collect())?;
            // What never expires would arrive after the flood even without a share.
            let end = delivered.iter().rposition(|frame| *frame == flood_frame).unwrap();
            for (lesser, sample) in samples.iter().enumerate().skip(flooded + 1) {
                let count = delivered[..end].iter().filter(|frame| payload(frame) == sample).count();
                starved.extend((count != 30).then(|| format!("{name}: {count} of priority {lesser} under {flooded}")));
            }
        }
    }
    assert!(starved.is_empty(), "{starved:#?}");
    Ok(())
}

#[test]
fn with_every_priority_flooded_each_gets_its_share_and_the_first_the_rest() -> Result<()> {
    for (name, _, port) in PRESETS {
        let config = paced(name)?;
        let samples = samples(name)?;
        let floods = samples.iter().flat_map(|sample| stream(FLOODER, port, sample, PACE));
        let delivered = delivered(&config, floods.collect())?;
        let during = &delivered[PACE as usize..][..PACE as usize];
        let count = |sample: &Vec<u8>| during.iter().filter(|frame| payload(frame) == sample).count() as f64;
        for (priority, sample) in Config::parse(&config)?.settings.backends[0].priorities.iter().zip(&samples).skip(1) {
            let owed = priority.min_share * f64::from(PACE);
            let got = count(sample);
            assert!(got > 0.0 && (got - owed).abs() <= 2.0, "{name}: {} got {got} of {owed}", priority.name);
        }
        let least = if name == "syslog" { 0.89 } else { 0.48 };
        assert!(count(&samples[0]) >= least * f64::from(PACE), "{name}: {}", count(&samples[0]));
    }
    Ok(())
}

#[test]
fn pfcp_keeps_associations_and_session_sets_in_order_with_establishments() -> Result<()> {
    let node = |kind: u8| vec![vec![0x20, kind, 0, 4, 0, 0, 1, 0]];
    let establishments = vec![[&[0x21, 50, 0, 12][..], &[0; 12]].concat(); 200];
    // Set Modification and Set Deletion; then an association's Update, Release and new Setup, begun by either side.
    let kinds = [16, 14, 7, 8, 9, 10, 5, 6];
    let payloads = kinds.map(|kind| [establishments.clone(), node(kind)].concat());
    assert_keeps_order("pfcp", 8805, &[payloads.concat(), establishments].concat())
}

#[test]
fn gtpv2c_deletes_a_connection_set_after_the_sessions_that_wait() -> Result<()> {
    let message = |kind: u8| vec![0x48, kind, 0, 8, 0, 0, 0, 0, 0, 0, 1, 0];
    assert_keeps_order("gtpv2c", 2123, &[vec![message(32); 200], vec![message(101)]].concat())
}

#[test]
fn coap_notifications_outlast_a_backlog_in_order() -> Result<()> {
    // The first rides on the ACK of the registration. Of the rest, one in ten is CON.
    let notification = |number: u16| {
        let kind = match number {
            0 => 0x60,
            _ if number.is_multiple_of(10) => 0x40,
            _ => 0x50,
        };
        let [high, low] = number.to_be_bytes();
        vec![kind, 0x45, high, low, 0x62, high, low]
    };
    assert_keeps_order("coap", 5683, &(0..5 * PACE as u16).map(notification).collect::<Vec<_>>())
}

#[test]
fn radius_ranks_coa_only_where_the_backend_listens_for_it() -> Result<()> {
    let exchange = |client, server| {
        pcap(&spaced(
            SECOND,
            [udp((client, 40_000), (server, 3799), &[43, 1]), udp((server, 3799), (client, 40_000), &[44, 1])],
        ))
    };
    let config = preset("radius")?;
    let other = [192, 0, 2, 1];
    let to_the_nas = replay(&config, &exchange(BACKEND, other))?;
    assert_eq!((to_the_nas.count("unrelated"), to_the_nas.delivered.len()), (2, 0));

    let proxy = config + "udp_ports = [1812, 1813, 3799]";
    let account = replay(&proxy, &exchange(other, BACKEND))?.account;
    assert_eq!((account.receive("session").delivered, account.transmit("session").delivered), (1, 1));
    Ok(())
}
