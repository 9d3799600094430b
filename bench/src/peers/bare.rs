//! The least that an AF_XDP forwarder can do: spin on one RX ring and send each frame on, unread and uncopied.
#![allow(unsafe_code)]

use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use af_xdp::{BindMode, ChunkSize, FRAME_SIZE, RingSizes, Socket, Umem};
use anyhow::{Context, Result};
use floodway_testbed::{TO_BACKEND, TO_TERMINALS, Task, Testbed};
use libbpf_rs::{Link, MapCore, MapFlags, ObjectBuilder};
use nix::net::if_::if_nametoindex;

use super::Forwarder;

const PROGRAM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/redirect.bpf.o"));
/// Every ring can hold every frame.
const FRAMES: u32 = 2048;
const BATCH: u32 = 256;

pub struct Bare {
    _link: Link,
    task: Task<()>,
}

impl Bare {
    pub fn start(testbed: &Testbed, cpu: usize) -> Result<Self> {
        testbed.gateway.enter(|| {
            let umem = Arc::new(Umem::new(FRAMES, ChunkSize::Small)?);
            let terminals = if_nametoindex(TO_TERMINALS)?;
            let backend = if_nametoindex(TO_BACKEND)?;
            let sizes = RingSizes { receive: FRAMES, transmit: FRAMES };
            let mut input = Socket::bind(&umem, terminals, 0, sizes, BindMode::Copy)?;
            let output = Socket::bind(&umem, backend, 0, sizes, BindMode::SharedWith(input.fd()?))?;
            // SAFETY: this loop never reads or writes a frame.
            unsafe { input.fill((0..FRAMES).map(|frame| u64::from(frame) * FRAME_SIZE as u64)) };
            let link = redirect(terminals, &input)?;
            Ok(Self { _link: link, task: Task::spawn(Some(cpu), move |stop| forward(input, output, stop)) })
        })
    }
}

impl Forwarder for Bare {
    fn stop(self: Box<Self>) -> Result<()> {
        self.task.stop()
    }
}

fn redirect(interface: u32, socket: &Socket) -> Result<Link> {
    let object = ObjectBuilder::default().open_memory(PROGRAM)?.load()?;
    let sockets = object.maps().next().context("the XDP program has no map")?;
    sockets.update(&0_u32.to_ne_bytes(), &socket.fd()?.as_raw_fd().to_ne_bytes(), MapFlags::ANY)?;
    let program = object.progs_mut().next().context("the XDP object has no program")?;
    Ok(program.attach_xdp(interface.cast_signed())?)
}

fn forward(mut input: Socket, mut output: Socket, stop: &AtomicBool) -> Result<()> {
    let mut batch = Vec::with_capacity(BATCH as usize);
    let mut sent = Vec::with_capacity(FRAMES as usize);
    while !stop.load(Ordering::Relaxed) {
        input.receive(BATCH, |packet| batch.push(packet));
        // SAFETY: this loop never reads or writes a frame.
        unsafe { output.transmit(batch.drain(..)) };
        if output.unsent() > 0 {
            output.kick(false)?;
        } else {
            input.wake(false);
        }
        output.complete(|address| sent.push(address));
        // SAFETY: as above.
        unsafe { input.fill(sent.drain(..sent.len().min(input.fill_room() as usize))) };
    }
    Ok(())
}
