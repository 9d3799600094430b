//! `floodway init`: a config for some presets.

use crate::output::{list, print};
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use floodway::config::{PRESETS, Preset, parse_rate, quoted};
use floodway::{Config, Error, Result};
use floodway_engine::Rate;

/// Where the comments on keys start.
const COMMENT_COLUMN: usize = 36;

#[derive(clap::Args)]
pub struct InitArgs {
    /// Each gets a backend
    #[arg(required = true, value_name = "PRESET", ignore_case = true, value_parser = preset_parser())]
    presets: Vec<&'static Preset>,
    /// The interface that faces the terminals
    #[arg(long, value_name = "IFACE")]
    interface: Option<String>,
    /// A network of terminals, or `any`; may be repeated
    #[arg(long, value_name = "NETWORK", value_delimiter = ',')]
    from: Vec<String>,
    /// The services run on this host
    #[arg(long, group = "place")]
    local: bool,
    /// The services are behind this other port of the bridge
    #[arg(long, group = "place", value_name = "IFACE")]
    bridge: Option<String>,
    /// Forward to this server, like udp://198.51.100.21; may be repeated
    #[arg(long, group = "place", value_name = "URL", value_delimiter = ',')]
    server: Vec<String>,
    /// Whose address udp:// servers see
    #[arg(long, requires = "server", conflicts_with_all = ["local", "bridge"], value_parser = ["terminal", "gateway"])]
    source: Option<String>,
    /// Each backend's rate, like 50000/s; by default it is learned wherever the protocol has replies
    #[arg(long)]
    rate: Option<String>,
    /// Write out each preset's priorities and rules, to be edited
    #[arg(long)]
    expand: bool,
}

fn preset_parser() -> impl TypedValueParser<Value = &'static Preset> {
    let names = PRESETS.iter().map(|preset| PossibleValue::new(preset.name).help(preset.summary));
    PossibleValuesParser::new(names).try_map(|name| Preset::named(&name))
}

pub fn run(options: &InitArgs) -> Result<()> {
    options.check_servers().map_err(Error::Failure)?;
    let mut text = options.terminals();
    text.extend(options.presets.iter().map(|preset| options.backend(preset)));
    let config = Config::parse(&text).map_err(Error::cannot("make a config of these options"))?;
    if config.sweeps() {
        text += "\n[sweep]\n";
        text += &key("directory", &quoted("/var/lib/floodway"), "where backlogs wait");
        text += &key("max_size", &quoted("10 GiB"), "when full, the least urgent messages are deleted first");
    }
    let examples = options.examples();
    if !examples.is_empty() {
        eprintln!("note: the config has only an example in place of {}; edit it before you run it", list(examples));
    }
    if options.server.iter().any(|url| is_udp(url) && has_port(url)) {
        for backend in config.settings.backends.iter().filter(|backend| backend.ports.len() > 1) {
            let ports = list(&backend.ports);
            eprintln!(
                "note: {}'s ports {ports} all go to the one in the URL; without it, each keeps its own",
                backend.name
            );
        }
    }
    print(&text)
}

fn is_udp(url: &str) -> bool {
    url.trim().to_lowercase().starts_with("udp:")
}

fn has_port(url: &str) -> bool {
    url.trim_end().rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok())
}

fn key(name: &str, value: &str, comment: &str) -> String {
    format!("{:COMMENT_COLUMN$} # {comment}\n", format!("{name} = {value}"))
}

/// A bridge's two ports must differ.
fn interface_or_example<'a>(own: &'a Option<String>, other: &Option<String>, example: &'a str) -> &'a str {
    own.as_deref().unwrap_or(if other.as_deref() == Some(example) { "eth3" } else { example })
}

fn array(items: &[String]) -> String {
    format!("[{}]", list(items.iter().map(|item| quoted(item.trim()))))
}

impl InitArgs {
    fn check_servers(&self) -> Result<(), String> {
        let is_stream = self.server.iter().any(|url| ["tcp:", "tls:"].iter().any(|scheme| url.starts_with(scheme)));
        if self.server.iter().any(|url| is_udp(url)) && self.source.is_none() {
            Err("say whose address the servers see: `--source terminal` keeps the sender's, but replies must be routed back \
                 through this host; `--source gateway` works on any network"
                .into())
        } else if is_stream && let Some(preset) = self.presets.iter().find(|preset| preset.fixed_rate.is_none()) {
            Err(format!("a connection brings no replies back, and {} needs them; give a udp:// server", preset.name))
        } else {
            Ok(())
        }
    }

    /// A rate that is learned is of no use to a protocol without replies.
    fn given_rate(&self, preset: &Preset) -> Option<&str> {
        self.rate
            .as_deref()
            .filter(|rate| preset.fixed_rate.is_none() || !matches!(parse_rate(rate), Ok(Rate::Auto(_))))
    }

    fn is_bridged(&self) -> bool {
        !self.local && self.server.is_empty()
    }

    /// Nothing pushes back on a bridge, or toward a UDP server.
    fn needs_rate(&self) -> bool {
        self.is_bridged() || self.source.is_some()
    }

    /// The options that the config cannot do without, and that were not given.
    fn examples(&self) -> Vec<&'static str> {
        let lacks_rate =
            self.presets.iter().any(|preset| preset.fixed_rate.is_some() && self.given_rate(preset).is_none());
        let missing = [
            ("--interface", self.interface.is_none()),
            ("--from", self.from.is_empty() && !self.local),
            ("--local, --bridge or --server", self.is_bridged() && self.bridge.is_none()),
            ("--rate", self.needs_rate() && lacks_rate),
        ];
        missing.into_iter().filter_map(|(option, is_missing)| is_missing.then_some(option)).collect()
    }

    fn terminals(&self) -> String {
        let interface = quoted(interface_or_example(&self.interface, &self.bridge, "eth1"));
        let mut text = "[terminals]\n".to_owned() + &key("interface", &interface, "it faces the senders");
        if !self.from.is_empty() || !self.local {
            let from = if self.from.is_empty() { array(&["192.0.2.0/24".into()]) } else { array(&self.from) };
            text += &key("from", &from, "their networks; other senders get no priority");
        }
        text
    }

    fn backend(&self, preset: &Preset) -> String {
        let keys = self.place() + &self.rate(preset);
        let name = quoted(preset.name);
        if self.expand {
            format!("\n{}", preset.text.replacen("[[backend]]\n", &format!("[[backend]]\nname = {name}\n{keys}"), 1))
        } else {
            format!("\n# {}.\n[[backend]]\npreset = {name}\n{keys}", preset.summary)
        }
    }

    fn place(&self) -> String {
        if self.local {
            return key("local", "true", "the service runs on this host");
        } else if self.is_bridged() {
            return key(
                "interface",
                &quoted(interface_or_example(&self.bridge, &self.interface, "eth2")),
                "the bridge's other port",
            );
        }
        let source = self.source.as_deref().map(|source| key("source", &quoted(source), "whose address they see"));
        format!("servers = {}\n{}", array(&self.server), source.unwrap_or_default())
    }

    fn rate(&self, preset: &Preset) -> String {
        match (self.given_rate(preset), preset.fixed_rate) {
            (Some(rate), _) => format!("rate = {}\n", quoted(rate)),
            (None, Some(rate)) if self.needs_rate() => key("rate", &quoted(rate), "a little less than it can take"),
            (None, None) if self.needs_rate() || self.local => {
                key("rate", &quoted("auto"), "learned from its replies; or a limit, like \"5000/s\"")
            }
            _ => String::new(),
        }
    }
}
