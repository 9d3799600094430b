//! The conditions that read a protocol, in XDP and in the workers: on known cases, and on mutated real messages.

use crate::fragmenter::Fragmenter;
use crate::naive::{action, datagram_near, holds};
use crate::protocol_cases::{self, Cases};
use crate::rig::{Fate, PORTS, Rig, settings};
use crate::rules::{compare, worker};
use crate::wire::{Datagram, address, pick};
use fastrand::Rng;
use floodway::Config;
use floodway_engine::Direction::Receive;
use floodway_engine::rules::{Action, Condition, Key, MAX_RULES, Rule, Table};
use floodway_engine::{MAX_MESSAGE, Packet};
use pcap_file::pcap::PcapReader;

const PROTOCOLS: [&str; 7] = ["syslog", "sip", "radius", "dns", "snmp", "dhcp", "flow"];
/// What a frame holds behind the longest headers that tests give it.
const LONGEST_PAYLOAD: usize = MAX_MESSAGE - 250;

fn parse(condition: &str) -> Condition {
    let builder = Config::builder().interface("a", ["any"]).handler("b").udp_ports([1]).priority("p");
    builder.rule("r", "p", [condition]).build().unwrap().rules.of(0).list()[0].conditions[0].clone()
}

/// The payloads in a protocol's real captures, if `FLOODWAY_CAPTURES` names their folder.
fn captured(preset: &str) -> Vec<Vec<u8>> {
    let Some(folder) = std::env::var_os("FLOODWAY_CAPTURES") else { return Vec::new() };
    let mut payloads = Vec::new();
    for entry in std::fs::read_dir(folder).unwrap().map(Result::unwrap) {
        let name = entry.file_name().to_string_lossy().into_owned();
        if name.contains(preset) && name.ends_with(".pcap") {
            let mut reader = PcapReader::new(std::fs::File::open(entry.path()).unwrap()).unwrap();
            while let Some(frame) = reader.next_raw_packet() {
                payloads.extend(Datagram::read(&frame.unwrap().data).map(|datagram| datagram.payload));
            }
        }
    }
    payloads.sort();
    payloads
}

/// Messages of a preset's protocol, in groups that each deserve as much attention.
pub fn samples_of(preset: &str) -> Vec<Vec<Vec<u8>>> {
    let mut groups = vec![captured(preset), crate::messages::mix(preset).into_iter().map(|(it, _)| it).collect()];
    groups.extend(protocol_cases::of(preset).into_iter().flat_map(|cases| [cases.meet, cases.miss]));
    for group in &mut groups {
        group.dedup();
        group.retain(|payload| payload.len() <= LONGEST_PAYLOAD);
    }
    groups.into_iter().filter(|group| !group.is_empty()).collect()
}

pub fn carrying(random: &mut Rng, samples: &[Vec<Vec<u8>>]) -> Datagram {
    let group = &samples[random.usize(..samples.len())];
    Datagram { payload: pick(random, group), ..Datagram::random(random, &PORTS) }
}

fn check_cases(rig: &mut Rig) {
    let random = &mut Rng::with_seed(1);
    for Cases { condition, meet, miss } in PROTOCOLS.into_iter().flat_map(protocol_cases::of) {
        let rules = [Rule { name: String::new(), action: Action::Rank(1), conditions: vec![parse(condition)] }];
        rig.program.set_tables(&Table::new(&rules, 0).into()).unwrap();
        for (payloads, is_met) in [(meet, true), (miss, false)] {
            for payload in payloads {
                let shown = format!("{condition}: {}", payload.escape_ascii());
                let addresses = [address(random, condition.starts_with("dhcpv6")); 2];
                let datagram = Datagram { addresses, payload, ..Datagram::random(random, &PORTS) };
                assert_eq!(holds(&rules[0], &datagram, Receive), is_met, "{shown}");
                let fate = rig.run(&datagram.frame(random).0, Receive);
                assert_eq!(fate, Fate::Shed { backend: 0, priority: is_met.into() }, "{shown}");
            }
        }
    }
}

/// Rules of one or two of a protocol's conditions, or now and then of another protocol's.
fn random_rules(random: &mut Rng, own: &[Condition], all: &[Condition]) -> Vec<Rule> {
    let any_payload = Condition { key: Key::Number { offset: 0, width: 1, mask: 0, range: 0..=0 }, not: false };
    let mut rules = Vec::new();
    for number in 0..pick(random, &[1, 1, 2, 3, 12]) {
        let mut conditions = Vec::new();
        for _ in 0..pick(random, &[1, 1, 2]) {
            let from = if random.u8(..8) == 0 { all } else { own };
            conditions.push(Condition { not: random.u8(..8) == 0, ..pick(random, from) });
        }
        // Beside a plain key, a parsed field is checked instead of looked up.
        conditions.extend(random.bool().then(|| any_payload.clone()));
        rules.push(Rule { name: number.to_string(), action: action(random), conditions });
    }
    rules
}

