//! Classic BPF that takes UDP datagrams by their ports and addresses.

use ipnet::IpNet;
use libc::{BPF_ABS, BPF_B, BPF_H, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_LD, BPF_W, BPF_X};
use socket2::SockFilter;

/// Where the headers start in a frame.
const IP: u32 = 14;
const AFTER_V4: u32 = IP + 20;
const AFTER_V6: u32 = IP + 40;
const UDP_HEADER: u32 = 8;
const FRAGMENT_HEADER: u32 = 8;

/// Any of these ports, at any of these addresses.
pub(crate) struct UdpDestinations {
    pub ports: Vec<u16>,
    pub addresses: Vec<IpNet>,
}

type Code = Vec<SockFilter>;
/// Code that skips the instruction after it if something holds.
type Test = Code;

fn instruction(code: u32, operand: u32) -> SockFilter {
    SockFilter::new(code as u16, 0, 0, operand)
}

fn load(size: u32, at: u32) -> SockFilter {
    instruction(BPF_LD | size | BPF_ABS, at)
}

fn skip_if(comparison: u32, operand: u32, instructions: u8) -> SockFilter {
    SockFilter::new((BPF_JMP | comparison) as u16, instructions, 0, operand)
}

fn equals(size: u32, at: u32, value: u32) -> Test {
    vec![load(size, at), skip_if(BPF_JEQ, value, 1)]
}

fn has_bits(size: u32, at: u32, mask: u32, value: u32) -> Test {
    vec![load(size, at), instruction(libc::BPF_ALU | libc::BPF_AND, mask), skip_if(BPF_JEQ, value, 1)]
}

/// Runs `body` if all tests hold, and goes on after it.
fn when(tests: impl IntoIterator<Item = Test, IntoIter: DoubleEndedIterator>, body: Code) -> Code {
    tests.into_iter().rfold(body, |rest, mut test| {
        test.push(instruction(BPF_JMP | libc::BPF_JA, rest.len() as u32));
        test.extend(rest);
        test
    })
}

/// The lengths in the UDP header, in the IP header and of the frame agree. IP's also covers `ip_extra` bytes.
fn is_whole(udp: u32, ip_length_at: u32, ip_extra: u32) -> [Test; 3] {
    let udp_length = || load(BPF_H, udp + 4);
    let compare = |extra, other, comparison| {
        let add = instruction(libc::BPF_ALU | libc::BPF_ADD, extra);
        let keep = instruction(libc::BPF_MISC | libc::BPF_TAX, 0);
        vec![udp_length(), add, keep, other, skip_if(comparison | BPF_X, 0, 1)]
    };
    [
        vec![udp_length(), skip_if(BPF_JGE, UDP_HEADER, 1)],
        compare(ip_extra, load(BPF_H, ip_length_at), BPF_JEQ),
        compare(udp, instruction(BPF_LD | BPF_W | libc::BPF_LEN, 0), BPF_JGE),
    ]
}

fn has_port(at: u32, ports: &[u16]) -> Test {
    let comparisons = (1..=ports.len() as u8).rev().zip(ports).map(|(left, &port)| skip_if(BPF_JEQ, port.into(), left));
    [load(BPF_H, at)].into_iter().chain(comparisons).collect()
}

fn has_address(net: &IpNet) -> Vec<Test> {
    let (at, mask, address) = match net {
        IpNet::V4(net) => (IP + 16, net.netmask().octets().to_vec(), net.network().octets().to_vec()),
        IpNet::V6(net) => (IP + 24, net.netmask().octets().to_vec(), net.network().octets().to_vec()),
    };
    let word = |bytes: &[u8], index: usize| u32::from_be_bytes(bytes.as_chunks().0[index]);
    let words = 0..usize::from(net.prefix_len()).div_ceil(32);
    words.map(|index| has_bits(BPF_W, at + 4 * index as u32, word(&mask, index), word(&address, index))).collect()
}

