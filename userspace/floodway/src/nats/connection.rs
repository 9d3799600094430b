//! Reaching the broker, and saying what stands in the way.

use super::RETRY;
use crate::config::{Login, Nats, plain};
use crate::gateway::Hatch;
use crate::{Error, Result};
use async_nats::{Client, ConnectOptions, Event};
use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// A broker that misses a few of these is taken for gone.
const PING: Duration = Duration::from_secs(2);

pub(super) fn options(nats: &Nats, complaints: Complaints) -> Result<ConnectOptions> {
    let on_event = move |event| {
        match event {
            Event::Disconnected => complaints.raise("is out of reach"),
            Event::ServerError(error) => complaints.warn(&format!("reports: {error}")),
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
    if let Some(ca) = &nats.tls_ca {
        read(ca)?;
        options = options.add_root_certificates(ca.clone()).require_tls(true);
    }
    if let Some((certificate, key)) = &nats.tls_identity {
        read(certificate).and_then(|_| read(key))?;
        options = options.add_client_certificate(certificate.clone(), key.clone()).require_tls(true);
    }
    Ok(options)
}

/// Tries until it succeeds or the gateway stops. From then on the client reconnects by itself.
pub(super) async fn connect(
    nats: &Nats,
    options: ConnectOptions,
    hatch: &Hatch,
    complaints: &Complaints,
) -> Option<Client> {
    while !hatch.is_closed() {
        match options.clone().connect(&nats.servers).await {
            Ok(client) => {
                tracing::info!("{:?}: connected to NATS {}", complaints.backend, client.server_info().version);
                return Some(client);
            }
            Err(error) => complaints.raise(&format!("cannot be reached at {}: {error}", nats.servers.join(", "))),
        }
        hatch.set_trouble(complaints.latest());
        tokio::time::sleep(RETRY).await;
    }
    None
}

/// Logs each trouble once, and its end.
#[derive(Clone)]
pub(super) struct Complaints {
    backend: String,
    said: Arc<Mutex<Said>>,
}

#[derive(Default)]
struct Said {
    lines: HashSet<String>,
    /// When messages last had to wait.
    waiting: Option<Instant>,
    latest: Option<String>,
}

impl Complaints {
    pub(super) fn new(backend: &str) -> Self {
        Self { backend: backend.into(), said: Arc::default() }
    }

    fn said(&self) -> std::sync::MutexGuard<'_, Said> {
        self.said.lock().expect("only the publisher's thread uses it")
    }

    pub(super) fn warn(&self, trouble: &str) {
        let lines = &mut self.said().lines;
        // A broker can word its errors in endless ways.
        if lines.len() < 32 && lines.insert(trouble.into()) {
            tracing::warn!("{:?}: NATS {}", self.backend, plain(trouble));
        }
    }

    pub(super) fn raise(&self, trouble: &str) {
        self.warn(&format!("{trouble}; messages wait"));
        let said = &mut *self.said();
        said.waiting = Some(Instant::now());
        said.latest = Some(format!("NATS {}", plain(trouble)));
    }

    /// Why messages last had to wait.
    pub(super) fn latest(&self) -> Option<String> {
        self.said().latest.clone()
    }

    /// A message was stored.
    pub(super) fn settle(&self) {
        let said = &mut *self.said();
        if said.waiting.take_if(|last| last.elapsed() > 2 * super::PATIENCE).is_some() {
            said.lines.clear();
            tracing::info!("{:?}: NATS stores messages again", self.backend);
        }
    }
}
