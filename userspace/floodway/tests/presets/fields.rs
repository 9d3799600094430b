//! Each protocol condition against tshark's field of the same meaning, message by message.

use crate::captures::captures;
use crate::messages;
use crate::offline::{pcap, request, spaced};
use anyhow::Result;
use etherparse::PacketBuilder;
use floodway::Config;
use floodway_engine::{Direction, Packet};
use floodway_testbed::output_of;
use serde_json::Value;
use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;
use std::time::Duration;
use tempfile::NamedTempFile;

const SIP_HEADERS: [&str; 9] =
    ["To", "From", "Via", "Contact", "Expires", "Authorization", "User-Agent", "Resource-Priority", "Content-Type"];
const FIELDS: &str = "frame.protocols udp.payload syslog.level dns.qry.type dns.qry.name radius.avp.type \
    radius.Acct_Status_Type radius.NAS_Port_Type radius.User_Name sip.r-uri sip.r-uri.user sip.to.tag snmp.data \
    snmp.generic_trap snmp.value.oid dhcp.option.dhcp dhcpv6.msgtype cflow.flowset_id";

/// What tshark has read in one message.
struct Dissected(Value);

impl Dissected {
    fn all(&self, field: &str) -> Vec<&str> {
        self.0[field].as_array().into_iter().flatten().filter_map(Value::as_str).collect()
    }

    fn first(&self, field: &str) -> Option<&str> {
        self.all(field).first().copied()
    }

    fn has(&self, field: &str, value: impl ToString) -> bool {
        self.all(field).contains(&&*value.to_string())
    }

    fn is(&self, protocol: &str) -> bool {
        self.all("frame.protocols")[0].split(':').any(|layer| layer == protocol)
    }

    fn frame(&self) -> Result<Vec<u8>> {
        let payload = hex::decode(self.all("udp.payload").last().unwrap_or(&""))?;
        let ethernet = PacketBuilder::ethernet2([2; 6], [4; 6]);
        let ip = if self.is("ipv6") { ethernet.ipv6([1; 16], [2; 16], 64) } else { ethernet.ipv4([1; 4], [2; 4], 64) };
        let mut frame = Vec::new();
        ip.udp(1, 1).write(&mut frame, &payload)?;
        Ok(frame)
    }

    fn snmp_trap(&self) -> Option<u8> {
        let of_oid = |oid: &str| oid.strip_prefix("1.3.6.1.6.3.1.1.5.").map_or(6, |it| it.parse::<u8>().unwrap() - 1);
        self.first("snmp.generic_trap").map(|it| it.parse().unwrap()).or(self.first("snmp.value.oid").map(of_oid))
    }
}

fn dissect(capture: &Path) -> Result<Vec<Dissected>> {
    let fields = FIELDS.split_whitespace().map(str::to_owned).chain(SIP_HEADERS.map(|name| format!("sip.{name}")));
    let mut tshark = Command::new("tshark");
    tshark.args(["-n", "-Tjson", "-Y", "udp && !icmp && !icmpv6 && frame.cap_len == frame.len", "-r"]).arg(capture);
    let frames: Vec<Value> = serde_json::from_str(&output_of(tshark.args(fields.map(|field| format!("-e{field}"))))?)?;
    Ok(frames.into_iter().map(|frame| Dissected(frame["_source"]["layers"].clone())).collect())
}

type Expected = Box<dyn Fn(&Dissected) -> bool>;

