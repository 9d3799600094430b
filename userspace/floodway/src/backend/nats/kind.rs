//! How a NATS backend is opened, described and checked.

use super::config::{Login, NatsConfig};
use super::probe::probe;
use super::publisher::Publisher;
use crate::Result;
use crate::backend::{BackendKind, BackendSetup, BackendThread};
use crate::host::{Findings, Verdict};
use floodway_engine::settings::{EngineFeatures, Settings};
use std::path::PathBuf;

impl BackendKind for NatsConfig {
    fn open(&self, backend: usize, setup: &mut BackendSetup<'_>) -> Result<()> {
        let name = setup.settings.backends[backend].name.clone();
        let channel = setup.add_channel(backend, self.in_flight);
        let publisher = Publisher::new(&name, self, channel.clone())?;
        setup.opened.threads.push(BackendThread { name, channel, work: Box::new(|| publisher.run()) });
        Ok(())
    }

    fn describe(&self) -> String {
        let mut subjects = self.subjects.clone();
        subjects.dedup();
        format!("NATS at {}, subjects {}, {} in flight", self.servers.join(", "), subjects.join(", "), self.in_flight)
    }

    fn terminates_udp(&self) -> bool {
        true
    }

    /// The arrival time is part of a message's id.
    fn features(&self) -> EngineFeatures {
        EngineFeatures { unique_arrival_times: true, ..EngineFeatures::default() }
    }

    fn files(&self) -> Vec<&PathBuf> {
        let login = if let Some(Login::File(path)) = &self.login { Some(path) } else { None };
        login.into_iter().chain(self.tls.paths()).collect()
    }

    fn diagnose(&self, backend: usize, settings: &Settings, findings: &mut Findings) {
        let name = &settings.backends[backend].name;
        let (verdict, text) = match probe(name, self) {
            Ok(Ok(found)) => (Verdict::Good, found),
            Ok(Err(obstacle)) => (Verdict::Warning, obstacle),
            Err(error) => (Verdict::Fatal, error.to_string()),
        };
        findings.note(&format!("{name} broker"), verdict, text);
    }
}
