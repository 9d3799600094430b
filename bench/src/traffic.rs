//! The messages of a comparison, 1% of them urgent, and the rules that tell them apart.

use std::net::Ipv4Addr;
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use floodway_testbed::Class;

use crate::peers::floodway::Rules;

pub const URGENT: u8 = 0;
pub const BULK: u8 = 1;

/// Ethernet, IPv4 and UDP.
pub const HEADERS_SIZE: usize = 42;
/// The range set aside for benchmarks: those for documentation are too small for thousands of terminals.
const FIRST_TERMINAL: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 0);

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

#[derive(clap::Args)]
pub struct Traffic {
    /// Pad frames to this many bytes, not counting the 4 of the FCS: up to 1514
    #[arg(long, default_value = "60")]
    frame_size: usize,
    /// Terminals that take turns to send
    #[arg(long, default_value = "64")]
    sources: NonZeroU32,
    /// Use the rules of `floodway init PRESET` and that protocol's messages [default: one 8-byte key]
    #[arg(long, conflicts_with = "config")]
    preset: Option<Preset>,
    /// Use the priorities and rules of this floodway config
    #[arg(long, requires_all = ["urgent", "bulk"])]
    config: Option<PathBuf>,
    /// A file with the urgent messages' payload; a 10-byte stamp is added
    #[arg(long)]
    urgent: Option<PathBuf>,
    /// A file with the other messages' payload
    #[arg(long)]
    bulk: Option<PathBuf>,
    /// The backend's UDP port [default: the preset's, or 514]
    #[arg(long)]
    port: Option<u16>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Preset {
    /// Emergency calls among ordinary INVITEs
    Sip,
    /// Emergencies among informational messages
    Syslog,
}

impl Traffic {
    pub fn classes(&self) -> Result<[Class; 2]> {
        ensure!((60..=1514).contains(&self.frame_size), "--frame-size must be between 60 and 1514");
        let (port, [urgent, bulk]) = match self.preset {
            None => (514, ["ALARM   ", "status  "].map(String::from)),
            Some(Preset::Sip) => (5060, ["urn:service:sos", "sip:desk@example.com"].map(invite)),
            Some(Preset::Syslog) => (514, [8, 14].map(syslog)),
        };
        let class = |id, weight, file: &Option<PathBuf>, built_in: String| {
            let class = Class::new(id, file.as_deref().map_or(Ok(built_in.into()), read)?);
            anyhow::Ok(Class {
                weight,
                size: class.size.max(self.frame_size - HEADERS_SIZE),
                port: self.port.unwrap_or(port),
                first_terminal: FIRST_TERMINAL.into(),
                terminals: self.sources.get(),
                ..class
            })
        };
        let mut classes = [class(URGENT, 1, &self.urgent, urgent)?, class(BULK, 99, &self.bulk, bulk)?];
        // At one size they share bursts, so urgent messages meet a full ring as often as the others do.
        let size = classes[0].size.max(classes[1].size);
        classes.iter_mut().for_each(|class| class.size = size);
        Ok(classes)
    }

    pub fn rules(&self) -> Result<Rules> {
        Ok(match (self.preset, &self.config) {
            (Some(Preset::Sip), _) => Rules::Preset("sip"),
            (Some(Preset::Syslog), _) => Rules::Preset("syslog"),
            (None, Some(path)) => Rules::Config(String::from_utf8(read(path)?).context("the config is not text")?),
            (None, None) => Rules::Config(ONE_KEY.into()),
        })
    }
}

/// The start of the urgent payload: 8 bytes, or as many as tell it from the other.
pub fn key([urgent, bulk]: &[Class; 2]) -> Vec<u8> {
    let shared = urgent.prefix.iter().zip(&bulk.prefix).take_while(|(ours, theirs)| ours == theirs).count();
    urgent.prefix.iter().copied().take(8.max(shared + 1)).collect()
}

/// Syslog messages of 200 bytes from 64 terminals, for whatever goes to disk.
pub fn logs() -> Class {
    Class { size: LOG_SIZE, first_terminal: FIRST_TERMINAL.into(), terminals: 64, ..Class::new(BULK, syslog(14)) }
}

fn read(path: &Path) -> Result<Vec<u8>> {
    std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))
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
