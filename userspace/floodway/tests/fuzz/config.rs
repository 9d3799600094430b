//! The config's reader, and the rule compiler behind it.

use crate::frames;
use crate::mutate::fuzz;
use anyhow::Result;
use floodway::config::PRESETS;
use floodway::{Config, Error};
use floodway_engine::rules::{Table, hidden_rules};
use floodway_engine::{Direction, Packet, Router};

pub const EVERY_KEY: &str = r#"default_priority = "bulk"
tie_break = "random"
terminals = { interface = "eth1", from = ["any"], rate = "1000/s" }
backend = [
{ name = "collector", udp_ports = [514], to = ["192.0.2.200/32"], interface = "eth2", rate = "400 Mbit/s", pool_share = "50%" },
{ name = "udp", udp_ports = [53], servers = ["udp://192.0.2.1", "udp://[2001:db8::1]:5353"], source = "gateway", rate = "9/s", check = { send = "00ff" } },
{ name = "tls", udp_ports = [601], servers = ["tls://siem.example", "tcp://192.0.2.1:514"], balance = "failover", framing = "newline", format = "{terminal} {payload}" },
{ preset = "sip", local = true, rule = [{ name = "a", action = "drop", match = [{ sip_header = "t", contains = "a" }] }] },
]
pool = { frames = 4096, ring = 256 }
sweep = { max_size = "10 GiB", interval = "100ms", limit = 512, keep = 64 }
source = [{ name = "branches", from = ["192.0.2.0/25"], weight = 3 }]
priority = [
{ name = "urgent", max_age = "2s" },
{ name = "bulk", sweep = true, min_share = "5%", receive_inhibit = { start = "50%", release = "60%" } },
]
rule = [
{ name = "a", priority = "urgent", match = [{ offset = 0, text = "alarm", ignore_case = true }, { vlan = 7 }] },
{ name = "b", priority = "bulk", match = [{ offset = 2, hex = "3000", mask = "f000" }, { port = 514, not = true }] },
{ name = "c", priority = "urgent", match = [{ offset = 1, u8 = "32..=76" }, { direction = "transmit" }] },
{ name = "d", priority = "urgent", match = [{ offset = 1, decimal = "0..=3", mask = 7 }, { dscp = 0 }] },
{ name = "e", priority = "bulk", match = [{ contains = "Priority:", within = 64 }, { from = "192.0.2.0/24" }] },
{ name = "f", priority = "urgent", match = [{ offset = 0, u16 = 16716 }, { offset = 1, u32 = 5, not = true }] },
]
"#;

/// Values at the edges, and the pieces of TOML and JSON.
pub fn words() -> Vec<&'static [u8]> {
    let words = r#"0 1 2 7 8 9 63 64 65 255 256 1749 1750 1751 4095 65535 65536 4294967295 4294967296 9223372036854775807
        18446744073709551615 -1 0.0001 1e308 nan inf true false null text hex u8 u16 u32 decimal contains mask offset not
        drop sip_header sip_user dns_zone dns_type radius_attribute contains_hex port vlan dscp from urgent bulk unlimited any ff 00 ..= % /s ::/0 ns years " ' [ ] { } , = \u001b \u0000 é 💥"#;
    words.split_whitespace().map(str::as_bytes).collect()
}

#[test]
fn any_config_is_refused_plainly_or_compiles_to_its_rules() -> Result<()> {
    let mut seeds = vec![EVERY_KEY.as_bytes().to_vec(); 7];
    for preset in &PRESETS {
        let text = preset.text.replace("[[backend]]", "[[backend]]\nname = 'b'\nlocal = true");
        seeds.push(format!("terminals = {{ interface = 'eth1' }}\n{text}").into());
    }
    let frames = frames::seeds();
    fuzz(seeds, &words(), |input| {
        let config = match Config::parse(&String::from_utf8_lossy(input)) {
            Ok(config) => config,
            Err(error) => {
                let Error::Config(message) = error else { return Err(error.into()) };
                assert!(
                    message.starts_with("config:") && !message.replace('\n', "").contains(char::is_control),
                    "{message:?}"
                );
                return Ok(false);
            }
        };
        Router::new(&config.settings);
        let rules = config.rules.of(0).list();
        let tables = config.rules.compile();
        assert!(!tables.cells(2).0.is_empty());
        let table = tables.of(0);
        // Alone, a rule shares no shape, hash or list with another.
        let alone: Vec<_> = rules.chunks(1).map(|rule| Table::new(rule, 0)).collect();
        let hidden = hidden_rules(rules);
        for (frame, direction) in frames.iter().zip(Direction::BOTH.into_iter().cycle()) {
            let packet = Packet::parse(frame).expect("the seeds are whole");
            let first = alone.iter().take_while(|rule| rule.first_match(&packet, direction) != 0).count();
            assert_eq!(table.first_match(&packet, direction), first);
            assert!(hidden.iter().all(|&(one, other)| one.max(other) != first), "a hidden rule has won");
        }
        Ok(true)
    })
}
