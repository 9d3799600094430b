//! A DNS server that knows every name and is far away.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::Result;
use floodway_testbed::{Namespace, Task};
use nix::sys::socket::{setsockopt, sockopt};

const HEADER: usize = 12;
/// Delays are even within this fraction of their mean, either way.
const SPREAD: f64 = 0.4;
const TICK: Duration = Duration::from_millis(1);
/// The flags of a recursive server's answer, and the counts for one question and one record.
const ANSWER_HEADER: &[u8] = b"\x81\x80\0\x01\0\x01\0\0\0\0";
/// The question's name has the address 203.0.113.9 for a day.
const RECORD: &[u8] = b"\xc0\x0c\0\x01\0\x01\0\x01\x51\x80\0\x04\xcb\0\x71\x09";

pub struct Upstream {
    pub address: SocketAddr,
    task: Task<()>,
}

impl Upstream {
    pub fn start(namespace: &Namespace, delay: Duration) -> Result<Self> {
        let socket = namespace.enter(|| UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)))?;
        socket.set_nonblocking(true)?;
        setsockopt(&socket, sockopt::RcvBufForce, &(4 << 20))?;
        Ok(Self { address: socket.local_addr()?, task: Task::spawn(None, move |stop| serve(&socket, delay, stop)) })
    }

    pub fn stop(self) -> Result<()> {
        self.task.stop()
    }
}

fn serve(socket: &UdpSocket, delay: Duration, stop: &AtomicBool) -> Result<()> {
    let mut waiting = BinaryHeap::new();
    let mut query = [0; 512];
    while !stop.load(Relaxed) {
        let now = Instant::now();
        while let Ok((len, client)) = socket.recv_from(&mut query) {
            let due = now + delay.mul_f64(1.0 + SPREAD * (2.0 * fastrand::f64() - 1.0));
            waiting.extend(answer_to(&query[..len]).map(|answer| Reverse((due, client, answer))));
        }
        while let Some(Reverse((due, client, answer))) = waiting.peek()
            && *due <= now
        {
            socket.send_to(answer, client)?;
            waiting.pop();
        }
        std::thread::sleep(TICK);
    }
    Ok(())
}

fn answer_to(query: &[u8]) -> Option<Vec<u8>> {
    let name_len = query.get(HEADER..)?.iter().position(|&byte| byte == 0)? + 1;
    // The type and the class follow the name.
    let question = query.get(HEADER..HEADER + name_len + 4)?;
    Some([&query[..2], ANSWER_HEADER, question, RECORD].concat())
}
