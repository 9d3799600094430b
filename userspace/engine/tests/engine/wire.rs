//! Random datagrams, the frames that carry them, and a plain reading of those. The XDP program's tests use it too.

use fastrand::Rng;
use std::net::IpAddr;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Datagram {
    /// Source, then destination.
    pub addresses: [IpAddr; 2],
    pub ports: [u16; 2],
    pub dscp: u8,
    pub vlan: Option<u16>,
    pub payload: Vec<u8>,
}

pub fn pick<T: Clone>(random: &mut Rng, items: &[T]) -> T {
    items[random.usize(..items.len())].clone()
}

/// Mostly from a few that differ in little: in case, in the bit that case is, or in being a digit.
pub fn byte(random: &mut Rng) -> u8 {
    if random.u8(..8) == 0 { random.u8(..) } else { pick(random, b"aAbBzZ@`[{0019/:\x10 \0\xb1\xff") }
}

/// From few enough that random prefixes of them nest.
pub fn address(random: &mut Rng, v6: bool) -> IpAddr {
    let mut part = || pick(random, &[0u8, 1, 128, 255]);
    if v6 {
        [0x20, 1, 0xd, 0xb8, 0, 0, 0, part(), part(), 0, 0, 0, 0, 0, 0, part()].into()
    } else {
        [10, 0, part(), part()].into()
    }
}

pub fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

impl Datagram {
    pub fn random(random: &mut Rng, ports: &[u16]) -> Self {
        let v6 = random.bool();
        let longest = pick(random, &[4, 20, 100, 300, 1500]);
        let mut payload: Vec<u8> = (0..random.usize(..longest)).map(|_| byte(random)).collect();
        let digits = if random.u8(..4) == 0 { random.usize(..24) } else { 0 };
        payload.iter_mut().skip(random.usize(..3)).take(digits).for_each(|byte| *byte = random.u8(b'0'..=b'9'));
        Self {
            addresses: [(); 2].map(|()| address(random, v6)),
            ports: [(); 2].map(|()| pick(random, ports)),
            dscp: pick(random, &[0, 1, 46, 63]),
            vlan: pick(random, &[None, None, Some(0), Some(7), Some(4095)]),
            payload,
        }
    }

    /// With random tags, options, extension headers and padding. Also says where the UDP header is.
    pub fn frame(&self, random: &mut Rng) -> (Vec<u8>, usize) {
        let be = |number: usize| (number as u16).to_be_bytes();
        let mut frame = vec![2, 0, 0, 0, 0, 1, 2, 0, 0, 0, 0, 2];
        for id in self.vlan.into_iter().chain(self.vlan.filter(|_| random.bool()).map(|_| random.u16(..4096))) {
            frame.extend([pick(random, &[0x8100, 0x88a8]), id | random.u16(..16) << 12].map(u16::to_be_bytes).concat());
        }
        // IP may carry bytes beyond the datagram's end.
        let udp_len = 8 + self.payload.len();
        let trailer = pick(random, &[0, 0, 0, 3]);
        let class = self.dscp << 2 | random.u8(..4);
        let mut extras = Vec::new();
        if self.addresses[0].is_ipv4() {
            extras.resize(4 * pick(random, &[0, 0, 1, 10]), 1);
            frame.extend([8, 0, 0x45 + extras.len() as u8 / 4, class]);
            frame.extend(be(20 + extras.len() + udp_len + trailer));
            frame.extend([0, 0, pick(random, &[0, 0x40]), 0, 64, 17, 0, 0]);
        } else {
            let mut next = 17;
            for _ in 0..pick(random, &[0, 0, 1, 2, 8]) {
                let (kind, len, size) = pick(random, &[(0, 0, 8), (43, 1, 16), (44, 0, 8), (60, 0, 8), (51, 2, 16)]);
                extras.splice(..0, [next, len].into_iter().chain(vec![0; size - 2]));
                next = kind;
            }
            frame.extend([0x86, 0xdd, 0x60 | class >> 4, class << 4 | random.u8(..16), 0, 0]);
            frame.extend(be(extras.len() + udp_len + trailer));
            frame.extend([next, 64]);
        }
        frame.extend(self.addresses.into_iter().flat_map(octets).chain(extras));
        let udp = frame.len();
        frame.extend([self.ports[0].into(), self.ports[1].into(), udp_len, 0].map(be).concat());
        frame.extend(&self.payload);
        frame.extend((0..trailer + pick(random, &[0, 1, 18])).map(|_| byte(random)));
        (frame, udp)
    }

    /// As [`frame`](Self::frame), then cut short or changed in its headers.
    pub fn damaged_frame(&self, random: &mut Rng) -> Vec<u8> {
        let (mut frame, udp) = self.frame(random);
        for _ in 0..random.usize(..4) {
            let end = pick(random, &[32, udp + 8]);
            let at = random.usize(12..end);
            let near = frame[at].wrapping_add_signed(random.i8(-8..=8));
            frame[at] = if random.bool() { near } else { pick(random, &[0, 0x20, 17, 44, 51, 0x81, 0xff]) };
        }
        let lengths = [frame.len(), frame.len(), frame.len() - random.usize(..20), random.usize(..udp + 9)];
        frame.truncate(pick(random, &lengths));
        frame
    }

    pub fn read(frame: &[u8]) -> Option<Self> {
        let be = |bytes: &[u8], at: usize| Some(u16::from_be_bytes([*bytes.get(at)?, *bytes.get(at + 1)?]));
        let mut rest = frame.get(12..)?;
        let mut tags = Vec::new();
        while tags.len() < 2 && matches!(be(rest, 0)?, 0x8100 | 0x88a8) {
            tags.push(be(rest, 2)? % 4096);
            rest = &rest[4..];
        }
        let ip = rest.get(2..)?;
        let (addresses, dscp, udp) = match (be(rest, 0)?, ip.first()? >> 4) {
            (0x0800, 4) if ip[0] % 16 >= 5 && *ip.get(9)? == 17 && be(ip, 6)? % 0x4000 == 0 => {
                let udp = ip.get(usize::from(ip[0] % 16) * 4..be(ip, 2)?.into())?;
                ([12, 16].map(|at| IpAddr::from(<[u8; 4]>::try_from(&ip[at..at + 4]).unwrap())), ip[1] / 4, udp)
            }
            (0x86dd, 6) => {
                let mut udp = ip.get(40..40 + usize::from(be(ip, 4)?))?;
                let mut next = ip[6];
                for _ in 0..8 {
                    let size = match next {
                        0 | 43 | 60 => 8 + 8 * usize::from(*udp.get(1)?),
                        44 if be(udp, 2)? & 0xfff9 == 0 => 8,
                        51 => 8 + 4 * usize::from(*udp.get(1)?),
                        _ => break,
                    };
                    next = udp[0];
                    udp = udp.get(size..)?;
                }
                let addresses = [8, 24].map(|at| IpAddr::from(<[u8; 16]>::try_from(&ip[at..at + 16]).unwrap()));
                (addresses, (be(ip, 0)? / 64 % 64) as u8, (next == 17).then_some(udp)?)
            }
            _ => return None,
        };
        let payload = udp.get(8..be(udp, 4)?.into())?.to_vec();
        Some(Self { addresses, ports: [be(udp, 0)?, be(udp, 2)?], dscp, vlan: tags.first().copied(), payload })
    }
}
