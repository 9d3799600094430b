//! What a load consists of, and the rules that tell its messages apart.

use std::io::Read;
use std::net::{IpAddr, Ipv4Addr};
use std::num::{NonZeroU32, NonZeroU64};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, bail, ensure};
use floodway_testbed::Class;

use crate::peers::floodway::Rules;

pub const URGENT: u8 = 0;
pub const BULK: u8 = 1;

/// Ethernet, IPv4 and UDP.
pub const HEADERS_SIZE: usize = 42;
const FCS_SIZE: usize = 4;
/// Frame sizes and their weights in the usual simple Internet mix.
const IMIX: [(usize, u32); 3] = [(64, 7), (594, 4), (1518, 1)];
const MAX_MIX: usize = 64;
/// The range set aside for benchmarks: those for documentation are too small for thousands of terminals.
pub const FIRST_TERMINAL: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 0);

pub const LOG_SIZE: usize = 200;

/// The usual two priorities, of which the second sweeps.
pub const SWEEPING: &str = r#"
priority = [{ name = "urgent" }, { name = "bulk", sweep = true }]
rule = [{ name = "alarm", priority = "urgent", match = [{ offset = 0, text = "ALARM" }] }]
"#;

pub const ONE_KEY: &str = r#"
priority = [{ name = "urgent" }, { name = "bulk" }]
rule = [{ name = "alarm", priority = "urgent", match = [{ offset = 0, text = "ALARM   " }] }]
"#;

#[derive(Default, clap::Args)]
#[command(next_help_heading = "Messages")]
pub struct Traffic {
    /// A kind of message; repeat it, most urgent first [default: urgent:1:text=ALARM and bulk:99:text=status]
    ///
    /// PAYLOAD is text=TEXT, hex=DIGITS or file=PATH, and port=N: or dscp=N: may go before it. Spaces and a stamp of 10
    /// bytes are added at its end. Kinds with one name are counted together.
    #[arg(long, value_name = "NAME:WEIGHT:PAYLOAD")]
    mix: Vec<Kind>,
    /// Pad frames to this many bytes, with the 4 of the FCS: 64 to 1518, or imix [default: 64]
    #[arg(long)]
    size: Option<Sizes>,
    /// Addresses that take turns to send [default: 64, or 1 from an ordinary socket]
    #[arg(long)]
    pub terminals: Option<NonZeroU32>,
    /// Send so many messages back to back, and pause between bursts to keep the rate
    #[arg(long)]
    pub burst: Option<NonZeroU64>,
    /// Use that protocol's messages, and on the testbed the rules of `floodway init PRESET`
    #[arg(long, conflicts_with = "config")]
    preset: Option<Preset>,
    /// On the testbed, use the priorities, rules and pool of this floodway config [default: a rule for each kind]
    #[arg(long, requires = "mix")]
    config: Option<PathBuf>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Preset {
    /// Emergency calls among ordinary INVITEs
    Sip,
    /// Emergencies among informational messages
    Syslog,
}

#[derive(Clone)]
struct Sizes(Vec<(usize, u32)>);

impl FromStr for Sizes {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.parse() {
            Ok(size @ 64..=1518) => Ok(Self(vec![(size, 1)])),
            _ if text.eq_ignore_ascii_case("imix") => Ok(Self(IMIX.into())),
            _ => Err("give a number from 64 to 1518, or imix"),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Kind {
    name: String,
    weight: u32,
    port: Option<u16>,
    dscp: Option<u8>,
    payload: Vec<u8>,
}

impl Kind {
    pub fn new(name: &str, weight: u32, payload: impl Into<Vec<u8>>) -> Self {
        Self { name: name.into(), weight, port: None, dscp: None, payload: payload.into() }
    }
}

impl FromStr for Kind {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        const FORM: &str = "write NAME:WEIGHT:PAYLOAD, such as urgent:1:text=ALARM or bulk:99:port=515:file=line.txt";
        let (name, rest) = text.split_once(':').context(FORM)?;
        let (weight, mut rest) = rest.split_once(':').context(FORM)?;
        // It becomes part of a file's name, and a tag in a histogram log.
        let is_plain = name.chars().all(|letter| letter.is_alphanumeric() || "-_".contains(letter));
        ensure!(is_plain && (1..=64).contains(&name.len()), "a name is up to 64 letters, digits, - and _");
        let weight = weight.parse().ok().filter(|weight| (1..=1_000_000).contains(weight));
        let mut kind = Self::new(name, weight.context("a weight is a whole number from 1 to 1000000")?, []);
        loop {
            let (key, value) = rest.split_once('=').context(FORM)?;
            let (number, after) = value.split_once(':').unwrap_or((value, ""));
            match key {
                "port" => {
                    kind.port = Some(number.parse().ok().filter(|&port| port > 0).context("a port is 1 to 65535")?)
                }
                "dscp" => kind.dscp = Some(number.parse().ok().filter(|&dscp| dscp < 64).context("a DSCP is 0 to 63")?),
                "text" => break Ok(Self { payload: value.into(), ..kind }),
                "file" => break Ok(Self { payload: read(value.as_ref(), u16::MAX.into())?, ..kind }),
                "hex" => {
                    let digits = value.replace("0x", "").replace([' ', ':'], "");
                    break Ok(Self { payload: hex::decode(digits).context("hex= takes pairs of hex digits")?, ..kind });
                }
                _ => bail!(FORM),
            }
            rest = after;
        }
    }
}

/// The classes of a load. Their ids are places in `names`.
pub struct Mix {
    pub names: Vec<String>,
    pub classes: Vec<Class>,
}

impl Traffic {
    pub fn of(mix: impl Into<Vec<Kind>>) -> Self {
        Self { mix: mix.into(), ..Self::default() }
    }

