//! Workers whose frames are in plain memory. The XDP program's tests use them too.

use floodway_engine::rules::Table;
use floodway_engine::settings::Settings;
use floodway_engine::{FRAME_SIZE, Frame, Layout, MAX_MESSAGE, Memory, Message, Pipeline};
use std::sync::Arc;

/// Each worker has its own.
pub struct Ram(Vec<u8>);

impl Memory for Ram {
    fn frame<'a>(&'a self, frame: &'a Frame) -> &'a [u8; FRAME_SIZE] {
        &self.0.as_chunks().0[frame.index() as usize]
    }

    fn frame_mut<'a>(&'a mut self, frame: &'a mut Frame) -> &'a mut [u8; FRAME_SIZE] {
        &mut self.0.as_chunks_mut().0[frame.index() as usize]
    }
}

pub fn workers(settings: &Settings, layout: &Layout, table: Table) -> Vec<Pipeline<Ram>> {
    Pipeline::all(settings, layout, &Arc::new(table.into()), || {
        Ram(vec![0; layout.frames(settings) as usize * FRAME_SIZE])
    })
}

/// Puts the bytes in idle frames, as the kernel would.
pub fn arrive(worker: &mut Pipeline<Ram>, bytes: &[u8]) -> Message {
    arrive_in(std::slice::from_mut(worker), 0, bytes)
}

/// The same for one of several workers. The bytes go into the memory of each, as they would share a UMEM.
pub fn arrive_in(workers: &mut [Pipeline<Ram>], worker: usize, bytes: &[u8]) -> Message {
    let buffer = |workers: &mut [Pipeline<Ram>], bytes: &[u8]| {
        let frame = workers[worker].frames.take().expect("the pool has run dry");
        let empty = Message { frame, start: 0, len: 0 };
        workers.iter_mut().fold(empty, |message, each| each.frames.memory.write(message.frame, bytes))
    };
    if bytes.len() <= MAX_MESSAGE {
        return buffer(workers, bytes);
    }
    let mut buffers = None;
    for part in bytes.chunks(MAX_MESSAGE) {
        let part = buffer(workers, part);
        buffers = Some(workers[worker].frames.add_buffer(buffers, part));
    }
    workers[worker].finish_jumbo(buffers.unwrap())
}
