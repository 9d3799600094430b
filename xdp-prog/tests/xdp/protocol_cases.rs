//! What each protocol condition means: messages that meet it, and well-formed, malformed and cut ones that do not.

pub struct Cases {
    pub condition: &'static str,
    pub meet: Vec<Vec<u8>>,
    pub miss: Vec<Vec<u8>>,
}

macro_rules! cases {
    ($condition:expr, [$($meet:expr),* $(,)?], [$($miss:expr),* $(,)?]) => {
        Cases { condition: $condition, meet: vec![$(Vec::from($meet)),*], miss: vec![$(Vec::from($miss)),*] }
    };
}

/// By preset.
pub fn of(preset: &str) -> Vec<Cases> {
    match preset {
        "syslog" => syslog(),
        "sip" => sip(),
        "radius" => radius(),
        "dns" => dns(),
        "snmp" => snmp(),
        "dhcp" => dhcp(),
        "flow" => flow(),
        _ => Vec::new(),
    }
}

fn cut(mut bytes: Vec<u8>, by: usize) -> Vec<u8> {
    bytes.truncate(bytes.len() - by);
    bytes
}

fn with(mut bytes: Vec<u8>, at: usize, byte: u8) -> Vec<u8> {
    bytes[at] = byte;
    bytes
}

fn syslog() -> Vec<Cases> {
    let behind = |blanks: usize| format!("{:blanks$}<10>", "");
    vec![
        cases!(
            "syslog_severity = '0..=3'",
            ["<0>", "<3>x", "<10>x", "<010>x", "<187>", "\u{feff}<10>x", " <10>x", "\u{feff}  <10>", behind(16)],
            ["", "<", "<>", "<4>x", "<10", "<192>", "<2048>", "<0010>", "<1 minute", "<-1>", "18 <10>", behind(17)]
        ),
        cases!(
            "syslog_severity = 'notice'",
            ["<5>", "<189>x", "", "text", "<192>", "<1:>", "\u{feff}"],
            ["<6>", "<191>"]
        ),
    ]
}

fn sip() -> Vec<Cases> {
    let invite = |rest: &str| format!("INVITE sip:b@example.org SIP/2.0\r\nVia: SIP/2.0/UDP a\r\n{rest}");
    let to = |uri: &str| format!("INVITE {uri} SIP/2.0\r\nTo: <sip:112@example.org>\r\n\r\n");
    let on_line = |line: usize| invite(&format!("{}To: b;tag=1\r\n\r\n", "X:\r\n".repeat(line - 3)));
    vec![
        cases!(
            "sip_header = 'To', contains = ';tag='",
            [
                invite("To: <sip:b@example.org>;tag=1\r\n\r\n"),
                invite("TO \t :b;tag=1\r\n\r\n"),
                invite("t: b;tag=1\r\n\r\n"),
                invite("T:b;tag=1\r\n"),
                invite("To: b\r\n \r\n\t;tag=1\r\n\r\n"),
                invite("To: a\r\nTo: b;tag=1\r\n\r\n"),
                invite("To: b;tag=1\r\n\r\n").replace('\r', ""),
                "SIP/2.0 200 OK\r\nTo: b;tag=1\r\n\r\n",
                on_line(256),
            ],
            [
                invite("To: b\r\nFrom: a;tag=1\r\n\r\n"),
                invite("To: b\r\nFrom: a\r\n ;tag=1\r\n\r\n"),
                invite("To: b;TAG=1\r\n\r\n"),
                invite("Reply-To: b;tag=1\r\nToken: b;tag=1\r\ntt: b;tag=1\r\n\r\n"),
                invite("Subject: a\r\n To: b;tag=1\r\n\r\n"),
                invite("To b;tag=1\r\n\r\n"),
                invite("\r\nTo: b;tag=1\r\n\r\n"),
                invite("\nTo: b;tag=1\r\n\r\n"),
                invite("To: b\r\n\r\n ;tag=1\r\n"),
                invite("To: b;tag=1"),
                "M-SEARCH * HTTP/1.1\r\nTo: b;tag=1\r\n\r\n",
                "To: b;tag=1 SIP/2.0\r\n\r\n",
                on_line(257),
            ]
        ),
        cases!(
            "sip_header = 'f', contains = 'ANN', ignore_case = true",
            [invite("From: Ann\r\n\r\n"), invite("f:ann\n")],
            [invite("To: ann\r\nFrom: an\r\n n\r\n\r\n")]
        ),
        cases!(
            "sip_header = 'Resource-Priority'",
            [invite("resource-priority:\r\n\r\n")],
            [invite("Accept-Resource-Priority: a\r\nr: a\r\n\r\n"), invite("Resource-Priority"), ""]
        ),
        cases!(
            "sip_user = '112'",
            [
                to("sip:112@example.org"),
                to("SIPS:112@example.org"),
                to("sip:112:secret@example.org"),
                to("sip:112;phone-context=example.org@example.org;user=phone"),
                to("tel:112"),
                to("Tel:112;phone-context=+49"),
            ],
            [
                to("sip:1120@example.org"),
                to("sip:0112@example.org"),
                to("sip:112"),
                to("sip:112:5060;transport=udp"),
                to("sip:b@112"),
                to("tel:11"),
                to("http:112@example.org"),
                "INVITE tel:112",
                "INVITE tel:112 SIP/2.0",
                "SIP/2.0 200 tel:112\r\n\r\n",
            ]
        ),
        cases!("sip_user = '+4930123456789'", [to("tel:+4930123456789")], [to("tel:+4930123456780")]),
    ]
}

