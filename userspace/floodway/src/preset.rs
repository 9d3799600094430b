//! The presets: each protocol's ports, priorities and rules, and how to ask its servers whether they live.

mod check;

pub(crate) use check::PresetCheck;

#[derive(Debug)]
pub struct Preset {
    pub name: &'static str,
    pub summary: &'static str,
    /// One `[[backend]]` table with its priorities and rules, and comments on them.
    pub text: &'static str,
    /// A rate to start from, for a protocol that gets no replies to learn one from.
    pub fixed_rate: Option<&'static str>,
    pub(crate) check: Option<PresetCheck>,
}

macro_rules! preset {
    ($name:literal, $summary:literal) => {
        Preset {
            name: $name,
            summary: $summary,
            text: include_str!(concat!("../presets/", $name, ".toml")),
            fixed_rate: None,
            check: None,
        }
    };
}

pub static PRESETS: [Preset; 10] = [
    preset!("syslog", "Logs by severity, with a backlog on disk").at_rate("50000/s"),
    preset!("sip", "Emergency calls, then calls that are up, then new ones").checked_by(PresetCheck::SipOptions),
    preset!("radius", "Heartbeats, then sessions, logins under way and accounting, then new logins"),
    preset!("dns", "Zone changes, then queries, then updates, ANY and junk").checked_by(PresetCheck::DnsQuery),
    preset!("gtpv2c", "Echoes, then existing sessions, then new ones").checked_by(PresetCheck::GtpEcho),
    preset!("pfcp", "Heartbeats, then existing sessions, then new ones").checked_by(PresetCheck::PfcpHeartbeat),
    preset!("coap", "Pings, then responses, then requests").checked_by(PresetCheck::CoapPing),
    preset!("snmp", "Restarts and links, then informs, then other traps, with a backlog on disk").at_rate("5000/s"),
    preset!("dhcp", "Renewals, then requests, then discovers, over IPv4 and IPv6"),
    preset!("flow", "NetFlow, IPFIX and sFlow: templates, then records, with a backlog on disk").at_rate("20000/s"),
];

impl Preset {
    pub fn named(name: &str) -> Result<&'static Self, String> {
        let names = || PRESETS.each_ref().map(|preset| preset.name).join(", ");
        let found = PRESETS.iter().find(|preset| preset.name.eq_ignore_ascii_case(name.trim()));
        found.ok_or_else(|| format!("there is no preset named {name:?}; use one of {}", names()))
    }

    const fn at_rate(self, rate: &'static str) -> Self {
        Self { fixed_rate: Some(rate), ..self }
    }

    const fn checked_by(self, check: PresetCheck) -> Self {
        Self { check: Some(check), ..self }
    }
}
