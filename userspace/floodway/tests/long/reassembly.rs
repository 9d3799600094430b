//! The same random sets of fragments go to the kernel alone, and through floodway. A service must read the same.

use crate::rig::*;
use anyhow::Result;
use fastrand::Rng;
use floodway_testbed::*;
use std::collections::BTreeMap;
use std::net::UdpSocket;
use std::ops::Range;

const END: &[u8] = b"the end";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Flaw {
    None,
    Duplicate,
    Missing,
    /// One fragment reaches back into the one before it, with other bytes.
    Overlap,
    /// A second last fragment lies beyond the end.
    SecondEnd,
    /// A forged fragment comes ahead of the one whose place it takes.
    Forged,
}

const FLAWS: [Flaw; 6] = [Flaw::None, Flaw::Duplicate, Flaw::Missing, Flaw::Overlap, Flaw::SecondEnd, Flaw::Forged];

fn spans(random: &mut Rng, len: usize) -> Vec<Range<usize>> {
    let mut spans = Vec::new();
    let mut start = 0;
    // Linux wants more than the UDP header in an IPv6 datagram's first fragment.
    let least = if len > 6000 { 100 } else { 2 };
    while start < len {
        let end = len.min(start + 8 * random.usize(least..=180));
        spans.push(start..end);
        start = end;
    }
    spans
}

fn fragments(random: &mut Rng, to: Host, number: u32) -> (Flaw, Vec<Vec<u8>>) {
    let longest = if random.u8(..10) == 0 { 65_507 } else { 6000 };
    let payload = payload(number, random.usize(3000..=longest));
    let v6 = random.bool();
    let mut whole = TERMINAL.udp_frame(&to, v6, [9, 514], &payload);
    if !v6 {
        // Without a checksum, nothing would stop a wrong datagram.
        whole[40..42].fill(0);
    }
    let mut other = whole.clone();
    other[100..].iter_mut().for_each(|byte| *byte ^= 0xff);
    let [true_part, forged_part] = [&whole, &other].map(|frame| Fragmenter::new(frame, number));
    let len = true_part.data_len();
    let spans = spans(random, len);
    let mut frames = Vec::from_iter(spans.iter().map(|span| true_part.fragment(span.clone(), span.end == len)));

    let flaw = FLAWS[random.usize(..FLAWS.len())];
    let at = random.usize(1..spans.len() - 1);
    match flaw {
        Flaw::None => {}
        Flaw::Duplicate => frames.push(frames[at].clone()),
        Flaw::Missing => drop(frames.remove(random.usize(..frames.len()))),
        Flaw::Overlap => frames[at] = forged_part.fragment(spans[at].start - 8..spans[at].end, false),
        Flaw::SecondEnd => frames.push(true_part.fragment(len.next_multiple_of(8)..len.next_multiple_of(8) + 8, true)),
        Flaw::Forged => frames.push(forged_part.fragment(spans[at].clone(), false)),
    }
    if random.u8(..4) > 0 {
        random.shuffle(&mut frames);
    }
    (flaw, frames)
}

/// What the service reads of each datagram, by its number.
fn read_all(
    testbed: &Testbed,
    place: Place,
    sets: &[(Flaw, Vec<Vec<u8>>)],
    socket: &UdpSocket,
) -> Result<BTreeMap<u32, Vec<u8>>> {
    let sender = sender(testbed)?;
    let mut read = BTreeMap::new();
    for batch in sets.chunks(20) {
        batch.iter().flat_map(|(_, frames)| frames).try_for_each(|frame| sender.send(frame))?;
        // Each family's messages keep their order.
        for v6 in [false, true] {
            sender.send(&TERMINAL.udp_frame(&place.host(), v6, [9, 514], END))?;
        }
        let mut ends = 0;
        while ends < 2 {
            match receive(socket)? {
                end if end == END => ends += 1,
                payload => assert!(read.insert(u32::from_le_bytes(*payload.first_chunk().unwrap()), payload).is_none()),
            }
        }
    }
    Ok(read)
}

#[test]
fn a_service_reads_the_same_datagrams_as_from_the_kernels_reassembly() -> Result<()> {
    let random = &mut Rng::with_seed(setting("FLOODWAY_SEED", 1)?);
    let count = 200 * setting("FLOODWAY_CASES", 6)? as u32;
    for place in PLACES {
        let sets = Vec::from_iter((0..count).map(|number| fragments(random, place.host(), number)));
        let run = |has_gateway: bool| {
            let testbed = testbed(LinkOptions::default())?;
            let socket = listen(place.namespace(&testbed), 514)?;
            // Or the flawed sets would leave it no room for the sound ones.
            let limits = "ipv4/ipfrag_high_thresh ipv6/ip6frag_high_thresh";
            shell(
                place.namespace(&testbed),
                &format!("for it in {limits}; do echo 2000000000 >/proc/sys/net/$it; done"),
            )?;
            let _gateway = has_gateway.then(|| start(&testbed, &place.keys("unlimited"), "")).transpose()?;
            read_all(&testbed, place, &sets, &socket)
        };
        let [alone, behind] = [run(false)?, run(true)?];
        for (number, (flaw, _)) in (0..).zip(&sets) {
            let lens = [&alone, &behind].map(|read| read.get(&number).map(Vec::len));
            assert!(alone.get(&number) == behind.get(&number), "{place:?}: set {number} with {flaw:?} gives {lens:?}");
            assert!(![Flaw::None, Flaw::Duplicate].contains(flaw) || behind.contains_key(&number));
        }
        println!("{place:?}: {} of {count} sets make a datagram", alone.len());
        assert!(alone.len() < count as usize * 2 / 3);
    }
    Ok(())
}

#[test]
fn fragments_that_come_by_different_queues_meet() -> Result<()> {
    for place in PLACES {
        let testbed = testbed(LinkOptions { queues: 2, mtu: 1500 })?;
        let socket = listen(place.namespace(&testbed), 514)?;
        let gateway = start(&testbed, &place.keys("100000/s"), "[workers]\ncpus = [0, 1]")?;
        let mut senders = [sender(&testbed)?, sender(&testbed)?];
        for (queue, sender) in (0..).zip(&mut senders) {
            sender.aim_at_queue(&testbed.terminals.namespace, testbed.terminals.interface, queue)?;
        }
        for number in 0..100 {
            let from = Host::numbered(1 + number as u8);
            let whole = from.udp_frame(&place.host(), false, [9, 514], &payload(number, 5000));
            let fragments = Fragmenter::new(&whole, number).every(1480);
            fragments.iter().zip(senders.iter().cycle()).try_for_each(|(frame, sender)| sender.send(frame))?;
        }
        let mut read = (0..100).map(|_| receive(&socket)).collect::<Result<Vec<_>>>()?;
        read.sort();
        assert!(read.into_iter().eq((0..100).map(|number| payload(number, 5000))));
        let workers = &gateway.stats()?["workers"];
        assert_eq!([&workers[0]["received"], &workers[1]["received"]], [200, 200]);
    }
    Ok(())
}
