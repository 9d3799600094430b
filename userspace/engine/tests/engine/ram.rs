//! Workers whose frames are in plain memory. The XDP program's tests use them too.

use floodway_engine::rules::Table;
use floodway_engine::settings::Settings;
use floodway_engine::{FRAME_SIZE, Frame, Layout, Memory, Message, Pipeline};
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
    Pipeline::all(settings, layout, &Arc::new(table), || Ram(vec![0; layout.frames(settings) as usize * FRAME_SIZE]))
}

/// Puts the bytes in an idle frame, as the kernel would.
pub fn arrive(worker: &mut Pipeline<Ram>, bytes: &[u8]) -> Message {
    let frame = worker.frames.take().expect("the pool has run dry");
    worker.frames.memory.write(frame, bytes)
}
