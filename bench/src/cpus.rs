//! Which cores a load and its forwarder run on.

use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use core_affinity::CoreId;

#[derive(Clone, Copy)]
pub struct Cpus {
    /// For the generator and the sink.
    pub load: usize,
    pub forwarder: usize,
}

impl Cpus {
    /// The first and the last that this process may use.
    pub fn choose() -> Result<Self> {
        let cores = core_affinity::get_core_ids().unwrap_or_default();
        let (first, last) = cores.first().zip(cores.last()).context("cannot list this machine's CPUs")?;
        if first == last {
            eprintln!("warning: with one CPU, a load and its forwarder take time from each other");
        }
        Ok(Self { load: first.id, forwarder: last.id })
    }
}

impl FromStr for Cpus {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (load, forwarder) = text.split_once(',').context("give two CPU numbers, such as 0,1")?;
        let usable = core_affinity::get_core_ids().unwrap_or_default();
        let cpu = |text: &str| {
            let id = text.parse()?;
            ensure!(usable.contains(&CoreId { id }), "this process may not run on CPU {id}");
            Ok(id)
        };
        Ok(Self { load: cpu(load)?, forwarder: cpu(forwarder)? })
    }
}
