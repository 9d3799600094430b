//! Datagrams for a port that floodway does not serve. They cross the bridge even while floodway is stopped, so they
//! show that the link is up, and that the NIC has taken in what was sent before them.

use std::io::ErrorKind;
use std::net::UdpSocket;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use floodway_testbed::{BACKEND, Namespace, TERMINAL};

use super::waiting::ensure_not_interrupted;

const PORT: u16 = 40_001;
const READ_TIMEOUT: Duration = Duration::from_millis(50);
/// A link counts as up after so many round trips in a row, this far apart. Some come up and drop again at once.
const STEADY_TRIPS: u32 = 10;
const TRIP_GAP: Duration = Duration::from_millis(20);
const TRIP_PATIENCE: Duration = Duration::from_millis(500);

pub struct Markers {
    terminal: UdpSocket,
    backend: UdpSocket,
    last_number: u64,
}

impl Markers {
    pub fn open(terminals: &Namespace, backend: &Namespace) -> Result<Self> {
        let terminal = terminals.enter(|| UdpSocket::bind((TERMINAL.v4, PORT)))?;
        let backend = backend.enter(|| UdpSocket::bind((BACKEND.v4, PORT)))?;
        for socket in [&terminal, &backend] {
            socket.set_read_timeout(Some(READ_TIMEOUT))?;
            socket.set_write_timeout(Some(READ_TIMEOUT))?;
        }
        Ok(Self { terminal, backend, last_number: 0 })
    }

    /// Sends one from the terminals, and says whether it arrived.
    pub fn reaches_backend(&mut self, patience: Duration) -> Result<bool> {
        self.last_number += 1;
        crosses(&self.terminal, &self.backend, self.last_number, patience)
    }

    /// Says whether the link came to carry traffic both ways, within `limit`.
    pub fn wait_for_link(&mut self, limit: Duration) -> Result<bool> {
        let start = Instant::now();
        let mut in_a_row = 0;
        while in_a_row < STEADY_TRIPS {
            if self.makes_round_trip()? {
                in_a_row += 1;
            } else if start.elapsed() < limit {
                in_a_row = 0;
            } else {
                return Ok(false);
            }
            std::thread::sleep(TRIP_GAP);
        }
        Ok(true)
    }

    fn makes_round_trip(&mut self) -> Result<bool> {
        Ok(self.reaches_backend(TRIP_PATIENCE)?
            && crosses(&self.backend, &self.terminal, self.last_number, TRIP_PATIENCE)?)
    }
}

fn crosses(from: &UdpSocket, to: &UdpSocket, number: u64, patience: Duration) -> Result<bool> {
    ensure_not_interrupted()?;
    let marker = number.to_be_bytes();
    // Without a link there may be no route, or no room.
    if from.send_to(&marker, to.local_addr()?).is_err() {
        return Ok(false);
    }
    let start = Instant::now();
    let mut arrived = [0; size_of::<u64>()];
    loop {
        let is_last_chance = start.elapsed() >= patience;
        match to.recv(&mut arrived) {
            Ok(_) if arrived == marker => return Ok(true),
            // An earlier one, which came late.
            Ok(_) => {}
            Err(error) if !matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                return Err(error).context("cannot receive a datagram");
            }
            Err(_) if is_last_chance => return Ok(false),
            Err(_) => {}
        }
    }
}
