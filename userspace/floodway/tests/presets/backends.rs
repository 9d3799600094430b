//! Which priorities and rules each backend gets, and what is refused.

use crate::offline::{BACKEND, Replayed, pcap, replay, request, spaced, udp};
use anyhow::Result;
use floodway::Config;
use std::time::Duration;

const TERMINALS: &str = "[terminals]\ninterface = 'eth1'\n";
const TOP_LEVEL: &str = "[[priority]]\nname = 'urgent'\n[[priority]]\nname = 'bulk'\n\
    [[rule]]\nname = 'alarm'\npriority = 'urgent'\nmatch = [{ offset = 0, text = 'ALARM' }]\n";

fn preset(name: &str, rest: &str) -> String {
    format!("[[backend]]\npreset = '{name}'\nlocal = true\n{rest}\n")
}

fn plain(port: u16, rest: &str) -> String {
    format!("[[backend]]\nname = 'b{port}'\nudp_ports = [{port}]\nlocal = true\n{rest}\n")
}

fn rule(action: &str, condition: &str) -> String {
    format!("[[backend.rule]]\nname = 'own'\n{action}\nmatch = [{{ {condition} }}]\n")
}

fn priorities(names: &[&str]) -> String {
    names.iter().map(|name| format!("[[backend.priority]]\nname = '{name}'\n")).collect()
}

fn replayed(tables: &[String], frames: Vec<Vec<u8>>) -> Result<Replayed> {
    replay(&(TERMINALS.to_owned() + &tables.concat()), &pcap(&spaced(Duration::ZERO, frames)))
}

#[test]
fn each_backend_ranks_by_its_own_rules_or_else_by_the_top_level_ones() -> Result<()> {
    let quiet = rule("priority = 'urgent'", "offset = 0, text = 'quiet'");
    let tables = [
        TOP_LEVEL.into(),
        plain(1, ""),
        plain(2, &quiet),
        plain(3, &priorities(&["first", "urgent", "last"])),
        plain(4, &("default_priority = 'a'\nrule = []\n".to_owned() + &priorities(&["a", "b"]))),
        preset("syslog", &rule("priority = 'debug'", "contains = 'ALARM'")),
        preset(
            "flow",
            &("name = 'v9'\nudp_ports = [5]\n".to_owned() + &priorities(&["records", "templates", "spare"])),
        ),
    ];
    let to_each = |payload: &str| [1, 2, 3, 4, 514, 5].map(|port| request(port, payload));
    let frames = ["ALARM", "quiet", "quiet", "<9>ALARM", "<9>"].into_iter().flat_map(to_each).collect();
    let expected = [
        "b1 urgent=1 bulk=4",
        "b2 urgent=2 bulk=3",
        "b3 first=0 urgent=1 last=4",
        "b4 a=5 b=0",
        "syslog critical=1 warning=0 notice=2 info=0 debug=2",
        "v9 records=5 templates=0 spare=0",
    ];
    assert_eq!(replayed(&tables, frames)?.account.delivered_by_name(), expected);
    Ok(())
}

#[test]
fn a_rule_that_drops_counts_its_messages_as_blocked_in_both_directions() -> Result<()> {
    let tables = [preset("dns", "rate = '1000/s'"), preset("sip", &rule("action = 'drop'", "from = '192.0.2.64/26'"))];
    let bye = |from: [u8; 4], to: [u8; 4], ports: [u16; 2]| udp((from, ports[0]), (to, ports[1]), b"BYE ");
    let [lab, office] = [[192, 0, 2, 70], [192, 0, 2, 1]];
    let long = udp((lab, 9), (BACKEND, 5060), &[b'x'; 4000]);
    let requests = [lab, office, lab, lab, office, office, lab].map(|from| bye(from, BACKEND, [9, 5060]));
    let others = [long, bye(BACKEND, lab, [5060, 9]), bye(lab, BACKEND, [9, 53])];
    let replayed = replayed(&tables, [&requests[..], &others].concat())?;
    let background = replayed.account.priority(1, "background");
    let blocked = ["receive", "transmit"].map(|direction| background[direction]["dropped"]["blocked"].as_u64());
    assert_eq!((blocked, replayed.delivered.len()), ([Some(5), Some(1)], 4));
    let own = replayed.account.0["rules"].as_array().unwrap().iter().find(|rule| rule["name"] == "own").unwrap();
    assert!(own["drops"] == true && own["hits"] == 6 && own["backends"][0] == "sip", "{own}");
    Ok(())
}

#[test]
fn one_zone_rule_saves_good_queries_from_a_flood_of_random_subdomains() -> Result<()> {
    let query = |name: &str| {
        let labels = name.split('.').flat_map(|label| [&[label.len() as u8], label.as_bytes()].concat());
        request(53, [&[0, 1, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0][..], &Vec::from_iter(labels), &[0, 1, 0, 1]].concat())
    };
    let name = |at: u32| if at.is_multiple_of(53) { "good.example.".into() } else { format!("r{at}.Victim.example.") };
    let capture = pcap(&spaced(Duration::from_micros(200), (0..200 * 53).map(|at| query(&name(at)))));
    let good = |rules: &str| -> Result<usize> {
        let config = TERMINALS.to_owned() + &preset("dns", "rate = '500/s'") + rules;
        Ok(replay(&config, &capture)?.delivered.iter().filter(|(_, frame)| *frame == query(&name(0))).count())
    };
    assert!(good("")? < 50);
    assert_eq!(good(&rule("priority = 'junk'", "dns_zone = 'victim.example'"))?, 200);
    Ok(())
}