fn radius() -> Vec<Cases> {
    let message = |attributes: &[&[u8]]| {
        let attributes = attributes.concat();
        [&[4, 7][..], &(20 + attributes.len() as u16).to_be_bytes(), &[40; 16], &attributes].concat()
    };
    let interim: &[u8] = &[40, 6, 0, 0, 0, 3];
    let user: &[u8] = b"\x01\x0eann@Corp.org";
    vec![
        cases!(
            "radius_attribute = 40, u32 = 3",
            [
                message(&[interim]),
                message(&[user, &[40, 6, 0, 0, 0, 1], interim, user]),
                [message(&[interim]), vec![0; 9]].concat(),
                message(&[&[5, 2].repeat(255), interim]),
            ],
            [
                message(&[]),
                message(&[&[40, 6, 0, 0, 0, 2]]),
                message(&[&[40, 7, 0, 0, 0, 3, 0]]),
                message(&[&[26, 8], interim]),
                message(&[&[1, 0], interim]),
                message(&[interim, &[1, 1]]),
                message(&[interim, &[1]]),
                cut(message(&[interim, user]), 1),
                [message(&[user]), interim.into()].concat(),
                with(message(&[interim]), 3, 19),
                message(&[&[5, 2].repeat(256), interim]),
            ]
        ),
        cases!("radius_attribute = 'State'", [message(&[user, &[24, 2]])], [message(&[user]), ""]),
        cases!(
            "radius_attribute = 'user-name', contains = '@corp.org', ignore_case = true",
            [message(&[interim, user])],
            [message(&[b"\x01\x05ann\x20\x0b@corp.org"]), message(&[b"\x01\x0a@corp.org\x02"])]
        ),
    ]
}

fn dns() -> Vec<Cases> {
    let header = [0, 1, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0];
    let query = |name: &[u8], kind: u8| [&header[..], name, &[0, 0, kind, 0, 1]].concat();
    let victim = b"\x06victim\x07example";
    let under = |labels: &[u8]| query(&[labels, victim].concat(), 1);
    let padded = |len: usize| [&b"\x01a".repeat(100)[..], &[len as u8 - 216], &vec![b'a'; len - 216]].concat();
    vec![
        cases!(
            "dns_type = 'ANY'",
            [query(victim, 255), query(b"", 255), [query(victim, 255), vec![0; 11]].concat()],
            [
                query(victim, 1),
                query(b"\x04\x00\x00\xff\x00", 1),
                cut(query(victim, 255), 1),
                with(query(victim, 255), 5, 0),
                [&header[..], &[0xc0, 12, 0, 255, 0, 1], &[0; 200]].concat(),
                query(&[64; 65], 255),
            ]
        ),
        cases!(
            "dns_zone = 'victim.example'",
            [under(b""), under(b"\x01a\x02bc"), query(b"\x01a\x06VicTIM\x07EXAMPLE", 28), under(&padded(254))],
            [
                query(b"\x07example", 1),
                query(b"\x09notvictim\x07example", 1),
                query(b"\x06victim\x07example\x03org", 1),
                query(b"\x08a\x06victim\x07example", 1),
                query(b"\x0evictim.example", 1),
                [&header[..], b"\x01a\xc0\x0c", victim, &[0, 0, 1, 0, 1]].concat(),
                cut(under(b""), 2),
                under(&padded(255)),
            ]
        ),
        cases!("dns_zone = '.'", [query(b"", 2), under(b"")], [header]),
        cases!("contains_hex = '00 00ff 0001', within = 64", [query(victim, 255)], [query(victim, 1)]),
    ]
}

