//! `compare storm sip`: calls through Kamailio, while many phones swamp it with registrations.

mod registrations;

use std::net::SocketAddrV4;
use std::time::{Duration, Instant};

use anyhow::Result;
use floodway_testbed::{BACKEND, TERMINAL, Testbed};

use super::clients::Clients;
use super::network::{self, client_address};
use super::report::{Column, Figures, STORM_RATE};
use super::tally::percent;
use super::timeline::{Periods, Timeline};
use super::{OVERLOAD, Placement, StormOptions};
use crate::peers::kamailio;
use crate::peers::sipp::{self, Calls};
use registrations::{Registrations, register};

const PROXY: SocketAddrV4 = SocketAddrV4::new(BACKEND.v4, kamailio::PORT);
/// Among the terminals, so both legs of a call cross the gateway.
const CALLEE: SocketAddrV4 = SocketAddrV4::new(TERMINAL.v4, kamailio::PORT);
/// Each has a socket, and a process may be limited to 1024 files.
const PHONES: u16 = 500;
const CALL_RATE: u32 = 20;
/// Time for a request and two retransmissions.
const TIMEOUT: Duration = Duration::from_secs(2);

const COLUMNS: [Column; 3] = [
    Column { key: "calls_completed_percent", title: "calls completed %", decimals: 1 },
    Column { key: "registrations_per_second", title: "registrations/s", decimals: 0 },
    STORM_RATE,
];

pub fn run(options: &StormOptions) -> Result<()> {
    options.compare([], &COLUMNS, |contender| {
        let testbed = network::bridged()?;
        let mut kamailio = kamailio::start(&testbed.backend)?;
        let mut callee = sipp::start_callee(&testbed.terminals.namespace, CALLEE)?;
        register_callee(&testbed)?;
        let figures = contender.guard(&testbed, "sip", Placement::Bridged, || measure(&testbed, options))?;
        callee.process.ensure_running()?;
        kamailio.process.ensure_running().map(|()| figures)
    })
}

/// SIPp's callee does not do so itself.
fn register_callee(testbed: &Testbed) -> Result<()> {
    let mut phone = Clients::new(&testbed.terminals.namespace, [*CALLEE.ip()], 1, PROXY, Registrations)?;
    phone.ask(&[register(sipp::CALLEE, CALLEE.into(), 1)])
}

fn measure(testbed: &Testbed, options: &StormOptions) -> Result<Figures<3>> {
    let terminals = &testbed.terminals.namespace;
    let phones = Clients::new(terminals, (0..PHONES).map(client_address), 1, PROXY, Registrations)?;

    let timeline = Timeline::starting_now(options.duration, TIMEOUT);
    let calls = Calls { proxy: PROXY, per_second: CALL_RATE, timeout: timeline.timeout };
    let phones = phones.start_storm(OVERLOAD * kamailio::CAPACITY, timeline, calls.longest_call());
    // SIPp counts by process, so each part of the run has its own.
    let place_until = |end: Instant, number| {
        let duration = end.saturating_duration_since(Instant::now());
        let caller = calls.place(terminals, client_address(PHONES + number), duration);
        std::thread::sleep(end.saturating_duration_since(Instant::now()));
        caller
    };
    let _calm = place_until(timeline.storm, 0)?;
    let mut early = place_until(timeline.settled, 1)?;
    let mut late = place_until(timeline.end, 2)?;
    let completed_early = early.completed()?;
    let completed_late = late.completed()?;
    let phones = phones.stop()?;

    let completed = Periods {
        whole: percent((completed_early + completed_late).into(), (early.placed + late.placed).into()),
        settled: percent(completed_late.into(), late.placed.into()),
    };
    Ok(Figures::from_fn(|period| {
        [completed[period], phones[period].answers_per_second(), phones[period].sent_per_second()]
    }))
}
