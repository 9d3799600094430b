//! Longest-prefix look-up of addresses.

use ipnet::IpNet;
use std::net::IpAddr;

/// Each family's address space, cut into sorted spans of one value.
#[derive(Clone, Debug)]
pub(crate) struct PrefixMap<T> {
    v4: Vec<(u32, T)>,
    v6: Vec<(u128, T)>,
}

impl<T: Copy + PartialEq> PrefixMap<T> {
    /// An address has the value of its longest prefix, or `outside`.
    pub(crate) fn new(prefixes: impl IntoIterator<Item = (IpNet, T)>, outside: T) -> Self {
        let mut v4 = Vec::new();
        let mut v6 = Vec::new();
        for (prefix, value) in prefixes {
            match prefix {
                IpNet::V4(net) => v4.push((net.network().to_bits().into(), net.broadcast().to_bits().into(), value)),
                IpNet::V6(net) => v6.push((net.network().to_bits(), net.broadcast().to_bits(), value)),
            }
        }
        let v4 = spans(v4, outside).into_iter().filter_map(|(start, value)| Some((start.try_into().ok()?, value)));
        Self { v4: v4.collect(), v6: spans(v6, outside) }
    }

    #[inline]
    pub(crate) fn get(&self, address: IpAddr) -> T {
        match address {
            IpAddr::V4(address) => find(&self.v4, address.to_bits()),
            IpAddr::V6(address) => find(&self.v6, address.to_bits()),
        }
    }
}

#[inline]
fn find<A: Ord, T: Copy>(spans: &[(A, T)], address: A) -> T {
    match spans {
        [(_, everywhere)] => *everywhere,
        _ => spans[spans.partition_point(|(start, _)| *start <= address) - 1].1,
    }
}

/// Prefixes nest or are apart, so one pass with a stack of those still open finds every boundary.
fn spans<T: Copy + PartialEq>(mut prefixes: Vec<(u128, u128, T)>, outside: T) -> Vec<(u128, T)> {
    prefixes.sort_by_key(|&(first, last, _)| (first, !last));
    let mut spans = std::collections::BTreeMap::from([(0, outside)]);
    let mut open: Vec<(u128, T)> = Vec::new();
    for prefix in prefixes.into_iter().map(Some).chain([None]) {
        while let Some((last, _)) = open.pop_if(|(last, _)| prefix.is_none_or(|(first, ..)| *last < first)) {
            spans.extend(last.checked_add(1).map(|after| (after, open.last().map_or(outside, |outer| outer.1))));
        }
        if let Some((first, last, value)) = prefix {
            spans.insert(first, value);
            open.push((last, value));
        }
    }
    let mut spans = Vec::from_iter(spans);
    spans.dedup_by_key(|span| span.1);
    spans
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_a_search_of_every_prefix() {
        let mut random = fastrand::Rng::with_seed(1);
        let address = |random: &mut fastrand::Rng| match (random.bool(), random.u8(..)) {
            (true, top) => IpAddr::from([top, 255, 255, 255]),
            (false, top) => IpAddr::from((u128::from(top) << 120).to_be_bytes()),
        };
        for _ in 0..300 {
            let prefixes: Vec<_> = (0..random.usize(..12))
                .map(|value| (IpNet::new(address(&mut random), random.u8(..=8)).unwrap(), value))
                .collect();
            let map = PrefixMap::new(prefixes.clone(), 99);
            for _ in 0..100 {
                let address = address(&mut random);
                let longest =
                    prefixes.iter().filter(|(net, _)| net.contains(&address)).max_by_key(|(net, _)| net.prefix_len());
                assert_eq!(map.get(address), longest.map_or(99, |prefix| prefix.1), "{address} in {prefixes:?}");
            }
        }
    }
}
