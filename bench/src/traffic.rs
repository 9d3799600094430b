//! What a load consists of, as the command line gives it.

mod mix;
mod payloads;

use std::io::Read;
use std::net::{IpAddr, Ipv4Addr};
use std::num::{NonZeroU32, NonZeroU64};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, bail, ensure};
use floodway_testbed::TrafficClass;

use crate::peers::floodway::RuleSource;
use mix::MessageMix;
use payloads::{invite, syslog};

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
pub struct TrafficOptions {
    /// A kind of message; repeat it, most urgent first [default: urgent:1:text=ALARM and bulk:99:text=status]
    ///
    /// PAYLOAD is text=TEXT, hex=DIGITS or file=PATH, and port=N: or dscp=N: may go before it. Spaces and a stamp of 10
    /// bytes are added at its end. Kinds with one name are counted together.
    #[arg(long, value_name = "NAME:WEIGHT:PAYLOAD")]
    mix: Vec<MessageKind>,
    /// Pad frames to this many bytes, with the 4 of the FCS: 64 to 1518, or imix [default: 64]
    #[arg(long)]
    size: Option<FrameSizes>,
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
struct FrameSizes(Vec<(usize, u32)>);

impl FromStr for FrameSizes {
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
pub struct MessageKind {
    name: String,
    weight: u32,
    port: Option<u16>,
    dscp: Option<u8>,
    payload: Vec<u8>,
}

impl MessageKind {
    pub fn new(name: &str, weight: u32, payload: impl Into<Vec<u8>>) -> Self {
        Self { name: name.into(), weight, port: None, dscp: None, payload: payload.into() }
    }
}

impl FromStr for MessageKind {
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

impl TrafficOptions {
    pub fn of(mix: impl Into<Vec<MessageKind>>) -> Self {
        Self { mix: mix.into(), ..Self::default() }
    }

    fn kinds(&self) -> Vec<MessageKind> {
        let [urgent, bulk] = match self.preset {
            _ if !self.mix.is_empty() => return self.mix.clone(),
            None => ["ALARM   ", "status  "].map(String::from),
            Some(Preset::Sip) => ["urn:service:sos", "sip:desk@example.com"].map(invite),
            Some(Preset::Syslog) => [8, 14].map(syslog),
        };
        // At one size they share batches, so urgent messages meet a full ring as often as the others do.
        let size = urgent.len().max(bulk.len());
        vec![
            MessageKind::new("urgent", 1, format!("{urgent:size$}")),
            MessageKind::new("bulk", 99, format!("{bulk:size$}")),
        ]
    }

    /// `port` is for the kinds that name none.
    pub fn mix(&self, port: Option<u16>, first_terminal: IpAddr, usual_terminals: u32) -> Result<MessageMix> {
        ensure!(self.mix.len() <= MAX_MIX, "--mix may be given {MAX_MIX} times at most");
        let port = port.unwrap_or(if matches!(self.preset, Some(Preset::Sip)) { 5060 } else { 514 });
        let overhead = HEADERS_SIZE + FCS_SIZE + if first_terminal.is_ipv4() { 0 } else { 20 };
        let sizes = self.size.as_ref().map_or(&[(64, 1)][..], |sizes| &sizes.0);
        let mut mix = MessageMix { names: Vec::new(), classes: Vec::new() };
        for kind in self.kinds() {
            let id = mix.names.iter().position(|name| *name == kind.name).unwrap_or(mix.names.len());
            if id == mix.names.len() {
                mix.names.push(kind.name);
            }
            let class = TrafficClass::new(id as u8, kind.payload);
            mix.classes.extend(sizes.iter().map(|&(size, weight)| TrafficClass {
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

    pub fn rules(&self, mix: &MessageMix) -> Result<RuleSource> {
        Ok(match (self.preset, &self.config) {
            (Some(Preset::Sip), _) => RuleSource::Preset("sip"),
            (Some(Preset::Syslog), _) => RuleSource::Preset("syslog"),
            (None, Some(path)) => {
                RuleSource::Config(String::from_utf8(read(path, 4 << 20)?).context("the config is not text")?)
            }
            (None, None) => RuleSource::Config(mix.rules().to_string()),
        })
    }
}

/// Syslog messages of 200 bytes from 64 terminals, for whatever goes to disk.
pub fn logs() -> TrafficClass {
    TrafficClass {
        size: LOG_SIZE,
        first_terminal: FIRST_TERMINAL.into(),
        terminals: 64,
        ..TrafficClass::new(BULK, syslog(14))
    }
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
