//! What the tasks of a backend's thread share, and how they reach the worker.

use super::sent::ResendHistory;
use crate::backend::servers::config::ServerOptions;
use crate::backend::servers::egress::{Server, ServerId, ServersEgress};
use crate::backend::servers::url::ServerUrl;
use crate::host::Interfaces;
use crate::transport::BackendChannel;
use crate::worker::Workers;
use floodway_engine::forward::Member;
use floodway_xdp::ForwardingMaps;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};
use tokio::time::Instant;

pub(in crate::backend::servers) struct XdpForwarding {
    pub maps: ForwardingMaps,
    /// The interfaces that floodway serves, each with the set of its ports.
    pub interfaces: Vec<(String, u64)>,
}

pub(in crate::backend::servers) struct BackendContext {
    pub backend: usize,
    pub name: String,
    /// Its share of the pool.
    pub frames: u32,
    pub priorities: usize,
    pub options: ServerOptions,
    /// By any of its servers.
    pub last_passed_check: Mutex<Option<Instant>>,
    /// None with `terminals.listen`.
    pub xdp: Option<XdpForwarding>,
    pub interfaces: Mutex<Interfaces>,
    pub resent: Mutex<ResendHistory>,
    pub workers: Arc<Workers>,
    pub owner: usize,
}

impl BackendContext {
    /// Has the backend's owner do something to its egress, at the worker's time. It does not wait for that.
    pub(in crate::backend::servers) fn tell(&self, change: impl FnOnce(&mut ServersEgress, u64) + Send + 'static) {
        let backend = self.backend;
        self.workers.send(self.owner, move |worker| {
            let now = worker.now();
            change(worker.egress(backend).expect("the owner has the egress"), now);
        });
    }

    pub(in crate::backend::servers) fn new_channel(&self) -> Arc<BackendChannel> {
        Arc::new(BackendChannel::new(self.workers.waker(self.owner)))
    }
}

pub(in crate::backend::servers) struct ServerHandle {
    pub id: ServerId,
    pub url: ServerUrl,
    pub context: Arc<BackendContext>,
    /// By a reload.
    pub is_removed: AtomicBool,
    /// An operator has resumed it, and so says that its host lives.
    pub is_vouched_for: AtomicBool,
}

impl ServerHandle {
    /// Like [`BackendContext::tell`], unless the server has been removed by then.
    pub(in crate::backend::servers) fn tell(&self, change: impl FnOnce(&mut Member<Server>, u64) + Send + 'static) {
        let id = self.id;
        self.context.tell(move |egress, now| {
            if let Some(member) = egress.member(id) {
                change(member, now);
            }
        });
    }
}