fn snmp() -> Vec<Cases> {
    let mut mix = crate::messages::mix("snmp");
    mix.dedup();
    let [cold, down, up, down_v1, down_v3, inform, own, own_v1, encrypted, failure] =
        std::array::from_fn(|at| &mix[at].0[..]);
    let four_digits = [&[0x30, 0x84, 0, 0, 0], &down_v1[1..]].concat();
    vec![
        cases!(
            "snmp_trap = 'linkDown'",
            [down, down_v1, down_v3, four_digits],
            [
                cold,
                up,
                own,
                own_v1,
                encrypted,
                cut(down.into(), 1),
                with(down.into(), 1, 0x80),
                with(down_v1.into(), 4, 2)
            ]
        ),
        cases!("snmp_trap = 'enterpriseSpecific'", [own, own_v1, inform], [failure, encrypted, ""]),
        cases!("snmp_pdu = 'inform'", [inform], [own, own_v1, encrypted]),
        cases!("snmp_pdu = 'trap'", [own_v1], [own]),
    ]
}

fn dhcp() -> Vec<Cases> {
    let v4 = |options: &[u8]| [&[1; 236][..], &[99, 130, 83, 99], options].concat();
    let option = |code: u8, value: &[u8]| [&[0, code, 0, value.len() as u8], value].concat();
    let client = |kind: u8| [&[kind, 1, 2, 3][..], &option(1, &[5; 10]), &option(8, &[0, 0])].concat();
    let relayed = |inner: &[u8]| [&[12; 34][..], &option(18, b"port"), &option(9, inner), &option(37, b"id")].concat();
    vec![
        cases!(
            "dhcp_type = 'request'",
            [v4(&[53, 1, 3]), v4(&[0, 0, 12, 3, 53, 1, 1, 53, 1, 3, 255])],
            [
                v4(&[53, 1, 1, 53, 1, 3]),
                v4(&[12, 3, 53, 1, 3, 255]),
                v4(&[255, 0, 53, 1, 3]),
                v4(&[53, 0, 3]),
                v4(&[53, 1]),
                with(v4(&[53, 1, 3]), 236, 0),
                v4(&[&[0; 256][..], &[53, 1, 3]].concat()),
                client(3),
            ]
        ),
        cases!(
            "dhcpv6_type = 'renew'",
            [client(5), relayed(&client(5)), relayed(&relayed(&client(5)))],
            [
                client(1),
                relayed(&client(1)),
                relayed(&[5]),
                relayed(&[]),
                cut(client(5), 1),
                [5, 1, 2, 3],
                v4(&[53, 1, 5])
            ]
        ),
        cases!("dhcpv6_type = 'solicit'", [relayed(&client(1))], [relayed(&client(3))]),
        cases!("dhcpv6_type = 'request'", [relayed(&client(3))], [relayed(&client(8))]),
    ]
}

fn flow() -> Vec<Cases> {
    let v9 = |sets: &[u8]| [&[0, 9][..], &[0; 18], sets].concat();
    let ipfix = |sets: &[u8]| [&[0, 10, 0, 16 + sets.len() as u8][..], &[0; 12], sets].concat();
    vec![cases!(
        "flow_template = true",
        [
            v9(&[0, 0, 0, 4]),
            v9(&[1, 0, 0, 6, 0, 0, 0, 1, 0, 4]),
            ipfix(&[0, 2, 0, 4]),
            ipfix(&[1, 0, 0, 4, 0, 3, 0, 4])
        ],
        [
            v9(&[1, 0, 0, 8, 0, 0, 0, 4]),
            v9(&[1, 0, 0, 4, 0, 0, 0, 0]),
            v9(&[1, 0, 0, 0, 0, 0, 0, 4]),
            v9(&[0, 0, 0, 5]),
            v9(&[0, 2, 0, 4]),
            ipfix(&[0, 0, 0, 4]),
            with(ipfix(&[0, 2, 0, 4]), 3, 21),
            with(v9(&[0, 0, 0, 4]), 1, 5),
        ]
    )]
}
