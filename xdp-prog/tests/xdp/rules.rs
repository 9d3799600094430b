//! XDP, the workers' table and a first-match loop rank every message alike.

use crate::naive::{datagram_near, holds, rules_near};
use crate::protocols::{carrying, samples_of};
use crate::ram::{self, Ram, arrive};
use crate::rig::{Fate, LET_IN, PORTS, Rig, settings};
use crate::wire::{Datagram, pick};
use fastrand::Rng;
use floodway::Config;
use floodway::config::{PRESETS, Preset};
use floodway_engine::rules::{Action, Condition, Key, MAX_RULES, Rule, Table, Tables, hidden_rules};
use floodway_engine::settings::Backend;
use floodway_engine::{Direction, Layout, Packet, Pipeline, Reason, Snapshot};
use std::sync::Arc;

pub fn worker() -> Pipeline<Ram> {
    let settings = settings(64);
    ram::workers(&settings, &Layout::single(&settings, 1024), Table::new(&[], 0)).remove(0)
}

/// Ranks datagrams near the given ones in every way, by XDP too if there is a rig. Gives how many rules XDP
/// knows, and each rule's wins.
pub fn compare(
    random: &mut Rng,
    (worker, mut rig): (&mut Pipeline<Ram>, Option<&mut Rig>),
    (rules, default): (&[Rule], usize),
    (datagrams, ports): (&[Datagram], &[u16]),
    frames: usize,
) -> (usize, Vec<u64>) {
    let tables = Arc::new(Tables::from(Table::new(rules, default)));
    let table = tables.of(0);
    let mut wins = vec![0; rules.len() + 1];
    let mut batches = [Vec::new(), Vec::new()];
    worker.set_tables(tables.clone());
    let old_hits = rig.as_mut().map(|rig| (rig.program.hits(), rig.program.set_tables(&tables).unwrap()));
    assert!(old_hits.is_none_or(|(before, returned)| before == returned));
    let decides = |rule: usize| rule < table.xdp_rules() || table.xdp_rules() == rules.len();
    for _ in 0..frames {
        let base = random.choice(datagrams).unwrap();
        let direction = pick(random, &Direction::BOTH);
        let datagram = datagram_near(random, base, ports);
        let (frame, _) = datagram.frame(random);
        let rule = rules.iter().position(|rule| holds(rule, &datagram, direction)).unwrap_or(rules.len());
        let unmatched = if direction == Direction::Transmit { 0 } else { default };
        let action = rules.get(rule).map_or(Action::Rank(unmatched), |rule| rule.action);
        wins[rule] += 1;

        let found = table.first_match(&Packet::parse(&frame).unwrap(), direction);
        assert_eq!(found, rule, "{:?}, not {:?}, for {direction:?} {datagram:?}", rules.get(found), rules.get(rule));
        assert_eq!(table.action(found, direction), action);
        batches[direction as usize].push(arrive(worker, &frame));
        if random.u8(..40) == 0 {
            worker.receive(direction, &mut batches[direction as usize], 0);
        }
        if let Some(rig) = &mut rig {
            let expected = if decides(rule) { Fate::of(0, action) } else { LET_IN };
            assert_eq!(rig.run(&frame, direction), expected, "{:?} for {direction:?} {datagram:?}", rules.get(rule));
        }
    }
    Direction::BOTH.into_iter().zip(&mut batches).for_each(|(direction, batch)| worker.receive(direction, batch, 0));
    assert_eq!(worker.hits(), wins, "a worker ranks a batch as it would each message");
    if let Some(rig) = rig {
        let hits = wins.iter().enumerate().map(|(rule, &wins)| if decides(rule) { wins } else { 0 });
        assert_eq!(rig.program.hits(), Vec::from_iter(hits));
    }
    (table.xdp_rules(), wins)
}

fn datagrams(random: &mut Rng, count: usize) -> Vec<Datagram> {
    (0..count).map(|_| Datagram::random(random, &PORTS)).collect()
}

#[test]
fn random_rules_rank_alike_everywhere() {
    let mut worker = worker();
    let mut rig = Rig::new(&settings(64));
    let mut late_wins = 0;
    let mut undecided = 0;
    for seed in 0..2500 {
        let random = &mut Rng::with_seed(seed);
        let (count, least) = pick(random, &[(0, 1), (1, 1), (3, 1), (10, 1), (10, 2), (40, 3), (150, 5)]);
        let datagrams = datagrams(random, 1 + count / 4);
        let rules = rules_near(random, &datagrams, count, least);
        // The kernel takes milliseconds to swap a table.
        let rig = (seed < 200).then_some(&mut rig);
        let (xdp_rules, wins) =
            compare(random, (&mut worker, rig), (&rules, 40), (&datagrams, &PORTS), if seed < 200 { 500 } else { 60 });
        late_wins += wins[..count].iter().skip(3).sum::<u64>();
        undecided += if seed < 200 { wins[xdp_rules..count].iter().sum() } else { 0 };
    }
    assert!(late_wins > 30_000 && undecided > 300, "the frames miss the rules: {late_wins}, {undecided}");
}

