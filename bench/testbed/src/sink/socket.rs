//! A sink on an ordinary UDP socket, which takes no privileges.

use std::io::IoSliceMut;
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::sys::socket::{ControlMessageOwned as Cmsg, MsgFlags, SockaddrStorage, recvmsg, setsockopt, sockopt};
use nix::sys::time::TimeSpec;

use super::counter::FlowKey;
use super::{POLL_INTERVAL, Sink, lock};
use crate::stamp::{self, Stamp};

impl Sink {
    /// Counts what is sent from now on and arrives at an ordinary socket: a load itself, or `answers` to it.
    ///
    /// If the socket has a read timeout, the sink blocks on it instead of polling, which spares a slow machine.
    pub fn on_socket(socket: UdpSocket, answers: bool, cpu: Option<usize>) -> Result<Self> {
        setsockopt(&socket, sockopt::ReceiveTimestampns, &true)?;
        // An answer's terminal is the address that it came to.
        match socket.local_addr()? {
            SocketAddr::V4(_) => setsockopt(&socket, sockopt::Ipv4PacketInfo, &answers)?,
            SocketAddr::V6(_) => setsockopt(&socket, sockopt::Ipv6RecvPacketInfo, &answers)?,
        }
        // Only root may go beyond `net.core.rmem_max`.
        setsockopt(&socket, sockopt::RcvBufForce, &(64 << 20))
            .or_else(|_| setsockopt(&socket, sockopt::RcvBuf, &(64 << 20)))?;
        let port = socket.local_addr()?.port();
        let flags = if socket.read_timeout()?.is_some() { MsgFlags::empty() } else { MsgFlags::MSG_DONTWAIT };
        let dropped_before = socket_drops(&socket)?;
        let sink = Self::spawn(cpu, move |counter, stop| {
            let mut buffer = vec![0; 1 << 16];
            let mut control = nix::cmsg_space!(TimeSpec, libc::in6_pktinfo);
            while !stop.load(Ordering::Relaxed) {
                let mut slices = [IoSliceMut::new(&mut buffer)];
                let message = recvmsg::<SockaddrStorage>(socket.as_raw_fd(), &mut slices, Some(&mut control), flags);
                if matches!(message, Err(Errno::EAGAIN | Errno::EINTR)) {
                    sleep(POLL_INTERVAL / 5);
                    continue;
                }
                let message = message?;
                let size = message.bytes;
                let mut time = stamp::now();
                let mut terminal =
                    message.address.as_ref().and_then(socket_address).context("a datagram has a source")?;
                for cmsg in message.cmsgs()? {
                    match cmsg {
                        Cmsg::ScmTimestampns(at) => time = Duration::from(at).as_nanos() as u64,
                        Cmsg::Ipv4PacketInfo(to) => terminal.set_ip(to.ipi_addr.s_addr.to_ne_bytes().into()),
                        Cmsg::Ipv6PacketInfo(to) => terminal.set_ip(to.ipi6_addr.s6_addr.into()),
                        _ => {}
                    }
                }
                if let Some(stamp) = Stamp::read(&buffer[..size]) {
                    lock(counter).record(&stamp, FlowKey { terminal, backend_port: port, size }, time);
                }
            }
            lock(counter).overflowed = socket_drops(&socket)?.wrapping_sub(dropped_before).into();
            Ok(())
        });
        Ok(sink.starting_now())
    }
}

fn socket_address(address: &SockaddrStorage) -> Option<SocketAddr> {
    address.as_sockaddr_in().map(|&v4| v4.into()).or(address.as_sockaddr_in6().map(|&v6| v6.into()))
}

/// How many datagrams have found its buffer full.
#[allow(unsafe_code)]
fn socket_drops(socket: &UdpSocket) -> Result<u32> {
    let mut counts = [0_u32; libc::SK_MEMINFO_DROPS as usize + 1];
    let descriptor = socket.as_raw_fd();
    let mut size = size_of_val(&counts) as libc::socklen_t;
    // SAFETY: the kernel writes at most `size` bytes to `counts`.
    Errno::result(unsafe {
        libc::getsockopt(descriptor, libc::SOL_SOCKET, libc::SO_MEMINFO, counts.as_mut_ptr().cast(), &mut size)
    })?;
    Ok(counts[libc::SK_MEMINFO_DROPS as usize])
}
