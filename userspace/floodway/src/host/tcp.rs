//! How far a TCP connection has come.
#![allow(unsafe_code)]

use nix::errno::Errno;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;

const TCP_CLOSE_WAIT: u8 = 8;

#[derive(Clone, Copy, Debug)]
pub(crate) struct TcpProgress {
    /// Positions in the stream: what the peer has acknowledged, and what was written.
    pub acknowledged: u64,
    pub written: u64,
    /// The bytes beyond `acknowledged` that the peer has room for, and that the path carries at once.
    pub peer_window: u64,
    pub congestion_window: u64,
    /// Whether segments are on their way, and how long ago the peer last acknowledged anything.
    pub has_in_flight: bool,
    pub since_last_ack: Duration,
    /// Window and keep-alive probes that are unanswered.
    pub probes: u8,
    /// The peer has closed, and has not reset the connection since.
    pub is_half_closed: bool,
}

fn tcp_info(socket: BorrowedFd<'_>) -> io::Result<libc::tcp_info> {
    // SAFETY: it is made of integers.
    let mut info: libc::tcp_info = unsafe { std::mem::zeroed() };
    let mut len = size_of_val(&info) as libc::socklen_t;
    // SAFETY: the pointer and the length describe `info`.
    Errno::result(unsafe {
        libc::getsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_INFO, (&raw mut info).cast(), &raw mut len)
    })?;
    Ok(info)
}

fn unacknowledged(socket: BorrowedFd<'_>) -> io::Result<u64> {
    let mut bytes: libc::c_int = 0;
    // SAFETY: the call writes one `int`.
    Errno::result(unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) })?;
    Ok(bytes as u64)
}

impl TcpProgress {
    pub(crate) fn of(socket: BorrowedFd<'_>) -> io::Result<Self> {
        // Two calls give it, so an acknowledgement must not come between them.
        let (info, unacknowledged) = loop {
            let before = unacknowledged(socket)?;
            let info = tcp_info(socket)?;
            if before == 0 || before == unacknowledged(socket)? {
                break (info, before);
            }
        };
        Ok(Self {
            acknowledged: info.tcpi_bytes_acked,
            written: info.tcpi_bytes_acked + unacknowledged,
            peer_window: info.tcpi_snd_wnd.into(),
            congestion_window: u64::from(info.tcpi_snd_cwnd) * u64::from(info.tcpi_snd_mss),
            has_in_flight: info.tcpi_unacked > 0,
            since_last_ack: Duration::from_millis(info.tcpi_last_ack_recv.into()),
            probes: info.tcpi_probes,
            is_half_closed: info.tcpi_state == TCP_CLOSE_WAIT,
        })
    }
}
