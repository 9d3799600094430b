//! One direction through the gateway: a sender on one side, and the receiver that counts on the other.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, UdpSocket};
use std::time::Duration;

use anyhow::Result;
use floodway_testbed::{BACKEND, Load, Namespace, STAMP_SIZE, Sink, TERMINAL, TrafficClass, UdpClient};

use super::waiting::{PATIENCE, watch};

pub const BACKEND_PORT: u16 = 514;
const TERMINAL_PORT: u16 = 40_000;
/// What an urgent message starts with.
pub const URGENT_KEY: &str = "ALARM";

/// Ethernet, IPv4 and UDP.
const HEADERS: usize = 42;
pub const ETHERNET_HEADER: usize = 14;
/// In bytes without the FCS, like every frame size here.
pub const SHORTEST_FRAME: usize = 60;

/// The most messages on their way at once. Any NIC's ring holds them, even as jumbo frames.
const WINDOW: usize = 32;
const WINDOW_PATIENCE: Duration = Duration::from_millis(500);
/// The wait for a window once one has fallen short, so that a path that loses much does not take minutes.
const HURRIED: Duration = Duration::from_millis(50);
/// How soon a receiver notices that it is to stop.
const READ_TIMEOUT: Duration = Duration::from_millis(100);

/// What a receiver counts a message under.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Plain,
    Urgent,
    /// Of the check of every size, so that no other message stands in for a size that was lost.
    Sized,
}

pub struct Way {
    client: UdpClient,
    sink: Sink,
    from: IpAddr,
    to_port: u16,
    sent: u64,
}

impl Way {
    /// Requests from the terminals to the backend, and replies back.
    pub fn both(terminals: &Namespace, backend: &Namespace) -> Result<(Self, Self)> {
        let terminal_socket = bind(terminals, TERMINAL_PORT)?;
        let backend_socket = bind(backend, BACKEND_PORT)?;
        let requests = Self::new(&terminal_socket, TERMINAL.v4, &backend_socket, BACKEND.v4)?;
        let replies = Self::new(&backend_socket, BACKEND.v4, &terminal_socket, TERMINAL.v4)?;
        Ok((requests, replies))
    }

    fn new(sender: &UdpSocket, from: Ipv4Addr, receiver: &UdpSocket, to: Ipv4Addr) -> Result<Self> {
        Ok(Self {
            client: UdpClient::on(sender.try_clone()?, to.into()),
            sink: Sink::on_socket(receiver.try_clone()?, false, None)?,
            from: from.into(),
            to_port: receiver.local_addr()?.port(),
            sent: 0,
        })
    }

    /// A message that makes a frame of this size.
    pub fn message(&self, kind: Kind, frame_size: usize) -> TrafficClass {
        let size = frame_size - HEADERS;
        let mut prefix = Vec::from(if kind == Kind::Urgent { URGENT_KEY } else { "trace" });
        // Random, so that what an earlier frame left in a buffer fails the checksum.
        prefix.resize_with(size - STAMP_SIZE, || fastrand::u8(..));
        TrafficClass { size, port: self.to_port, first_terminal: self.from, ..TrafficClass::new(kind as u8, prefix) }
    }

    /// So many of the shortest messages.
    pub fn short_messages(&self, count: usize) -> Vec<TrafficClass> {
        vec![self.message(Kind::Plain, SHORTEST_FRAME); count]
    }

    /// Sends each message once, back to back.
    pub fn send(&mut self, messages: &[TrafficClass]) -> Result<()> {
        // One at a time, so that no offload takes part.
        let load = Load { count: messages.len() as u64, batch: 1, ..Load::new(messages) };
        self.sent += load.start_from(&self.client)?.wait()?.total();
        Ok(())
    }

    /// Sends each message once, no faster than they arrive. Some may still be on their way afterwards.
    pub fn send_paced(&mut self, messages: &[TrafficClass]) -> Result<()> {
        let mut patience = WINDOW_PATIENCE;
        for window in messages.chunks(WINDOW) {
            let goal = self.received() + window.len() as u64;
            self.send(window)?;
            let received = watch(patience, || Ok(self.received()), |&received| received >= goal)?;
            if received < goal {
                patience = HURRIED;
            }
        }
        Ok(())
    }

    pub fn sent(&self) -> u64 {
        self.sent
    }

    /// Messages that arrived intact, each counted once.
    pub fn received(&self) -> u64 {
        self.sink.total()
    }

    pub fn urgent_received(&self) -> u64 {
        self.sink.received(Kind::Urgent as u8)
    }

    pub fn duplicates(&self) -> u64 {
        self.sink.report().all().duplicates
    }

    /// The frame sizes of the [`Kind::Sized`] messages that have arrived.
    pub fn sizes_received(&self) -> BTreeSet<usize> {
        self.sink.report().class(Kind::Sized as u8).sizes.iter().map(|payload| payload + HEADERS).collect()
    }
}

fn bind(namespace: &Namespace, port: u16) -> Result<UdpSocket> {
    let socket = namespace.enter(|| UdpSocket::bind((Ipv4Addr::UNSPECIFIED, port)))?;
    socket.set_read_timeout(Some(READ_TIMEOUT))?;
    // A NIC that has stopped sending would block a load for ever.
    socket.set_write_timeout(Some(PATIENCE))?;
    Ok(socket)
}