#[test]
fn the_most_rules_load_and_rank_alike() {
    let mut rig = Rig::new(&settings(64));
    let random = &mut Rng::with_seed(1);
    let mut datagrams = datagrams(random, MAX_RULES);
    for (number, datagram) in datagrams.iter_mut().enumerate() {
        datagram.payload = format!("{number:04}key-{number:060}").into();
    }
    let kinds: [fn(u64, &[u8]) -> Key; 5] = [
        |_, payload| Key::Text { offset: 0, text: payload[..8].into(), ignore_case: false },
        |_, payload| Key::Text { offset: 4, text: payload[4..].into(), ignore_case: true },
        |number, _| Key::Decimal { offset: 0, mask: u64::MAX, range: number..=number + 2 },
        |_, payload| {
            let number = u32::from_be_bytes(*payload.first_chunk().unwrap()).into();
            Key::Number { offset: 0, width: 4, mask: u32::MAX.into(), range: number..=number + 1000 }
        },
        |_, payload| Key::Contains { text: payload[..7].into(), within: 32, ignore_case: false },
    ];
    for (kind, key) in kinds.into_iter().enumerate() {
        let rule = |(number, datagram): (usize, &Datagram)| Rule {
            name: number.to_string(),
            action: Action::Rank(number % 64),
            conditions: vec![Condition { key: key(number as u64, &datagram.payload), not: false }],
        };
        let rules: Vec<Rule> = datagrams.iter().enumerate().map(rule).collect();
        let (xdp_rules, wins) =
            compare(random, (&mut worker(), Some(&mut rig)), (&rules, 63), (&datagrams, &PORTS), 150);
        assert!(wins[MAX_RULES] < 120);
        assert_eq!(xdp_rules == MAX_RULES, kind < 4, "XDP knows {xdp_rules} of kind {kind}");
    }
    let datagrams = self::datagrams(random, 2000);
    let rules = rules_near(random, &datagrams, MAX_RULES, 6);
    compare(random, (&mut worker(), Some(&mut rig)), (&rules, 63), (&datagrams, &PORTS), 300);
}

/// Changes a datagram, as far as that is easy, so that it has the key.
fn imprint(random: &mut Rng, datagram: &mut Datagram, key: &Key) {
    let (offset, bytes) = match key.clone() {
        Key::Text { offset, text: bytes, .. } | Key::Bytes { offset, bytes, .. } => (offset.into(), bytes),
        Key::Number { offset, width, range, .. } => {
            (offset.into(), random.u64(range).to_be_bytes()[8 - usize::from(width)..].into())
        }
        Key::Decimal { offset, range, .. } => (offset.into(), format!("{}>", random.u64(range)).into()),
        Key::Contains { text, within, .. } => (random.usize(..=usize::from(within).min(1400) - text.len()), text),
        _ => return,
    };
    datagram.payload.resize(datagram.payload.len().max(offset + bytes.len()), b' ');
    datagram.payload[offset..][..bytes.len()].copy_from_slice(&bytes);
}

#[test]
fn xdp_always_decides_under_every_preset() {
    let random = &mut Rng::with_seed(2);
    let mut rig = Rig::new(&settings(64));
    for Preset { name, .. } in &PRESETS {
        let text = format!("terminals.interface = 'a'\nbackend = [{{ preset = '{name}', local = true }}]");
        let config = Config::parse(&text).unwrap();
        let set = config.rules.of(0);
        let rules = set.list();
        let samples = samples_of(name);
        let mut aimed = Vec::new();
        for rule in rules.iter().cycle().take(400) {
            let mut datagram = carrying(random, &samples);
            let conditions = rule.conditions.iter().filter(|it| !it.not && aimed.len() % 3 == 0);
            conditions.for_each(|it| imprint(random, &mut datagram, &it.key));
            aimed.push(datagram);
        }
        let (xdp_rules, wins) =
            compare(random, (&mut worker(), Some(&mut rig)), (rules, set.default_priority()), (&aimed, &PORTS), 4000);
        assert_eq!(xdp_rules, rules.len(), "{name}");
        assert!(wins.iter().filter(|&&wins| wins > 0).count() > rules.len() / 2, "{name}: {wins:?}");
        assert_eq!(hidden_rules(rules), [], "{name}");
    }
}

