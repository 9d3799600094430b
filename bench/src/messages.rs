//! Each preset's protocol as a busy server sees it: well-formed requests at real sizes. The proportions are estimates.

// With paths, because tests of other packages include this file.
#[path = "messages/dhcp.rs"]
mod dhcp;
#[path = "messages/flow.rs"]
mod flow;
#[path = "messages/snmp.rs"]
mod snmp;

/// Payloads, each as often as its share of the traffic, with the priority that the preset must give it.
///
/// # Panics
/// If `floodway init` has no such preset.
pub fn mix(preset: &str) -> Vec<(Vec<u8>, &'static str)> {
    let kinds = match preset {
        "syslog" => syslog(),
        "sip" => sip(),
        "radius" => radius(),
        "dns" => dns(),
        "gtpv2c" => gtpv2c(),
        "pfcp" => pfcp(),
        "coap" => coap(),
        "snmp" => snmp::mix(),
        "dhcp" => dhcp::mix(),
        "flow" => flow::mix(),
        _ => panic!("there is no preset named {preset:?}"),
    };
    kinds.into_iter().flat_map(|(count, payload, priority)| vec![(payload, priority); count]).collect()
}

/// How many, the payload and its priority.
type WeightedMessages = Vec<(usize, Vec<u8>, &'static str)>;

fn be16(number: usize) -> [u8; 2] {
    u16::try_from(number).expect("it fits in a datagram").to_be_bytes()
}

fn syslog() -> WeightedMessages {
    const TEXTS: [&str; 4] = [
        "Mar  1 12:00:07 core2 kernel: eth3: link is up at 10 Gbit/s, full duplex",
        "Mar  1 12:00:07 web14 sshd[20817]: Accepted publickey for deploy from 198.51.100.23 port 50122 ssh2",
        "1 2026-03-01T12:00:07.412Z pump7.example.com monitor 812 READING [origin ip=\"192.0.2.7\" software=\"monitor\"] \
         inlet pressure is 2.4 bar, outlet pressure is 5.1 bar",
        "1 2026-03-01T12:00:07.413Z fw1.example.com filter 77 SESSION - action=allow rule=outbound-web protocol=tcp \
         source=192.0.2.41 source_port=51877 destination=203.0.113.80 destination_port=443 zone_in=office zone_out=wan \
         bytes_sent=1840 bytes_received=48211 packets=61 duration=12 application=https user=phone41 reason=closed",
    ];
    let severities = [1, 1, 2, 8, 16, 24, 132, 16];
    let priorities = ["critical", "critical", "critical", "warning", "warning", "notice", "info", "debug"];
    let mut kinds = vec![(8, b"2026-03-01 12:00:07 door 4 opened by badge 1180".to_vec(), "notice")];
    for (facility, text) in [0, 4, 3, 20].into_iter().zip(TEXTS) {
        let kind = |at: usize| (severities[at], format!("<{}>{text}", facility * 8 + at).into(), priorities[at]);
        kinds.extend((0..8).map(kind));
    }
    kinds
}

fn sip() -> WeightedMessages {
    const DESK: &str = "sip:desk@example.com";
    const SDP: &str = "v=0\r\no=phone41 8001 8001 IN IP4 192.0.2.41\r\ns=call\r\nc=IN IP4 192.0.2.41\r\nt=0 0\r\n\
        m=audio 30000 RTP/AVP 9 8 0 101\r\na=rtpmap:9 G722/8000\r\na=rtpmap:8 PCMA/8000\r\na=rtpmap:0 PCMU/8000\r\n\
        a=rtpmap:101 telephone-event/8000\r\na=fmtp:101 0-15\r\na=ptime:20\r\na=sendrecv\r\n";
    const OFFER: &str = "Allow: INVITE, ACK, CANCEL, BYE, OPTIONS, PRACK, UPDATE, REFER, NOTIFY, INFO\r\n\
        Supported: replaces, timer, 100rel\r\nSession-Expires: 1800\r\nContent-Type: application/sdp\r\n";
    const DIGEST: &str = "Expires: 600\r\nAuthorization: Digest username=\"phone41\", realm=\"example.com\", \
        nonce=\"5f1c7be09a3d4e62b8a7\", uri=\"sip:example.com\", response=\"0d9b4c7e21aa86f35c10e7d2b9648f03\"\r\n";
    let message = |first_line: &str, method: &str, callee: &str, headers: &str, body: &str| -> Vec<u8> {
        format!(
            "{first_line}\r\nVia: SIP/2.0/UDP 192.0.2.41:5060;branch=z9hG4bK5c1e09d2a7;rport\r\nMax-Forwards: 70\r\n\
             From: \"Phone 41\" <sip:phone41@example.com>;tag=7f3a61c8\r\nTo: <{callee}>\r\n\
             Call-ID: 0be4d7a2915c43f8@192.0.2.41\r\nCSeq: 102 {method}\r\nContact: <sip:phone41@192.0.2.41:5060>\r\n\
             User-Agent: Example Phone 4.2.1\r\n{headers}Content-Length: {}\r\n\r\n{body}",
            body.len()
        )
        .into()
    };
    let request = |method: &str, callee: &str, headers: &str, body: &str| {
        message(&format!("{method} {callee} SIP/2.0"), method, callee, headers, body)
    };
    let in_dialog = |message: Vec<u8>| -> Vec<u8> {
        String::from_utf8_lossy(&message).replace(">\r\nCall-ID", ">;tag=a93e02d5\r\nCall-ID").into()
    };
    vec![
        (1, request("INVITE", "tel:112", OFFER, SDP), "urgent"),
        (4, in_dialog(request("INVITE", DESK, OFFER, SDP)), "dialog"),
        (4, in_dialog(request("SUBSCRIBE", DESK, "Event: dialog\r\nExpires: 3600\r\n", "")), "dialog"),
        (1, request("INVITE", "urn:service:sos", OFFER, SDP), "urgent"),
        (1, request("INVITE", DESK, &format!("{OFFER}Resource-Priority: ets.0\r\n"), SDP), "urgent"),
        (20, request("OPTIONS", "sip:example.com", "Accept: application/sdp\r\n", ""), "urgent"),
        (14, message("SIP/2.0 100 Trying", "INVITE", DESK, "", ""), "dialog"),
        (14, message("SIP/2.0 180 Ringing", "INVITE", DESK, "", ""), "dialog"),
        (12, message("SIP/2.0 200 OK", "INVITE", DESK, OFFER, SDP), "dialog"),
        (24, message("SIP/2.0 200 OK", "BYE", DESK, "", ""), "dialog"),
        (20, request("ACK", DESK, "", ""), "dialog"),
        (14, request("BYE", DESK, "", ""), "dialog"),
        (20, request("INVITE", DESK, OFFER, SDP), "call"),
        (4, request("CANCEL", DESK, "", ""), "call"),
        (24, request("REGISTER", "sip:example.com", "Expires: 600\r\n", ""), "background"),
        (24, request("REGISTER", "sip:example.com", DIGEST, ""), "background"),
        (4, request("SUBSCRIBE", DESK, "Event: dialog\r\nExpires: 3600\r\n", ""), "background"),
    ]
}

fn radius() -> WeightedMessages {
    let attribute = |kind: u8, value: &[u8]| [&[kind, value.len() as u8 + 2], value].concat();
    let message = |code: u8, attributes: &[Vec<u8>]| {
        let attributes = attributes.concat();
        [&[code, 7][..], &be16(20 + attributes.len()), &[0xa5; 16], &attributes].concat()
    };
    let number = |kind: u8, value: u32| attribute(kind, &value.to_be_bytes());
    let signature = attribute(80, &[0x5a; 16]);
    let session = attribute(44, b"5F1C7BE0-00001180");
    let user = [
        attribute(1, b"subscriber1180@example.com"),
        attribute(4, &[192, 0, 2, 41]),
        number(5, 1180),
        attribute(30, b"02-00-00-00-00-C8:example"),
        attribute(31, b"02-00-00-00-04-9C"),
        attribute(32, b"access41.example.com"),
        number(61, 19),
    ]
    .concat();
    // An EAP-TLS response with 240 bytes of a TLS record that the next one continues.
    let eap = attribute(79, &[&[2, 7, 0, 246, 13, 0x40][..], &[0x17; 240]].concat());
    let usage = [42, 43, 46, 47, 48, 52, 53].map(|kind| number(kind, 48_211)).concat();
    let accounting =
        |status, usage: &[u8]| message(4, &[user.clone(), session.clone(), number(40, status), usage.into()]);
    vec![
        (1, message(12, std::slice::from_ref(&signature)), "heartbeat"),
        (1, message(40, &[user.clone(), session.clone()]), "session"),
        (10, accounting(1, &[]), "accounting"),
        (10, accounting(2, &usage), "accounting"),
        (40, accounting(3, &usage), "accounting"),
        (10, message(1, &[signature.clone(), user.clone(), attribute(2, &[0x3c; 16])]), "login"),
        (28, message(1, &[signature, user.clone(), attribute(24, &[0x11; 16]), eap]), "ongoing-login"),
    ]
}

fn dns() -> WeightedMessages {
    const EDNS: [u8; 11] = [0, 0, 41, 0x04, 0xd0, 0, 0, 0, 0, 0, 0];
    // Both name the question's name. The second, of class ANY, deletes its addresses.
    const ADDRESS: [u8; 16] = [0xc0, 12, 0, 1, 0, 1, 0, 0, 1, 44, 0, 4, 192, 0, 2, 80];
    const DELETE: [u8; 12] = [0xc0, 12, 0, 1, 0, 255, 0, 0, 0, 0, 0, 0];
    let message = |flags: usize, name: &str, kind: usize, counts: [usize; 3], records: &[u8]| {
        let header = [0x4d2, flags, 1, counts[0], counts[1], counts[2]].map(be16).concat();
        let name: Vec<u8> =
            name.split('.').flat_map(|label| [&[label.len() as u8], label.as_bytes()].concat()).collect();
        [&header[..], &name, &be16(kind), &be16(1), records].concat()
    };
    vec![
        (1, message(0x2400, "example.com.", 6, [0; 3], &[]), "urgent"),
        (25, message(0x0100, "www.example.com.", 1, [0; 3], &[]), "query"),
        (30, message(0x0120, "images.eu-west.cdn.example.net.", 1, [0, 0, 1], &EDNS), "query"),
        (25, message(0x0100, "api.example.org.", 28, [0, 0, 1], &EDNS), "query"),
        (10, message(0x0100, "login.example.com.", 65, [0; 3], &[]), "query"),
        (5, message(0x0000, "41.2.0.192.in-addr.arpa.", 12, [0, 0, 1], &EDNS), "query"),
        (1, message(0x2800, "example.com.", 6, [0, 1, 0], &DELETE), "update"),
        (1, message(0x0100, "example.com.", 255, [0, 0, 1], &EDNS), "any"),
        (3, message(0x8180, "pool.example.org.", 1, [24, 0, 0], &ADDRESS.repeat(24)), "junk"),
    ]
}

/// The header that GTPv2-C and PFCP share. `priority` is the Message Priority, where `flags` says that there is one.
fn mobile(flags: u8, kind: u8, session: &[u8], priority: u8, elements: &[u8]) -> Vec<u8> {
    [&[flags, kind][..], &be16(session.len() + 4 + elements.len()), session, &[0, 4, 0xd2, priority << 4], elements]
        .concat()
}

fn gtpv2c() -> WeightedMessages {
    let element = |kind: u8, value: &[u8]| [&[kind][..], &be16(value.len()), &[0], value].concat();
    let bearer_id = element(73, &[5]);
    let tunnel = element(87, &[0x8a, 0, 0, 4, 0x9c, 192, 0, 2, 41]);
    let location = element(86, &[0x18, 0x00, 0xf1, 0x10, 0, 1, 0x00, 0xf1, 0x10, 0, 0, 1, 1]);
    let create = [
        element(1, &[0x00, 0x01, 0x01, 0, 0, 0, 0x81, 0xf0]),
        element(76, &[0x51, 0x55, 0x05, 0x10, 0x08, 0xf1]),
        element(75, &[0x53, 0x10, 0x32, 0x54, 0x76, 0x98, 0x10, 0x10]),
        location.clone(),
        element(83, &[0x00, 0xf1, 0x10]),
        element(82, &[6]),
        tunnel.clone(),
        element(71, b"\x08internet\x06mnc001\x06mcc001\x04gprs"),
        element(128, &[0]),
        element(99, &[1]),
        element(79, &[1, 0, 0, 0, 0]),
        element(72, &[0, 1, 0x86, 0xa0, 0, 4, 0x93, 0xe0]),
        element(93, &[bearer_id.clone(), element(80, &[&[0x64, 9][..], &[0; 20]].concat())].concat()),
    ]
    .concat();
    let modify = [location.clone(), element(93, &[bearer_id.clone(), tunnel].concat())].concat();
    let session = |kind, elements: &[u8]| mobile(0x48, kind, &[0, 0, 4, 0x9c], 0, elements);
    vec![
        (1, mobile(0x40, 1, &[], 0, &element(3, &[7])), "urgent"),
        (1, mobile(0x4c, 32, &[0; 4], 1, &create), "urgent"),
        (38, session(34, &modify), "session"),
        (30, session(170, &[]), "session"),
        (10, session(177, &element(2, &[16, 0])), "session"),
        (10, session(36, &[bearer_id, location].concat()), "session"),
        (8, mobile(0x48, 32, &[0; 4], 0, &create), "new"),
        (2, mobile(0x4c, 32, &[0; 4], 12, &create), "new"),
    ]
}

fn pfcp() -> WeightedMessages {
    let element = |kind: usize, value: &[u8]| [&be16(kind)[..], &be16(value.len()), value].concat();
    let group = |kind: usize, members: &[Vec<u8>]| element(kind, &members.concat());
    let node = element(60, &[0, 192, 0, 2, 41]);
    let started = element(96, &[0xed, 0x4e, 0xa7, 0x00]);
    let forwarding = |id: u8, outer: usize, inner: usize| {
        let tunnel = element(84, &[1, 0, 0, 0, 4, 0x9c, 192, 0, 2, 42]);
        group(outer, &[element(108, &[0, 0, 0, id]), element(44, &[2, 0]), group(inner, &[element(42, &[0]), tunnel])])
    };
    let rules = |id: u8| {
        let packets = [element(20, &[id & 1]), element(22, b"\x08internet"), element(93, &[2, 198, 51, 100, 23])];
        let detection =
            [element(56, &[0, id]), element(29, &[0, 0, 0, 255]), group(2, &packets), element(108, &[0, 0, 0, id])];
        [group(1, &detection), forwarding(id, 3, 4)].concat()
    };
    let own_id = element(57, &[2, 0, 0, 0, 0, 0, 0, 4, 0x9c, 192, 0, 2, 41]);
    let establish = [node.clone(), own_id, rules(1), rules(2), rules(3), rules(4), element(113, &[1])].concat();
    let session = |kind, elements: &[u8]| mobile(0x21, kind, &0x49c_u64.to_be_bytes(), 0, elements);
    vec![
        (1, mobile(0x20, 1, &[], 0, &started), "urgent"),
        (1, mobile(0x23, 50, &[0; 8], 1, &establish), "urgent"),
        (1, mobile(0x20, 5, &[], 0, &[node, started].concat()), "new"),
        (57, session(52, &forwarding(2, 10, 11)), "session"),
        (16, session(57, &element(19, &[1])), "session"),
        (12, session(54, &[]), "session"),
        (10, mobile(0x21, 50, &[0; 8], 0, &establish), "new"),
        (2, mobile(0x23, 50, &[0; 8], 12, &establish), "new"),
    ]
}

fn coap() -> WeightedMessages {
    const READINGS: &[u8] =
        b"\xff[{\"bn\":\"urn:dev:mac:02000000049c:\",\"n\":\"temperature\",\"u\":\"Cel\",\"v\":21.5},\
        {\"n\":\"battery\",\"u\":\"%EL\",\"v\":87}]";
    // Uri-Path or Observe, then the Content-Format of SenML in JSON.
    let path = b"\xb7sensors\x041180\x11\x6e";
    let observed = b"\x62\x04\xd2\x61\x6e";
    let message = |kind: u8, code: u8, options: &[u8], payload: &[u8]| {
        [&[0x44 | kind << 4, code, 4, 0xd2, 0x5c, 0x1e, 0x09, 0xd2], options, payload].concat()
    };
    vec![
        (2, vec![0x40, 0, 4, 0xd2], "heartbeat"),
        (6, vec![0x60, 0, 4, 0xd2], "exchange"),
        (6, message(2, 0x45, b"\xc1\x6e", READINGS), "exchange"),
        (4, message(0, 0x45, observed, READINGS), "exchange"),
        (16, message(1, 0x45, observed, READINGS), "exchange"),
        (10, message(0, 1, b"\xb6config", &[]), "confirmable"),
        (26, message(0, 2, path, READINGS), "confirmable"),
        (30, message(1, 2, path, READINGS), "non-confirmable"),
    ]
}
