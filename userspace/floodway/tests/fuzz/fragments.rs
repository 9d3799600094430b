//! Reassembly in the real worker. An input is a series of frames, each after its length in one byte.

use crate::frames::seeds;
use crate::mutate::fuzz;
use anyhow::{Result, ensure};
use etherparse::defrag::IpDefragPool;
use etherparse::{LaxSlicedPacket, SlicedPacket};
use floodway::Config;
use floodway::offline::OfflineGateway;
use floodway_engine::{Fragment, PerDirection, REASSEMBLY_TIMEOUT};
use floodway_testbed::Fragmenter;

fn frames(mut input: &[u8]) -> Vec<&[u8]> {
    let next = || {
        let len = usize::from(*input.split_off_first()?);
        input.split_off(..len)
    };
    std::iter::from_fn(next).filter(|frame| !frame.is_empty()).take(64).collect()
}

/// Each datagram that is long enough in three fragments, in order and not.
fn seed_inputs() -> Vec<Vec<u8>> {
    let mut inputs = Vec::new();
    for whole in seeds().iter().filter(|frame| Fragmenter::new(frame, 7).data_len() > 40) {
        let fragments = Fragmenter::new(whole, 7).every(24);
        for order in [[0, 1, 2], [2, 0, 1]] {
            let ordered = order.iter().filter_map(|&at| fragments.get(at));
            inputs.push(ordered.flat_map(|frame| [&[frame.len() as u8], &frame[..]].concat()).collect());
        }
    }
    inputs
}

/// Whether another implementation makes one datagram of the fragments, with the last and not before. None if it does
/// not read such headers.
fn completes(fragments: &[Vec<u8>]) -> Option<bool> {
    let mut pool = IpDefragPool::<(), ()>::new();
    let mut outcomes = Vec::new();
    for fragment in fragments {
        let sliced = SlicedPacket::from_ethernet(fragment).ok()?;
        // It would take what follows a later fragment's header for more headers.
        let payload = LaxSlicedPacket::from_ethernet(fragment).ok()?.ip_payload()?.ip_number;
        (payload == etherparse::IpNumber::UDP && !is_followed_by_headers(fragment)).then_some(())?;
        outcomes.push(pool.process_sliced_packet(&sliced, (), ()).map(|whole| whole.is_some()).ok());
    }
    Some(outcomes.pop() == Some(Some(true)) && outcomes.iter().all(|&outcome| outcome == Some(false)))
}

fn is_followed_by_headers(fragment: &[u8]) -> bool {
    let ip = (14..).step_by(4).find(|&ip| ![[0x81, 0], [0x88, 0xa8]].contains(&[fragment[ip - 2], fragment[ip - 1]]));
    ip.is_some_and(|ip| fragment[ip] >> 4 == 6 && (fragment[ip + 6], fragment[ip + 40]) != (44, 17))
}

#[test]
fn only_sets_that_another_reassembler_completes_leave_and_no_frame_is_kept() -> Result<()> {
    let config = Config::parse(
        "terminals = { interface = 'in', from = 'any' }\npool = { frames = 1024 }\npriority = [{ name = 'all' }]\n\
         backend = [{ name = 'sink', udp_ports = [514], interface = 'out', rate = 'unlimited' }]",
    )?;
    // SAFETY: there is no other pool.
    #[allow(unsafe_code)]
    let mut gateway = unsafe { OfflineGateway::new(&config, PerDirection { receive: 256, transmit: 256 }) }?;
    let mut now = 1 << 60;
    let mut compared = 0;
    let words: [&[u8]; 8] = [&[0], &[1], &[8], &[17], &[24], &[44], &[0x20], &[0xff, 0xf8]];
    fuzz(seed_inputs(), &words, |input| {
        let arrived = frames(input);
        ensure!(arrived.iter().all(|frame| gateway.terminals.receive(frame)), "the ring has run dry");
        let mut left = Vec::new();
        for _ in 0..3 {
            gateway.worker.poll(now, || now);
            gateway.backends.transmit(u32::MAX, |_, frame| left.push(frame.to_vec()));
            gateway.backends.complete();
            now += REASSEMBLY_TIMEOUT + 1;
        }
        let pipeline = &mut gateway.worker.pipeline;
        ensure!(pipeline.incomplete_frames() == 0 && !pipeline.holds_long(), "frames are kept");

        left.retain(|frame| Fragment::parse(frame).is_some());
        // A datagram's fragments all leave for the MAC address of its first.
        ensure!(left.iter().all(|frame| arrived.iter().any(|it| it.get(6..frame.len()) == Some(&frame[6..]))));
        for set in left.chunk_by(|_, next| !Fragment::parse(next).is_some_and(|it| it.is_first())) {
            let outcome = completes(set);
            ensure!(outcome != Some(false), "{set:02x?} has left");
            compared += usize::from(outcome.is_some());
        }
        Ok(!left.is_empty())
    })?;
    ensure!(compared > 50, "only {compared} sets were compared");
    Ok(())
}
