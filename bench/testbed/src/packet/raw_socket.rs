//! Sending and receiving exact frames.

use anyhow::{Context, Result};
use socket2::Socket;

use super::ring::PacketRing;
use super::socket::{bind, packet_socket};
use crate::network::Namespace;
use crate::task::wait_until;

pub struct RawSocket {
    socket: Socket,
    ring: PacketRing,
}

impl RawSocket {
    pub fn open(namespace: &Namespace, interface: &str) -> Result<Self> {
        namespace.enter(|| {
            let socket = packet_socket()?;
            bind(&socket, interface, 0)?;
            Ok(Self { socket, ring: PacketRing::open(interface)? })
        })
    }

    pub fn send(&self, frame: &[u8]) -> Result<()> {
        self.socket.send(frame).map(drop).context("cannot send a frame")
    }

    /// Waits for at least `count` more frames that are `wanted`, with their tags in place, and discards all others.
    pub fn receive(&mut self, count: usize, wanted: impl Fn(&[u8]) -> bool) -> Result<Vec<Vec<u8>>> {
        let mut frames = Vec::new();
        wait_until(&format!("{count} frames"), || {
            while self.ring.read_block(|frame, _| frames.extend(wanted(frame).then(|| frame.to_vec()))) {}
            frames.len() >= count
        })
        .with_context(|| format!("only {} arrived", frames.len()))?;
        Ok(frames)
    }
}
