//! Longest-prefix look-up of addresses.

use ipnet::IpNet;
use std::net::IpAddr;

/// Each family's address space, cut into sorted spans of one value.
#[derive(Clone, Debug)]
pub(super) struct PrefixMap<T> {
    v4: Vec<Span<u32, T>>,
    v6: Vec<Span<u128, T>>,
}

/// The addresses from `start` up to the next span.
#[derive(Clone, Debug)]
struct Span<A, T> {
    start: A,
    value: T,
}

/// A prefix as its first and last address.
#[derive(Clone, Copy)]
struct AddressRange<T> {
    first: u128,
    last: u128,
    value: T,
}

impl<T: Copy + PartialEq> PrefixMap<T> {
    /// An address has the value of its longest prefix, or `outside`.
    pub(super) fn new(prefixes: impl IntoIterator<Item = (IpNet, T)>, outside: T) -> Self {
        let mut v4 = Vec::new();
        let mut v6 = Vec::new();
        for (prefix, value) in prefixes {
            let range = |first, last| AddressRange { first, last, value };
            match prefix {
                IpNet::V4(net) => v4.push(range(net.network().to_bits().into(), net.broadcast().to_bits().into())),
                IpNet::V6(net) => v6.push(range(net.network().to_bits(), net.broadcast().to_bits())),
            }
        }
        let narrow = |span: Span<u128, T>| Some(Span { start: span.start.try_into().ok()?, value: span.value });
        Self { v4: spans(v4, outside).into_iter().filter_map(narrow).collect(), v6: spans(v6, outside) }
    }

    #[inline]
    pub(super) fn get(&self, address: IpAddr) -> T {
        match address {
            IpAddr::V4(address) => find(&self.v4, address.to_bits()),
            IpAddr::V6(address) => find(&self.v6, address.to_bits()),
        }
    }
}

#[inline]
fn find<A: Ord, T: Copy>(spans: &[Span<A, T>], address: A) -> T {
    match spans {
        [everywhere] => everywhere.value,
        _ => spans[spans.partition_point(|span| span.start <= address) - 1].value,
    }
}

/// Prefixes nest or are apart, so one pass with a stack of those still open finds every boundary.
fn spans<T: Copy + PartialEq>(mut ranges: Vec<AddressRange<T>>, outside: T) -> Vec<Span<u128, T>> {
    ranges.sort_by_key(|range| (range.first, std::cmp::Reverse(range.last)));
    let mut boundaries = std::collections::BTreeMap::from([(0, outside)]);
    let mut open: Vec<AddressRange<T>> = Vec::new();
    // The final `None` closes all that are still open.
    for next in ranges.into_iter().map(Some).chain([None]) {
        while let Some(closed) = open.pop_if(|inner| next.is_none_or(|next| inner.last < next.first)) {
            if let Some(after) = closed.last.checked_add(1) {
                boundaries.insert(after, open.last().map_or(outside, |outer| outer.value));
            }
        }
        if let Some(range) = next {
            boundaries.insert(range.first, range.value);
            open.push(range);
        }
    }
    let mut spans: Vec<_> = boundaries.into_iter().map(|(start, value)| Span { start, value }).collect();
    spans.dedup_by_key(|span| span.value);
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