    fn kinds(&self) -> Vec<Kind> {
        let [urgent, bulk] = match self.preset {
            _ if !self.mix.is_empty() => return self.mix.clone(),
            None => ["ALARM   ", "status  "].map(String::from),
            Some(Preset::Sip) => ["urn:service:sos", "sip:desk@example.com"].map(invite),
            Some(Preset::Syslog) => [8, 14].map(syslog),
        };
        // At one size they share batches, so urgent messages meet a full ring as often as the others do.
        let size = urgent.len().max(bulk.len());
        vec![Kind::new("urgent", 1, format!("{urgent:size$}")), Kind::new("bulk", 99, format!("{bulk:size$}"))]
    }

    /// `port` is for the kinds that name none.
    pub fn mix(&self, port: Option<u16>, first_terminal: IpAddr, usual_terminals: u32) -> Result<Mix> {
        ensure!(self.mix.len() <= MAX_MIX, "--mix may be given {MAX_MIX} times at most");
        let port = port.unwrap_or(if matches!(self.preset, Some(Preset::Sip)) { 5060 } else { 514 });
        let overhead = HEADERS_SIZE + FCS_SIZE + if first_terminal.is_ipv4() { 0 } else { 20 };
        let sizes = self.size.as_ref().map_or(&[(64, 1)][..], |sizes| &sizes.0);
        let mut mix = Mix { names: Vec::new(), classes: Vec::new() };
        for kind in self.kinds() {
            let id = mix.names.iter().position(|name| *name == kind.name).unwrap_or(mix.names.len());
            mix.names.extend((id == mix.names.len()).then_some(kind.name));
            let class = Class::new(id as u8, kind.payload);
            mix.classes.extend(sizes.iter().map(|&(size, weight)| Class {
                weight: weight * kind.weight,
                size: class.size.max(size.saturating_sub(overhead)),
                port: kind.port.unwrap_or(port),
                dscp: kind.dscp.unwrap_or(0),
                first_terminal,
                terminals: self.terminals.map_or(usual_terminals, NonZeroU32::get),
                ..class.clone()
            }));
        }
        Ok(mix)
    }

    pub fn has_config(&self) -> bool {
        self.config.is_some()
    }