#[test]
fn each_backend_is_ranked_by_its_own_table_however_they_are_mixed() {
    let mut settings = settings(64);
    let only = settings.backends.remove(0);
    settings.backends.extend(PORTS.map(|port| Backend { ports: vec![port], ..only.clone() }));
    let mut rig = Rig::new(&settings);
    for seed in 0..20 {
        let random = &mut Rng::with_seed(seed);
        let datagrams = datagrams(random, 8);
        let lists = [0, 1, 2].map(|_| rules_near(random, &datagrams, 10, 1));
        let by_backend = [2, 0, 1, 0];
        let tables = Arc::new(Tables::new(lists.iter().map(|rules| Table::new(rules, 63)).collect(), by_backend));
        let mut worker = ram::workers(&settings, &Layout::single(&settings, 1024), Table::new(&[], 0)).remove(0);
        worker.set_tables(tables.clone());
        rig.program.set_tables(&tables).unwrap();
        let mut hits = [[0; 11]; 3];
        let mut offered = [[0; 64]; 4];
        let mut blocked = [0; 4];
        let mut batch = Vec::new();
        for datagram in datagrams.iter().cycle().take(300) {
            let backend = random.usize(..4);
            let datagram = Datagram { ports: [PORTS[backend]; 2], ..datagram_near(random, datagram, &PORTS) };
            let rules = &lists[by_backend[backend]];
            let rule = rules.iter().position(|rule| holds(rule, &datagram, Direction::Receive));
            let action = rule.map_or(Action::Rank(63), |rule| rules[rule].action);
            hits[by_backend[backend]][rule.unwrap_or(10)] += 1;
            offered[backend][if let Action::Rank(priority) = action { priority } else { 63 }] += 1;
            blocked[backend] += u64::from(action == Action::Drop);
            let (frame, _) = datagram.frame(random);
            assert_eq!(rig.run(&frame, Direction::Receive), Fate::of(backend, action));
            batch.push(arrive(&mut worker, &frame));
        }
        worker.receive(Direction::Receive, &mut batch, 0);
        assert_eq!([worker.hits(), &rig.program.hits()], [hits.as_flattened(); 2]);
        for Snapshot { backend, accounts, .. } in worker.snapshots() {
            assert_eq!(Vec::from_iter(accounts.iter().map(|it| it.receive.offered)), offered[backend]);
            assert_eq!(accounts[63].receive.dropped[Reason::Blocked as usize], blocked[backend]);
        }
    }
}

#[test]
fn a_hidden_rule_matches_nothing_that_its_hider_does_not() {
    let mut matched = 0;
    for seed in 0..1500 {
        let random = &mut Rng::with_seed(seed);
        let datagrams = datagrams(random, 1);
        let rules = rules_near(random, &datagrams, 20, 1);
        let hidden = hidden_rules(&rules);
        for _ in 0..100 {
            let datagram = datagram_near(random, &datagrams[0], &PORTS);
            let direction = pick(random, &Direction::BOTH);
            for &(later, earlier) in hidden.iter().filter(|(later, _)| holds(&rules[*later], &datagram, direction)) {
                let hider = &rules[earlier];
                let rule = &rules[later];
                assert!(earlier < later && holds(hider, &datagram, direction), "{hider:?} {rule:?} {datagram:?}");
                matched += 1;
            }
        }
    }
    assert!(matched > 10_000, "{matched}");
}

#[test]
fn plainly_hidden_rules_are_found() {
    let cases = [
        ("offset = 0, text = 'BYE'", "offset = 0, text = 'BYE sip:someone'"),
        ("offset = 0, text = 'bye', ignore_case = true", "offset = 0, text = 'BYE'"),
        ("offset = 6, text = 'sip:'", "offset = 0, text = 'CANCELsip:someone'"),
        ("offset = 2, hex = '80', mask = '80'", "offset = 1, hex = '00c1'"),
        ("offset = 1, u8 = '32..=37'", "offset = 1, u8 = '33..=34'"),
        ("offset = 1, u8 = '32..=37'", "offset = 0, u16 = 0x0121"),
        ("offset = 1, decimal = '0..=3', mask = 7", "offset = 1, decimal = 10"),
        ("contains = 'sos', ignore_case = true", "contains = 'urn:SOS', within = 100"),
        ("contains = 'sos'", "offset = 4, text = 'urn:sos'"),
        ("port = '1812..=1813'", "port = 1813"),
        ("from = '10.0.0.0/8'", "from = '10.1.0.0/16'"),
        ("from = '2001:db8::/32'", "from = '2001:db8::/96'"),
        ("vlan = 7, not = true", "dscp = 46 }, { vlan = 7, not = true"),
        ("direction = 'receive'", "direction = 'receive' }, { dscp = 46"),
        ("syslog_severity = '0..=3'", "syslog_severity = 'crit'"),
        ("dns_zone = 'example.org'", "dns_zone = 'Example.ORG.' }, { dns_type = 'ANY'"),
        ("sip_header = 'To'", "sip_header = 'To' }, { sip_header = 'From'"),
    ];
    let hidden = |conditions: [&str; 2]| {
        let rules =
            [0, 1].map(|at| format!("{{ name = 'r{at}', priority = 'p', match = [{{ {} }}] }}", conditions[at]));
        let text = "terminals = { interface = 'a', from = ['any'] }\npriority = [{ name = 'p' }]
            backend = [{ name = 'b', udp_ports = [1], interface = 'b', rate = '1/s' }]";
        hidden_rules(Config::parse(&format!("{text}\nrule = [{}]", rules.join(", "))).unwrap().rules.of(0).list())
    };
    for (wide, narrow) in cases {
        assert_eq!((hidden([wide, narrow]), hidden([narrow, wide])), (vec![(1, 0)], vec![]), "{wide} and {narrow}");
    }
}