/// Conditions, each with tshark's name for its protocol and what tshark must have seen. Names come from the messages.
fn questions(messages: &[Dissected]) -> BTreeMap<String, (&'static str, Expected)> {
    let mut all = BTreeMap::new();
    let mut ask = |protocol, condition: String, expected: Expected| drop(all.insert(condition, (protocol, expected)));
    let seen = |field: &'static str| messages.iter().flat_map(move |it| it.all(field)).map(str::to_owned);
    for number in 0..=8 {
        let severity = (number % 8).to_string();
        let condition = format!("syslog_severity = {severity}");
        ask("syslog", condition, Box::new(move |it| it.first("syslog.level").unwrap_or("5") == severity));
        ask("dhcp", format!("dhcp_type = {number}"), Box::new(move |it| it.has("dhcp.option.dhcp", number)));
        ask("dhcpv6", format!("dhcpv6_type = {number}"), Box::new(move |it| it.has("dhcpv6.msgtype", number)));
        ask("snmp", format!("snmp_trap = {}", number % 7), Box::new(move |it| it.snmp_trap() == Some(number % 7)));
        ask("snmp", format!("snmp_pdu = {number}"), Box::new(move |it| it.has("snmp.data", number)));
    }
    for kind in seen("dns.qry.type") {
        ask("dns", format!("dns_type = {kind}"), Box::new(move |it| it.first("dns.qry.type") == Some(&kind)));
    }
    for name in seen("dns.qry.name").filter(|name| name != "<Root>") {
        for zone in std::iter::successors(Some(&*name), |zone| Some(zone.split_once('.')?.1)) {
            let ending = format!(".{zone}").to_lowercase();
            let is_under = move |name: &str| format!(".{name}").to_lowercase().ends_with(&ending);
            ask(
                "dns",
                format!("dns_zone = {zone:?}"),
                Box::new(move |it| it.first("dns.qry.name").is_some_and(&is_under)),
            );
        }
    }
    for kind in seen("radius.avp.type") {
        ask("radius", format!("radius_attribute = {kind}"), Box::new(move |it| it.has("radius.avp.type", &kind)));
    }
    for (kind, field) in [(40, "radius.Acct_Status_Type"), (61, "radius.NAS_Port_Type")] {
        for value in seen(field) {
            ask(
                "radius",
                format!("radius_attribute = {kind}, u32 = {value}"),
                Box::new(move |it| it.has(field, &value)),
            );
        }
    }
    for user in seen("radius.User_Name") {
        let condition = format!("radius_attribute = 1, contains = {user:?}");
        ask("radius", condition, Box::new(move |it| it.all("radius.User_Name").iter().any(|own| own.contains(&user))));
    }
    for name in SIP_HEADERS {
        ask("sip", format!("sip_header = {name:?}"), Box::new(move |it| it.first(&format!("sip.{name}")).is_some()));
    }
    ask("sip", "sip_header = 'To', contains = ';tag='".into(), Box::new(|it| it.first("sip.to.tag").is_some()));
    for user in seen("sip.r-uri.user").chain(["112".into()]) {
        let condition = format!("sip_user = {user:?}");
        ask(
            "sip",
            condition,
            Box::new(move |it| it.has("sip.r-uri.user", &user) || it.has("sip.r-uri", format!("tel:{user}"))),
        );
    }
    ask("cflow", "flow_template = true".into(), Box::new(|it| (0..=3).any(|id| it.has("cflow.flowset_id", id))));
    all
}

/// Also asserts that each of `protocols` has a condition that some message meets.
fn assert_agrees(capture: &Path, protocols: &[&str]) -> Result<()> {
    let messages = dissect(capture)?;
    let frames = messages.iter().map(Dissected::frame).collect::<Result<Vec<_>>>()?;
    let mut met = Vec::new();
    for (condition, (protocol, expected)) in questions(&messages) {
        let builder = Config::builder().interface("a", ["any"]).handler("b").udp_ports([1]).priority("p");
        let table = builder.rule("r", "p", [&*condition]).build()?.rules.of(0).compile();
        // Syslog has no sign but its port, and DNS little more. All others must tell themselves from any traffic.
        let counts = |message: &Dissected| message.is(protocol) || !["syslog", "dns"].contains(&protocol);
        for (message, frame) in messages.iter().zip(&frames).filter(|(message, _)| counts(message)) {
            let is_met = table.first_match(&Packet::parse(frame).unwrap(), Direction::Receive) == 0;
            assert_eq!(is_met, expected(message), "{condition}: {}", message.0);
            met.extend(is_met.then_some(protocol));
        }
    }
    assert_eq!(Vec::from_iter(protocols.iter().filter(|protocol| !met.contains(protocol))), [""; 0].each_ref());
    Ok(())
}

#[test]
fn conditions_agree_with_tshark_on_the_benchmarks_messages() -> Result<()> {
    let mut frames = Vec::new();
    for (name, port) in
        [("syslog", 514), ("sip", 5060), ("radius", 1812), ("dns", 53), ("snmp", 162), ("dhcp", 67), ("flow", 2055)]
    {
        let mut mix = messages::mix(name);
        mix.dedup();
        frames.extend(mix.into_iter().map(|(payload, _)| request(port, payload)));
    }
    let file = NamedTempFile::new()?;
    std::fs::write(&file, pcap(&spaced(Duration::from_secs(1), frames)))?;
    assert_agrees(file.path(), &["syslog", "sip", "radius", "dns", "snmp", "dhcp", "cflow"])
}

#[test]
fn conditions_agree_with_tshark_on_every_real_capture() -> Result<()> {
    let captures = captures("")?;
    if captures.is_empty() {
        return Ok(());
    }
    let merged = NamedTempFile::new()?;
    output_of(Command::new("mergecap").arg("-aw").arg(merged.path()).args(captures))?;
    assert_agrees(merged.path(), &["syslog", "sip", "radius", "dns", "dhcp", "dhcpv6", "cflow"])
}