    pub fn rules(&self, mix: &Mix) -> Result<Rules> {
        Ok(match (self.preset, &self.config) {
            (Some(Preset::Sip), _) => Rules::Preset("sip"),
            (Some(Preset::Syslog), _) => Rules::Preset("syslog"),
            (None, Some(path)) => {
                Rules::Config(String::from_utf8(read(path, 4 << 20)?).context("the config is not text")?)
            }
            (None, None) => Rules::Config(mix.rules().to_string()),
        })
    }
}

impl Mix {
    /// As much of the start of a class's payload as tells it from those of other names, and 8 bytes at least.
    pub fn key(&self, class: &Class) -> Vec<u8> {
        let padded = |class: &Class| class.prefix.clone().into_iter().chain(std::iter::repeat(b' '));
        let length = class.prefix.len().max(8);
        let shared = |other: &Class| padded(class).zip(padded(other)).take(length).take_while(|(a, b)| a == b).count();
        let rivals = self.classes.iter().filter(|other| other.id != class.id);
        padded(class).take(rivals.map(|other| shared(other) + 1).max().unwrap_or(0).clamp(8, length)).collect()
    }

    /// A priority for each name, and rules for all but the last.
    fn rules(&self) -> toml::Table {
        let mut rules = Vec::new();
        let mut seen = Vec::new();
        let varies =
            |field: fn(&Class) -> u16| self.classes.iter().any(|class| field(class) != field(&self.classes[0]));
        for class in self.classes.iter().filter(|class| usize::from(class.id) + 1 < self.names.len()) {
            let key = self.key(class);
            let priority = self.names[usize::from(class.id)].as_str();
            // The end of a long key is where payloads differ.
            let offset = key.len().saturating_sub(64);
            let mut conditions = vec![toml::toml! { offset = (offset as u32) hex = (hex::encode(&key[offset..])) }];
            conditions.extend(varies(|class| class.port).then(|| toml::toml! { port = (class.port) }));
            conditions.extend(varies(|class| class.dscp.into()).then(|| toml::toml! { dscp = (class.dscp) }));
            if !seen.contains(&conditions) {
                seen.push(conditions.clone());
                rules.push(
                    toml::toml! { name = (format!("rule-{}", seen.len())) priority = priority match = conditions },
                );
            }
        }
        let priorities: Vec<_> = self.names.iter().map(|name| toml::toml! { name = (name.as_str()) }).collect();
        toml::toml! { priority = priorities rule = rules }
    }
}

/// Syslog messages of 200 bytes from 64 terminals, for whatever goes to disk.
pub fn logs() -> Class {
    Class { size: LOG_SIZE, first_terminal: FIRST_TERMINAL.into(), terminals: 64, ..Class::new(BULK, syslog(14)) }
}

fn read(path: &Path, most: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = std::fs::File::open(path).and_then(|file| file.take(most + 1).read_to_end(&mut bytes));
    // In one message, as clap shows no causes.
    let size = read.map_err(|cause| anyhow!("cannot read {}: {cause}", path.display()))?;
    ensure!(size as u64 <= most, "{} has over {most} bytes", path.display());
    // An editor's byte-order mark would move every key.
    Ok(str::from_utf8(&bytes).map_or(&bytes[..], |text| text.trim_start_matches('\u{feff}').as_bytes()).into())
}

fn syslog(pri: u8) -> String {
    format!("<{pri}>1 2026-03-01T12:00:00.000Z pump7.example.com monitor 812 - - inlet pressure is 2.4 bar")
}

fn invite(callee: &str) -> String {
    let offer = "v=0\r\no=- 1 1 IN IP4 192.0.2.1\r\ns=-\r\nc=IN IP4 192.0.2.1\r\nt=0 0\r\n\
                 m=audio 30000 RTP/AVP 8 101\r\na=rtpmap:8 PCMA/8000\r\na=rtpmap:101 telephone-event/8000\r\n";
    format!(
        "INVITE {callee} SIP/2.0\r\n\
         Via: SIP/2.0/UDP 192.0.2.1:40000;branch=z9hG4bK5c1e09d2;rport\r\n\
         Max-Forwards: 70\r\n\
         From: <sip:phone41@example.com>;tag=7f3a61\r\n\
         To: <{callee}>\r\n\
         Call-ID: 0be4d7a2915c@192.0.2.1\r\n\
         CSeq: 1 INVITE\r\n\
         Contact: <sip:phone41@192.0.2.1:40000>\r\n\
         Content-Type: application/sdp\r\n\
         Content-Length: {}\r\n\r\n{offer}",
        offer.len()
    )
}