/// A first fragment is ranked as its whole datagram would be, or not at all. Says whether it was ranked.
fn check_first_fragment(random: &mut Rng, rig: &mut Rig, rules: &[Rule], datagram: &Datagram) -> bool {
    let whole = datagram.frame(random).0;
    let fragmenter = Fragmenter::new(&whole, 0);
    let first = fragmenter.fragment(0..random.usize(..=fragmenter.data_len()), false);
    let action = rules.iter().find(|rule| holds(rule, datagram, Receive)).map_or(Action::Rank(40), |it| it.action);
    let fate = rig.run(&first, Receive);
    let is_ranked = fate != Fate::NoRoom && Packet::parse_start(&first).is_ok();
    assert!(!is_ranked || fate == Fate::of(0, action), "{fate:?} by {rules:?} for {first:02x?} of {datagram:?}");
    is_ranked
}

fn check_mutations(rig: &mut Rig, tables: u64, frames: usize) {
    let conditions = PROTOCOLS.map(|it| Vec::from_iter(protocol_cases::of(it).iter().map(|it| parse(it.condition))));
    let all = conditions.concat();
    let mut worker = worker();
    for (protocol, own) in PROTOCOLS.into_iter().zip(&conditions) {
        let samples = samples_of(protocol);
        let [mut matched, mut unmatched, mut ranked_fragments] = [0; 3];
        for seed in 0..tables {
            let random = &mut Rng::with_seed(seed);
            let rules = random_rules(random, own, &all);
            let datagrams = Vec::from_iter((0..frames / 4).map(|_| carrying(random, &samples)));
            let (xdp_rules, wins) =
                compare(random, (&mut worker, Some(rig)), (&rules, 40), (&datagrams, &PORTS), frames);
            matched += wins[..rules.len()].iter().sum::<u64>();
            unmatched += wins[rules.len()];
            for datagram in datagrams.iter().filter(|_| xdp_rules == rules.len()) {
                let datagram = datagram_near(random, datagram, &PORTS);
                ranked_fragments += u64::from(check_first_fragment(random, rig, &rules, &datagram));
            }
        }
        let least = tables * frames as u64 / 100;
        assert!(
            matched.min(unmatched).min(ranked_fragments) > least,
            "{protocol}: {matched} {unmatched} {ranked_fragments}"
        );
    }
}

#[test]
fn each_condition_is_met_by_the_right_messages_only() {
    check_cases(&mut Rig::new(&settings(64)));
}

#[test]
fn mutated_messages_rank_alike_everywhere() {
    check_mutations(&mut Rig::new(&settings(64)), 40, 400);
}

#[test]
#[ignore = "needs a guest: run scripts/vm"]
fn an_older_kernel_reads_the_protocols_alike() {
    let mut rig = Rig::new(&settings(64));
    check_cases(&mut rig);
    check_mutations(&mut rig, 8, 120);
}

#[test]
fn thousands_of_zones_or_numbers_are_all_known_to_xdp() {
    let mut rig = Rig::new(&settings(64));
    let random = &mut Rng::with_seed(1);
    let zone = |number: usize| {
        let label = format!("z{number:04}");
        let query = [b"\0\0\0\0\0\x01\0\0\0\0\0\0\x03www\x05", label.as_bytes(), b"\x03org\0\0\x01\0\x01"].concat();
        (Key::DnsZone(vec![label.into(), "org".into()]), query)
    };
    let user =
        |number: usize| (Key::SipUser(number.to_string().into()), format!("INVITE tel:{number} SIP/2.0\r\n").into());
    for kind in [zone, user] {
        let (keys, payloads): (Vec<Key>, Vec<Vec<u8>>) = (0..MAX_RULES).map(kind).unzip();
        let first_byte = Key::Bytes { offset: 0, bytes: payloads[0][..1].into(), mask: vec![0xff] };
        let rule = |(number, key): (usize, Key)| Rule {
            name: String::new(),
            action: Action::Rank(number % 64),
            conditions: [first_byte.clone(), key].map(|key| Condition { key, not: false }).into(),
        };
        let table = Table::new(&Vec::from_iter(keys.into_iter().enumerate().map(rule)), 0);
        assert_eq!(table.xdp_rules(), MAX_RULES);
        let frame = |payload| Datagram { payload, ..Datagram::random(random, &PORTS) }.frame(random).0;
        let frames: Vec<Vec<u8>> = payloads.into_iter().map(frame).collect();
        assert!(frames.iter().map(|it| table.first_match(&Packet::parse(it).unwrap(), Receive)).eq(0..MAX_RULES));
        rig.program.set_tables(&table.into()).unwrap();
        for (number, frame) in frames.iter().enumerate().step_by(7) {
            assert_eq!(rig.run(frame, Receive), Fate::Shed { backend: 0, priority: number % 64 });
        }
    }
}
