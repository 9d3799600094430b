//! TCP in full-sized segments passes intact, while floodway steers messages on the same NIC.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use floodway_testbed::BACKEND;
use nix::sys::socket::{getsockopt, setsockopt, sockopt};
use nix::sys::time::TimeVal;

use super::finding::Finding;
use crate::accept::network::Network;
use crate::accept::rig::Rig;
use crate::accept::waiting::ensure_not_interrupted;

/// One block is on its way at a time, so that TCP cannot overflow the NIC's ring and take messages with it.
const BLOCK: usize = 32 << 10;
const BLOCKS: usize = 64;
const MESSAGES_PER_BLOCK: usize = 4;
/// Long enough for several retransmissions.
const TIMEOUT: Duration = Duration::from_secs(3);

pub fn check(rig: &mut Rig<'_>) -> Result<Finding> {
    let (terminal, backend) = connect(rig.network).context("cannot connect through the gateway")?;
    let messages = rig.requests.short_messages(MESSAGES_PER_BLOCK);
    let before = rig.tally()?;
    for block in 0..BLOCKS {
        let after = |direction| format!("after {} KiB toward the {direction}", block * BLOCK / 1024);
        rig.requests.send(&messages)?;
        pass_block(&terminal, &backend).with_context(|| after("backend"))?;
        pass_block(&backend, &terminal).with_context(|| after("terminals"))?;
    }
    let tally = rig.settle(before)?;

    let total = BLOCKS * BLOCK / 1024;
    let segment = getsockopt(&terminal, sockopt::TcpMaxSeg)?;
    let figures = format!("{total} KiB each way intact, in segments of {segment} bytes; messages: {}", tally.summary());
    Ok(Finding::new(tally.is_all_ranked(), figures))
}

/// The terminal's end and the backend's.
fn connect(network: &Network) -> Result<(TcpStream, TcpStream)> {
    let listener = network.backend.enter(|| TcpListener::bind((BACKEND.v4, 0)))?;
    // It bounds `accept` too.
    setsockopt(&listener, sockopt::ReceiveTimeout, &TimeVal::new(TIMEOUT.as_secs() as _, 0))?;
    let address = listener.local_addr()?;
    let terminal = network.terminals.enter(|| TcpStream::connect_timeout(&address, TIMEOUT))?;
    let (backend, _) = listener.accept()?;
    for stream in [&terminal, &backend] {
        stream.set_read_timeout(Some(TIMEOUT))?;
        stream.set_write_timeout(Some(TIMEOUT))?;
        stream.set_nodelay(true)?;
        // One thread writes a whole block before it reads any of it.
        setsockopt(stream, sockopt::SndBufForce, &(4 * BLOCK))?;
    }
    Ok((terminal, backend))
}

fn pass_block(mut from: &TcpStream, mut to: &TcpStream) -> Result<()> {
    ensure_not_interrupted()?;
    let mut sent = vec![0; BLOCK];
    let mut received = vec![0; BLOCK];
    fastrand::fill(&mut sent);
    let crossed = from.write_all(&sent).and_then(|()| to.read_exact(&mut received));
    ensure!(crossed.is_ok(), "the stream stalled");
    ensure!(received == sent, "the stream was corrupted");
    Ok(())
}
