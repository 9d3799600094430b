//! Counts the UDP datagrams that reach the kernel's stack on an interface. What XDP steers or sheds never does.

use super::packet_socket;
use super::udp_filter::{UdpDestinations, udp_filter};
use nix::errno::Errno;
use socket2::Socket;
use std::io::{self, Read};
use std::os::fd::AsRawFd;

/// More frames than the smallest buffer holds.
const MOST_HELD: usize = 16;

/// A packet socket with hardly any buffer. The kernel counts what does not fit, and copies none of it.
pub(crate) struct UdpCounter(Socket);

#[allow(unsafe_code)]
impl UdpCounter {
    pub(crate) fn open(interface: u32, wanted: &[UdpDestinations]) -> io::Result<Self> {
        let socket = packet_socket::open()?;
        socket.set_recv_buffer_size(0)?;
        // The kernel limits a filter's size, and one that takes less is better than none.
        let attach = |most| socket.attach_filter(&udp_filter(wanted, most));
        attach(u8::MAX).or_else(|_| attach(16)).or_else(|_| attach(1))?;

        // Unlike a filter, this spares the kernel a copy of each frame that leaves.
        let on: libc::c_int = 1;
        let size = size_of_val(&on) as libc::socklen_t;
        // SAFETY: the kernel reads `size` bytes of `on`.
        Errno::result(unsafe {
            let option = libc::PACKET_IGNORE_OUTGOING;
            libc::setsockopt(socket.as_raw_fd(), libc::SOL_PACKET, option, (&raw const on).cast(), size)
        })?;

        packet_socket::bind(&socket, interface).map(|()| Self(socket))
    }

    /// How many have come since the last time.
    pub(crate) fn take(&self) -> io::Result<u64> {
        // A frame that stayed would keep a page of the driver's.
        (0..MOST_HELD).map_while(|_| (&self.0).read(&mut [0]).ok()).for_each(drop);
        let mut counts = libc::tpacket_stats { tp_packets: 0, tp_drops: 0 };
        let mut size = size_of_val(&counts) as libc::socklen_t;
        // SAFETY: the kernel writes at most `size` bytes to `counts`.
        Errno::result(unsafe {
            let option = libc::PACKET_STATISTICS;
            libc::getsockopt(self.0.as_raw_fd(), libc::SOL_PACKET, option, (&raw mut counts).cast(), &mut size)
        })?;
        // It includes the drops.
        Ok(counts.tp_packets.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::Interfaces;
    use anyhow::Result;
    use etherparse::PacketBuilder;
    use floodway_testbed::{RawSocket, TO_TERMINALS, Testbed};
    use std::net::{IpAddr, SocketAddr};

    fn frame(to: &str) -> Vec<u8> {
        let to: SocketAddr = to.parse().unwrap();
        let ethernet = PacketBuilder::ethernet2([2; 6], [4; 6]);
        let ip = match to.ip() {
            IpAddr::V4(address) => ethernet.ipv4([9; 4], address.octets(), 64),
            IpAddr::V6(address) => ethernet.ipv6([9; 16], address.octets(), 64),
        };
        let mut frame = Vec::new();
        ip.udp(514, to.port()).write(&mut frame, &[0; 32]).unwrap();
        frame
    }

    fn with(mut frame: Vec<u8>, replaced: std::ops::Range<usize>, bytes: &[u8]) -> Vec<u8> {
        frame.splice(replaced, bytes.iter().copied());
        frame
    }

    #[test]
    fn it_counts_only_sound_datagrams_that_arrive_for_the_ports_and_addresses() -> Result<()> {
        let testbed = Testbed::new()?;
        let destinations = |ports, addresses: &[&str]| UdpDestinations {
            ports,
            addresses: addresses.iter().map(|net| net.parse().unwrap()).collect(),
        };
        let wanted = [
            destinations(vec![53, 514], &["192.0.2.128/25", "2001:db8:0:100::/56"]),
            // Too many for one filter.
            destinations((1000..9000).collect(), &["0.0.0.0/0"; 300]),
        ];
        let open = || UdpCounter::open(Interfaces::open()?.named(TO_TERMINALS)?.index, &wanted);
        let counter = testbed.gateway.enter(open)?;
        let terminal = RawSocket::open(&testbed.terminals.namespace, testbed.terminals.interface)?;
        let mut bridge = RawSocket::open(&testbed.backend.namespace, testbed.backend.interface)?;

        let v4 = || frame("192.0.2.200:514");
        let v6 = || frame("[2001:db8:0:1ff::1]:53");
        let v6_fragment = |offset| with(with(v6(), 20..21, &[44]), 54..54, &[17, 0, offset, 1, 0, 0, 0, 7]);
        let cases = [
            ("IPv4", v4(), 1),
            ("IPv6", v6(), 1),
            ("the second backend", frame("203.0.113.1:1000"), 1),
            ("a tag", with(v4(), 12..12, &[0x81, 0, 0, 7]), 1),
            ("a first fragment", with(v4(), 20..21, &[0x20]), 1),
            ("a first IPv6 fragment", v6_fragment(0), 1),
            ("a later fragment", with(v4(), 20..21, &[0x21]), 0),
            ("a later IPv6 fragment", v6_fragment(1), 0),
            ("another port", frame("192.0.2.200:515"), 0),
            ("another address", frame("192.0.2.127:514"), 0),
            ("another IPv6 address", frame("[2001:db8:0:200::1]:514"), 0),
            ("another family", frame("[2001:db8:0:100::1]:1000"), 0),
            ("TCP", with(v4(), 23..24, &[6]), 0),
            ("a wrong length", with(v4(), 39..40, &[41]), 0),
            ("a cut frame", v6()[..80].to_vec(), 0),
        ];
        // The bridge has passed each frame by the time that it passes this one.
        let marker = with(v4(), 12..14, &[0x88, 0xb5]);
        floodway_testbed::pin(0)?;
        for (what, frame, expected) in cases {
            (0..40).try_for_each(|_| terminal.send(&frame))?;
            terminal.send(&marker)?;
            bridge.receive(1, |frame| frame == marker)?;
            assert_eq!(counter.take()?, 40 * expected, "{what}");
        }
        RawSocket::open(&testbed.gateway, TO_TERMINALS)?.send(&v4())?;
        assert_eq!(counter.take()?, 0);
        Ok(())
    }
}