#[test]
fn the_top_level_default_goes_with_the_top_level_priorities() -> Result<()> {
    let backends = plain(1, "") + &plain(2, &priorities(&["urgent", "last"]));
    let config = Config::parse(&format!("default_priority = 'urgent'\n{TERMINALS}{TOP_LEVEL}{backends}"))?;
    assert_eq!([0, 1].map(|backend| config.rules.of(backend).default_priority()), [0, 1]);
    Ok(())
}

#[test]
fn the_port_of_listen_wins_over_the_only_backends_preset() -> Result<()> {
    for (port, expected) in [(5514, vec![5514]), (1812, vec![1812, 1813])] {
        let text =
            format!("terminals.listen = '127.0.0.1:{port}'\nbackend = [{{ preset = 'RADIUS', handler = true }}]");
        assert_eq!(Config::parse(&text)?.settings.backends[0].ports, expected);
    }
    Ok(())
}

#[test]
fn mistakes_are_refused_with_their_remedy() {
    let with_condition = |condition: &str| preset("sip", &rule("action = 'drop'", condition));
    let (priorities_only, rules_only) = TOP_LEVEL.split_at(TOP_LEVEL.find("[[rule]]").unwrap());
    let cases = [
        (preset("smtp", ""), 4, "use one of syslog, sip"),
        (preset("sip", "") + &preset("sip", ""), 8, "an earlier backend has this name"),
        (preset("sip", rules_only), 6, "write [[backend.rule]] below a backend"),
        (preset("sip", priorities_only), 6, "write [[backend.priority]] below a backend"),
        (preset("sip", &priorities(&["urgent"])), 3, "the preset's rule \"response\" gives the priority \"dialog\""),
        (plain(1, &priorities(&["a"])) + rules_only, 3, "or `rule = []`"),
        (plain(1, ""), 3, "a `preset` or a [[backend.priority]]"),
        ("[[backend]]\nlocal = true".into(), 3, "a `preset`, like \"syslog\", or a `name`"),
        (preset("sip", "default_priority = 'bulk'"), 6, "no priority named \"bulk\""),
        (preset("sip", &rule("priority = 'drop'", "port = 1")), 8, "write `action = \"drop\"`"),
        (preset("sip", &rule("action = 'deny'", "port = 1")), 8, "expected `drop`"),
        (preset("sip", &rule("action = 'drop'\npriority = 'call'", "port = 1")), 6, "either a `priority` or"),
        (with_condition("dns_type = 'ALL'"), 9, "nor one of A, NS"),
        (with_condition("dns_zone = '*.victim.example'"), 9, "write \"victim.example\""),
        (with_condition("dns_zone = 'bücher.example'"), 9, "xn--"),
        (with_condition("dns_zone = 'a..example'"), 9, "not a domain name"),
        (with_condition("dns_type = 'ANY'"), 9, "is for dns, but its backend has the preset sip"),
        (with_condition("flow_template = false"), 9, "not = true"),
        (with_condition("dhcpv6_type = 12"), 9, "never meets"),
        (with_condition("sip_header = 'To', text = 'a'"), 9, "tested with `contains`"),
        (with_condition("syslog_severity = 8"), 9, "from 0 to 7"),
        (with_condition("radius_attribute = 1, text = 'ann'"), 9, "`u32`, `contains` or `contains_hex`"),
        (with_condition("sip_header = 'Priority: emergency'"), 9, "under `contains`"),
        (with_condition("sip_header = 'To', within = 9"), 9, "`within` does not go with"),
        (with_condition("sip_user = 'tel:112'"), 9, "only the user or the number"),
        (with_condition("sip_user = 112"), 9, "put it in quotes"),
        (with_condition("contains_hex = '00', ignore_case = true"), 9, "`ignore_case` does not go with"),
    ];
    for (tables, line, cause) in cases {
        let message = Config::parse(&(TERMINALS.to_owned() + &tables)).map(drop).expect_err(cause).to_string();
        assert!(message.starts_with(&format!("config:{line}:")) && message.contains(cause), "{message}");
    }
}

#[test]
fn spellings_of_a_protocols_value_mean_the_same_and_are_kept() -> Result<()> {
    let groups: [&[&str]; 6] = [
        &["dns_type = 255", "dns_type = \"ANY\"", "dns_type = \"any\"", "dns_type = \"TYPE255\"", "dns_type = 0xff"],
        &["dns_zone = \"a.example\"", "dns_zone = \" a.example. \""],
        &["syslog_severity = \"0..=3\"", "syslog_severity = \"0-3\"", "syslog_severity = \"emerg..=Error\""],
        &["radius_attribute = 40, u32 = 3", "u32 = 3, radius_attribute = \"acct_status_type\""],
        &["sip_header = \"To\", contains = \";\"", "sip_header = \"To:\", contains_hex = \"3b\""],
        &["dhcpv6_type = 11", "dhcpv6_type = \"INFORMATION-REQUEST\""],
    ];
    for spellings in groups {
        let parse = |text: &&str| {
            Config::parse(&(TERMINALS.to_owned() + &plain(1, &priorities(&["p"])) + &rule("action = 'drop'", text)))
        };
        let configs = spellings.iter().map(parse).collect::<Result<Vec<_>, _>>()?;
        for (config, spelling) in configs.iter().zip(spellings) {
            assert_eq!(config.rules.of(0).list(), configs[0].rules.of(0).list(), "{spelling}");
            assert_eq!(config.rules.of(0).written(0).conditions, [format!("{{ {spelling} }}")]);
        }
    }
    Ok(())
}
