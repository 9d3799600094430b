//! `compare storm radius`: logins at FreeRADIUS, while the same access servers swamp it with accounting.

mod requests;

use std::net::SocketAddrV4;
use std::time::Duration;

use anyhow::Result;
use floodway_testbed::{BACKEND, Testbed};

use super::clients::Clients;
use super::network::{self, client_address};
use super::report::{Column, Figures, STORM_RATE};
use super::timeline::Timeline;
use super::{OVERLOAD, Placement, StormOptions};
use crate::peers::freeradius::{self, ACCOUNTING_PORT, AUTH_PORT};
use requests::Requests;

const ACCESS_SERVERS: u16 = 8;
/// With so many source ports each, an identifier comes round again about when its last request times out.
const ACCOUNTING_PORTS: usize = 8;
const LOGIN_RATE: f64 = 50.0;
/// When a client would first retransmit (RFC 5080).
const TIMEOUT: Duration = Duration::from_secs(2);
const PROMPT: Duration = Duration::from_millis(100);

const COLUMNS: [Column; 5] = [
    Column { key: "logins_answered_percent", title: "logins answered %", decimals: 1 },
    Column { key: "logins_within_100_ms_percent", title: "within 100 ms %", decimals: 1 },
    Column { key: "login_p99_ms", title: "login p99 ms", decimals: 1 },
    Column { key: "accounting_per_second", title: "accounting answers/s", decimals: 0 },
    STORM_RATE,
];

pub fn run(options: &StormOptions) -> Result<()> {
    options.compare([], &COLUMNS, |contender| {
        let testbed = network::bridged()?;
        let mut freeradius = freeradius::start(&testbed.backend)?;
        let figures = contender.guard(&testbed, "radius", Placement::Bridged, || measure(&testbed, options))?;
        freeradius.process.ensure_running().map(|()| figures)
    })
}

fn measure(testbed: &Testbed, options: &StormOptions) -> Result<Figures<5>> {
    let clients = |ports, server_port, requests| {
        let addresses = (0..ACCESS_SERVERS).map(client_address);
        let server = SocketAddrV4::new(BACKEND.v4, server_port);
        Clients::new(&testbed.terminals.namespace, addresses, ports, server, requests)
    };
    let logins = clients(1, AUTH_PORT, Requests::Login)?;
    let accounting = clients(ACCOUNTING_PORTS, ACCOUNTING_PORT, Requests::Accounting)?;

    let timeline = Timeline::starting_now(options.duration, TIMEOUT);
    let logins = logins.start_normal(LOGIN_RATE, timeline);
    let accounting = accounting.start_storm(OVERLOAD * freeradius::CAPACITY, timeline, timeline.timeout);
    let logins = logins.wait()?;
    let accounting = accounting.stop()?;

    Ok(Figures::from_fn(|period| {
        [
            logins[period].percent_answered(),
            logins[period].percent_within(PROMPT),
            logins[period].p99_ms(),
            accounting[period].answers_per_second(),
            accounting[period].sent_per_second(),
        ]
    }))
}
