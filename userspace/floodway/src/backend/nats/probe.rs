//! One look at a broker, for `doctor`. It publishes no message.

use super::config::NatsConfig;
use super::connection::{ProblemLog, options};
use crate::Result;
use crate::parse::text::plain;
use crate::thread::runtime;
use async_nats::ConnectOptions;
use async_nats::jetstream::context::GetStreamByNameErrorKind::NotFound;
use std::collections::BTreeSet;
use std::time::Duration;

/// For each answer, so that a broker that is away or silent keeps nobody waiting.
const TIMEOUT: Duration = Duration::from_secs(2);

/// Fails where the gateway would not start. Otherwise it gives what was found, or why messages would wait.
pub(super) fn probe(name: &str, nats: &NatsConfig) -> Result<Result<String, String>> {
    let options = options(nats, ProblemLog::new(name))?;
    let runtime = runtime()?;
    let found = runtime.block_on(streams(nats, options));
    runtime.shutdown_background();
    Ok(found.map(|text| plain(&text)).map_err(|text| plain(&text)))
}

async fn streams(nats: &NatsConfig, options: ConnectOptions) -> Result<String, String> {
    let client = options
        .connect(&nats.servers)
        .await
        .map_err(|error| format!("{} cannot be reached, so messages would wait: {error}", nats.servers.join(", ")))?;
    let broker = format!("NATS {}", client.server_info().version);
    let jetstream = async_nats::jetstream::ContextBuilder::new().timeout(TIMEOUT).build(client);
    let mut streams = BTreeSet::new();
    for subject in BTreeSet::from_iter(&nats.subjects) {
        streams.insert(jetstream.stream_by_subject(subject).await.map_err(|error| match error.kind() {
            NotFound => format!(
                "no stream takes {subject:?}, so messages would wait; create one with: nats stream add --subjects {}",
                crate::host::shell_quote(&Vec::from_iter(BTreeSet::from_iter(nats.subjects.clone())).join(","))
            ),
            _ => format!("{broker} does not list its streams; either JetStream is off, or this login may not ask"),
        })?);
    }
    Ok(format!("{broker} stores every subject, in {:?}", Vec::from_iter(streams)))
}
