//! `handler = true`: the application's own code. `crate::handler` has the other end of its channel.

use super::{BackendKind, BackendSetup, KindParser, KindValue};
use crate::Result;
use floodway_engine::settings::EngineFeatures;
use std::sync::Arc;

pub(super) const PARSER: KindParser = KindParser {
    key: "handler",
    value: KindValue::Flag,
    options: &["in_flight"],
    parse: |table| Ok(Arc::new(HandlerBackend { in_flight: table.in_flight()?.unwrap_or(64) })),
};

#[derive(Debug, PartialEq)]
pub(crate) struct HandlerBackend {
    in_flight: u32,
}

impl BackendKind for HandlerBackend {
    fn open(&self, backend: usize, setup: &mut BackendSetup<'_>) -> Result<()> {
        let channel = setup.add_channel(backend, self.in_flight);
        setup.opened.handler_channels.push((backend, channel));
        Ok(())
    }

    fn describe(&self) -> String {
        format!("the application's handler, {} in flight", self.in_flight)
    }

    fn terminates_udp(&self) -> bool {
        true
    }

    fn features(&self) -> EngineFeatures {
        EngineFeatures { reports_losses: true, ..EngineFeatures::default() }
    }
}
