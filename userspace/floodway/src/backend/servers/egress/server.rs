//! What a worker keeps for one server.

use super::return_delay::ReturnDelay;
use super::stream::StreamConnection;
use super::udp::UdpOutlet;
use crate::parse::units::show_rate;
use crate::stats;
use floodway_engine::Rate;
use floodway_engine::forward::{Member, ServerState};

/// No two servers that a backend has ever had share one.
pub(in crate::backend::servers) type ServerId = u32;

pub(in crate::backend::servers) enum Outlet {
    Udp(Box<UdpOutlet>),
    /// None while there is no connection.
    Stream(Option<Box<StreamConnection>>),
}

pub(in crate::backend::servers) struct Server {
    pub id: ServerId,
    pub outlet: Outlet,
    /// In place of the backend's.
    pub(super) own_rate: Option<Rate>,
    url: String,
    /// Why it is not up, and since when, once that is known.
    down: Option<(String, u64)>,
    pub(super) return_delay: ReturnDelay,
    pub(super) sent: u64,
    pub(super) resent: u64,
}

impl Server {
    pub(in crate::backend::servers) fn new(id: ServerId, url: String, outlet: Outlet) -> Self {
        Self { id, outlet, own_rate: None, url, down: None, return_delay: ReturnDelay::default(), sent: 0, resent: 0 }
    }

    /// Takes the word on its health: why it is down, or None if it is up.
    pub(in crate::backend::servers) fn set_health(member: &mut Member<Self>, cause: Option<String>, now: u64) {
        member.set_state(if cause.is_some() { ServerState::Down } else { ServerState::Up }, now);
        let since = member.server.down.take().map_or(now, |(_, since)| since);
        member.server.down = cause.map(|cause| (cause, since));
    }

    pub(in crate::backend::servers) fn set_own_rate(member: &mut Member<Self>, rate: Rate) {
        member.server.own_rate = Some(rate);
        member.set_rate(rate);
    }

    pub(super) fn udp(&self) -> Option<&UdpOutlet> {
        if let Outlet::Udp(outlet) = &self.outlet { Some(outlet) } else { None }
    }

    pub(super) fn connection(&self) -> Option<&StreamConnection> {
        if let Outlet::Stream(connection) = &self.outlet { connection.as_deref() } else { None }
    }

    pub(super) fn connection_mut(&mut self) -> Option<&mut StreamConnection> {
        if let Outlet::Stream(connection) = &mut self.outlet { connection.as_deref_mut() } else { None }
    }

    pub(super) fn take_connection(&mut self) -> Option<StreamConnection> {
        if let Outlet::Stream(connection) = &mut self.outlet { connection.take().map(|it| *it) } else { None }
    }

    /// `rate` is the backend's.
    pub(super) fn stats(member: &Member<Self>, rate: Rate, now: u64) -> stats::Server {
        let server = &member.server;
        let up = member.state() == ServerState::Up;
        let (cause, since) = server.down.clone().unwrap_or_else(|| (stats::Server::UNCHECKED.into(), now));
        stats::Server {
            address: server.url.clone(),
            up,
            down_reason: (!up).then_some(cause),
            down_seconds: (!up).then(|| now.saturating_sub(since) as f64 / 1e9),
            paused: member.is_paused(),
            rate: show_rate(server.own_rate.unwrap_or(rate)),
            pace: member.pace_report().map(Into::into),
            sent: server.sent,
            resent: server.resent,
            discarded_replies: server.udp().map_or(0, UdpOutlet::discarded_replies),
        }
    }
}
