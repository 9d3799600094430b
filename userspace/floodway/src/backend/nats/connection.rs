//! Reaching the broker, and saying what stands in the way.

use super::config::{Login, NatsConfig};
use crate::parse::text::plain;
use crate::transport::BackendChannel;
use crate::{Error, Result};
use async_nats::{Client, ConnectOptions, Event};
use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// How long an acknowledgement may take, and how soon a refused message is offered again.
pub(super) const ACK_TIMEOUT: Duration = Duration::from_secs(1);
pub(super) const RETRY: Duration = Duration::from_millis(250);
/// A broker that misses a few of these is taken for gone.
const PING: Duration = Duration::from_secs(2);

pub(super) fn options(nats: &NatsConfig, problems: ProblemLog) -> Result<ConnectOptions> {
    let on_event = move |event| {
        match event {
            Event::Disconnected => problems.report_outage("is out of reach"),
            Event::ServerError(error) => problems.warn(&format!("reports: {error}")),
            _ => {}
        }
        async {}
    };
    let mut options = ConnectOptions::new()
        .name("floodway")
        .ping_interval(PING)
        .connection_timeout(PING)
        .client_capacity(2 * nats.in_flight as usize + 64)
        .reconnect_delay_callback(|attempts| if attempts > 1 { RETRY } else { Duration::ZERO })
        .event_callback(on_event);
    let read = |path: &std::path::Path| {
        std::fs::read_to_string(path).map_err(Error::cannot(format!("read {}", path.display())))
    };
    options = match &nats.login {
        None => options,
        Some(Login::Token(token)) => options.token(token.clone()),
        Some(Login::Password { user, password }) => options.user_and_password(user.clone(), password.clone()),
        Some(Login::File(path)) => match read(path)?.trim() {
            seed if seed.starts_with("SU") => options.nkey(seed.into()),
            // The cause might quote the file.
            text => options.credentials(text).map_err(|_| {
                Error::Failure(format!("{} is neither a NATS .creds file nor a user's NKey seed", path.display()))
            })?,
        },
    };
    if let Some(ca) = &nats.tls.ca {
        read(ca)?;
        options = options.add_root_certificates(ca.clone()).require_tls(true);
    }
    if let Some((certificate, key)) = &nats.tls.identity {
        read(certificate).and_then(|_| read(key))?;
        options = options.add_client_certificate(certificate.clone(), key.clone()).require_tls(true);
    }
    Ok(options)
}

/// Tries until it succeeds or the gateway stops. From then on the client reconnects by itself.
pub(super) async fn connect(
    nats: &NatsConfig,
    options: ConnectOptions,
    channel: &BackendChannel,
    problems: &ProblemLog,
) -> Option<Client> {
    while !channel.is_closed() {
        match options.clone().connect(&nats.servers).await {
            Ok(client) => {
                tracing::info!("{:?}: connected to NATS {}", problems.backend, client.server_info().version);
                return Some(client);
            }
            Err(error) => problems.report_outage(&format!("cannot be reached at {}: {error}", nats.servers.join(", "))),
        }
        channel.set_down_reason(problems.latest());
        tokio::time::sleep(RETRY).await;
    }
    None
}

/// Logs each problem once, and its end.
#[derive(Clone)]
pub(super) struct ProblemLog {
    backend: String,
    logged: Arc<Mutex<LoggedProblems>>,
}

#[derive(Default)]
struct LoggedProblems {
    lines: HashSet<String>,
    /// When messages last had to wait.
    waiting: Option<Instant>,
    latest: Option<String>,
}

impl ProblemLog {
    pub(super) fn new(backend: &str) -> Self {
        Self { backend: backend.into(), logged: Arc::default() }
    }

    fn logged(&self) -> std::sync::MutexGuard<'_, LoggedProblems> {
        self.logged.lock().expect("only the publisher's thread uses it")
    }

    pub(super) fn warn(&self, problem: &str) {
        let lines = &mut self.logged().lines;
        // A broker can word its errors in endless ways.
        if lines.len() < 32 && lines.insert(problem.into()) {
            tracing::warn!("{:?}: NATS {}", self.backend, plain(problem));
        }
    }

    pub(super) fn report_outage(&self, problem: &str) {
        self.warn(&format!("{problem}; messages wait"));
        let logged = &mut *self.logged();
        logged.waiting = Some(Instant::now());
        logged.latest = Some(format!("NATS {}", plain(problem)));
    }

    /// Why messages last had to wait.
    pub(super) fn latest(&self) -> Option<String> {
        self.logged().latest.clone()
    }

    /// A message was stored.
    pub(super) fn note_stored(&self) {
        let logged = &mut *self.logged();
        if logged.waiting.take_if(|last| last.elapsed() > 2 * ACK_TIMEOUT).is_some() {
            logged.lines.clear();
            tracing::info!("{:?}: NATS stores messages again", self.backend);
        }
    }
}
