//! `accept`: checks that floodway works on a NIC, with two spare interfaces that are cabled to each other.

mod checks;
mod gateway;
mod hardware;
mod link;
mod loan;
mod marker;
mod network;
mod report;
mod rig;
mod spare;
mod steered;
mod tally;
mod waiting;
mod way;

use std::num::NonZeroUsize;
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::options::parse_duration;
use gateway::Setup;
use hardware::Hardware;
use network::Network;
use report::Report;
use rig::Rig;

pub use waiting::interrupt;

#[derive(clap::Args)]
pub struct Options {
    /// The interface that floodway runs on
    gateway_interface: String,
    /// The interface at the cable's other end, which plays the terminals
    peer_interface: String,
    /// Run so many workers, on the last CPUs [default: as many as floodway chooses]
    #[arg(long, value_name = "N")]
    workers: Option<NonZeroUsize>,
    /// Keep floodway from using zero-copy, as `terminals.zero_copy = false` does
    #[arg(long)]
    copy: bool,
    /// Have floodway use zero-copy on a driver where it would not, as `terminals.zero_copy = true` does
    #[arg(long, conflicts_with = "copy")]
    zero_copy: bool,
    /// How long the link may take to carry traffic, whenever it comes up
    #[arg(long, value_name = "TIME", default_value = "40s", value_parser = parse_duration)]
    link_wait: Duration,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(options: &Options) -> Result<()> {
    let (nic, peer) = spare::pair(&options.gateway_interface, &options.peer_interface)?;
    let zero_copy = (options.copy || options.zero_copy).then_some(options.zero_copy);
    let setup = Setup::new(&nic.name, options.workers, zero_copy)?;
    let hardware = Hardware::of(&nic);
    let mut report = Report::new(setup.version()?, hardware.clone(), Hardware::of(&peer))?;

    let network = Network::new(&nic, &peer)?;
    let rig = Rig::new(&network, setup, hardware, options.link_wait)?;
    checks::run(rig, &mut report)?;
    let put_back = network.put_back();

    let text = if options.json { report.json()? } else { report.text() };
    println!("{}", peer.hide_macs(&nic.hide_macs(&text)));
    put_back?;
    ensure!(report.passed(), "not every check passed");
    Ok(())
}
