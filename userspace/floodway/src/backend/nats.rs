//! `nats = "nats://host"`: a NATS JetStream stream, published to from a thread of its own.

#[cfg(feature = "nats")]
mod config;
#[cfg(feature = "nats")]
mod connection;
#[cfg(feature = "nats")]
mod kind;
#[cfg(feature = "nats")]
mod probe;
#[cfg(feature = "nats")]
mod publisher;
#[cfg(feature = "nats")]
mod unacked;

#[cfg(feature = "nats")]
pub use config::NatsConfig;

use super::{KindParser, KindValue};

pub(super) const PARSER: KindParser = KindParser {
    key: "nats",
    value: KindValue::Like("\"nats://host\""),
    options: &["subject", "credentials", "tls_ca", "tls_cert", "tls_key", "in_flight"],
    #[cfg(feature = "nats")]
    parse: |table| Ok(std::sync::Arc::new(NatsConfig::parse(table)?)),
    #[cfg(not(feature = "nats"))]
    parse: |table| {
        let advice = "this floodway has no NATS; build it with the Cargo feature `nats`";
        Err(crate::parse::ParseError::at(&table.chosen::<String>("nats")?, advice))
    },
};