/// Takes what this host sends from these `ports`, up to `len` bytes of each. If they are many, any between them will do.
pub(super) fn reply_filter(ports: &[u16], len: u32) -> Code {
    // Loads from here on are relative to the IP header, whatever tags the frame has.
    let ip = libc::SKF_NET_OFF as u32;
    let udp = libc::IPPROTO_UDP as u32;
    let take = |udp_header: u32| {
        let tests = match ports {
            [first, .., last] if ports.len() > u8::MAX.into() => vec![
                vec![load(BPF_H, udp_header), skip_if(BPF_JGE, (*first).into(), 1)],
                vec![SockFilter::new((BPF_JMP | libc::BPF_JGT) as u16, 0, 1, (*last).into())],
            ],
            _ => vec![has_port(udp_header, ports)],
        };
        when(tests, vec![instruction(libc::BPF_RET, len)])
    };
    let is_v4 = [equals(BPF_B, ip, 0x45), equals(BPF_B, ip + 9, udp), has_bits(BPF_H, ip + 6, 0x1fff, 0)];
    let mut v6 = when([equals(BPF_B, ip + 6, udp)], take(ip + 40));
    v6.extend(when(is_first_v6_fragment(ip), take(ip + 40 + FRAGMENT_HEADER)));
    let mut sent = when(is_v4, take(ip + 20));
    sent.extend(when([has_bits(BPF_B, ip, 0xf0, 0x60)], v6));
    let packet_type = (libc::SKF_AD_OFF + libc::SKF_AD_PKTTYPE) as u32;
    let mut code = when([equals(BPF_W, packet_type, libc::PACKET_OUTGOING.into())], sent);
    code.push(instruction(libc::BPF_RET, 0));
    code
}

/// Of a UDP datagram whose IPv6 header is at `ip`.
fn is_first_v6_fragment(ip: u32) -> [Test; 3] {
    [
        equals(BPF_B, ip + 6, libc::IPPROTO_FRAGMENT as u32),
        equals(BPF_B, ip + 40, libc::IPPROTO_UDP as u32),
        has_bits(BPF_H, ip + 42, 0xfff8, 0),
    ]
}

/// Takes what arrives for these destinations. It looks for the first `most` ports of each, and as many addresses of
/// each family.
///
/// It takes nothing that XDP would disregard, and does miss some that XDP counts: those with IP options, extension
/// headers or a second VLAN tag, and all fragments but the first. The kernel has removed the first tag by then.
pub(super) fn udp_filter(wanted: &[UdpDestinations], most: u8) -> Code {
    let take_wanted = |udp: u32, is_v6: bool| -> Code {
        let take = |UdpDestinations { ports, addresses }: &UdpDestinations| {
            let addresses = addresses.iter().filter(|net| net.addr().is_ipv6() == is_v6).take(most.into());
            let body = addresses.flat_map(|net| when(has_address(net), vec![instruction(libc::BPF_RET, 1)]));
            when([has_port(udp + 2, &ports[..ports.len().min(most.into())])], body.collect())
        };
        wanted.iter().flat_map(take).collect()
    };
    let udp = libc::IPPROTO_UDP as u32;
    let ether_type = |wanted: i32| equals(BPF_H, IP - 2, wanted as u32);

    let v4_fragment_is = |flag_and_offset| [has_bits(BPF_H, IP + 6, 0x3fff, flag_and_offset)];
    let mut v4 = when(v4_fragment_is(0), when(is_whole(AFTER_V4, IP + 2, AFTER_V4 - IP), take_wanted(AFTER_V4, false)));
    v4.extend(when(v4_fragment_is(0x2000), take_wanted(AFTER_V4, false)));

    let mut v6 = when([equals(BPF_B, IP + 6, udp)], when(is_whole(AFTER_V6, IP + 4, 0), take_wanted(AFTER_V6, true)));
    v6.extend(when(is_first_v6_fragment(IP), take_wanted(AFTER_V6 + FRAGMENT_HEADER, true)));

    let mut code = when([ether_type(libc::ETH_P_IP), equals(BPF_B, IP + 9, udp), equals(BPF_B, IP, 0x45)], v4);
    code.extend(when([ether_type(libc::ETH_P_IPV6), has_bits(BPF_B, IP, 0xf0, 0x60)], v6));
    code.push(instruction(libc::BPF_RET, 0));
    code
}
