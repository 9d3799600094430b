//! What the backend's thread does for each server: it judges its health, and follows its route or holds its connection.

mod check;
mod connect;
mod context;
mod health;
mod path;
mod sent;
mod stream;
mod udp;

pub(super) use check::Checker;
pub(super) use connect::{connect, tls_connector};
pub(super) use context::{BackendContext, ServerHandle, XdpForwarding};
pub(super) use path::{loop_fault, usable_route};
pub(super) use udp::UdpProber;

use super::config::Protocol;
use floodway_engine::forward::ServerActivity;
use health::Health;
use std::sync::Arc;
use tokio::sync::watch;
use tokio_rustls::TlsConnector;

/// Works until the server is removed.
pub(super) async fn watch(
    server: Arc<ServerHandle>,
    activity: Arc<ServerActivity>,
    tls: watch::Receiver<Option<TlsConnector>>,
) {
    let options = &server.context.options;
    let health = Health::new(options.check.is_some());
    let follow = async {
        match &options.protocol {
            Protocol::Udp(source) => udp::follow(&server, *source, &activity, &health).await,
            Protocol::Stream(format) => stream::keep_connected(&server, format, &tls, &health).await,
        }
    };
    tokio::select! {
        () = follow => {}
        never = health.publish(&server) => never,
        never = check::repeat(&server, &health) => never,
    }
}
