//! Sending and receiving exact frames.

use std::io::IoSlice;
use std::os::fd::{AsRawFd, OwnedFd};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, MultiHeaders, sendmmsg};
use socket2::Socket;

use super::queue_selector::choose_queue_by_mark;
use super::ring::PacketRing;
use super::socket::{bind, packet_socket};
use crate::network::Namespace;
use crate::task::wait_until;

pub struct RawSocket {
    socket: Socket,
    ring: PacketRing,
    queue_chooser: Option<OwnedFd>,
}

impl RawSocket {
    pub fn open(namespace: &Namespace, interface: &str) -> Result<Self> {
        namespace.enter(|| {
            let socket = packet_socket()?;
            bind(&socket, interface, 0)?;
            Ok(Self { socket, ring: PacketRing::open(interface)?, queue_chooser: None })
        })
    }

    pub fn send(&self, frame: &[u8]) -> Result<()> {
        self.socket.send(frame).map(drop).context("cannot send a frame")
    }

    /// Sends many with one system call. Those that the interface has no room for are lost.
    pub fn send_many(&self, frames: &[Vec<u8>]) -> Result<()> {
        let parts = Vec::from_iter(frames.iter().map(|frame| [IoSlice::new(frame)]));
        let mut headers = MultiHeaders::<()>::preallocate(frames.len(), None);
        match sendmmsg(self.socket.as_raw_fd(), &mut headers, &parts, vec![None; frames.len()], [], MsgFlags::empty()) {
            Ok(_) | Err(Errno::ENOBUFS) => Ok(()),
            Err(error) => Err(error).context("cannot send frames"),
        }
    }

    /// From now on its frames leave on this queue of its interface.
    pub fn aim_at_queue(&mut self, namespace: &Namespace, interface: &str, queue: u32) -> Result<()> {
        self.socket.set_mark(queue + 1)?;
        self.queue_chooser = Some(namespace.enter(|| choose_queue_by_mark(interface))?);
        Ok(())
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
