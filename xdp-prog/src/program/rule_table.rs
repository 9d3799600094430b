//! Gives XDP the rule tables, and reads the hits that it counts there.

use super::Program;
use crate::mapped_array::MappedArray;
use floodway_engine::rules::{Cell, Tables};
use libbpf_rs::{Error, MapCore, MapFlags, MapHandle, MapType, libbpf_sys};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use zerocopy::IntoBytes;

/// The counters at the end of a table that XDP has: a row for each worker.
pub(super) struct RuleHitCounters {
    /// The whole table.
    words: MappedArray<AtomicU64>,
    first_counter: usize,
    row_len: usize,
}

impl Program {
    /// Swaps all tables at once. When this returns no frame is being judged by the old ones, whose hits it gives back.
    pub fn set_tables(&mut self, tables: &Tables) -> Result<Vec<u64>, Error> {
        let (cells, first_counter_cell) = tables.cells(self.workers);
        let map = create_table_map(cells.len())?;
        let (contents, _) = cells.as_flattened().as_chunks();
        let words = MappedArray::<AtomicU64>::new(&map, contents.len())?;
        for (word, &bytes) in words.iter().zip(contents) {
            word.store(u64::from_ne_bytes(bytes), Relaxed);
        }
        // The kernel waits for every running program before it answers an update of a map of maps.
        self.tables.update(0u32.as_bytes(), map.as_fd().as_raw_fd().as_bytes(), MapFlags::ANY)?;
        let old_hits = self.hits();
        let first_counter = first_counter_cell * size_of::<Cell>() / size_of::<u64>();
        self.hit_counters = Some(RuleHitCounters { words, first_counter, row_len: tables.hit_counts() });
        Ok(old_hits)
    }

    /// The messages that each rule has had dropped or shed here, in the order that [`Tables`] describes.
    pub fn hits(&self) -> Vec<u64> {
        let Some(RuleHitCounters { words, first_counter, row_len }) = &self.hit_counters else { return Vec::new() };
        let rows = || words[*first_counter..].chunks(*row_len).take(self.workers);
        let hits_of = |rule: usize| rows().map(|row| row[rule].load(Relaxed)).sum();
        (0..*row_len).map(hits_of).collect()
    }
}

fn create_table_map(cells: usize) -> Result<MapHandle, Error> {
    let options = libbpf_sys::bpf_map_create_opts {
        sz: size_of::<libbpf_sys::bpf_map_create_opts>() as _,
        map_flags: libbpf_sys::BPF_F_MMAPABLE | libbpf_sys::BPF_F_INNER_MAP,
        ..Default::default()
    };
    let key_size = size_of::<u32>() as u32;
    let value_size = size_of::<Cell>() as u32;
    MapHandle::create(MapType::Array, Some("table"), key_size, value_size, cells as u32, &options)
}
