//! Serialises the table for XDP, as the array of cells that a BPF map holds.

use super::layout::{CELL_SIZE, COUNTS_CELL, FIRST_SUBTABLE_CELL, OFFSETS_CELL, TableCounts, TableOffsets};
use super::table::Table;
use zerocopy::IntoBytes;

/// One value of the BPF array that holds the table.
pub type Cell = [u8; CELL_SIZE];

impl Table {
    /// The table as XDP gets it, and the cell at which its counters start: for each of `workers`, a row with a
    /// `u64` of hits for each rule and then for no rule.
    pub fn cells(&self, workers: usize) -> (Vec<Cell>, usize) {
        let hits = vec![0u64; workers * self.rules.len()];
        let mut cells = vec![Cell::default(); FIRST_SUBTABLE_CELL];
        append(&mut cells, self.subtables.as_bytes());
        let offsets = TableOffsets {
            key_fields: append(&mut cells, self.key_fields.as_bytes()),
            displacements: append(&mut cells, self.displacements.as_bytes()),
            slots: append(&mut cells, self.slots.as_bytes()),
            candidates: append(&mut cells, self.candidates.as_bytes()),
            rules: append(&mut cells, self.rules.as_bytes()),
            checks: append(&mut cells, self.checks.as_bytes()),
            patterns: append(&mut cells, self.patterns.as_bytes()),
            hits: append(&mut cells, hits.as_bytes()),
        };
        let counts = TableCounts {
            rules: self.rules() as u32,
            xdp_rules: self.xdp_rules as u32,
            subtables: self.subtables.len() as u32,
            padding: Default::default(),
        };
        cells[OFFSETS_CELL].copy_from_slice(offsets.as_bytes());
        cells[COUNTS_CELL].copy_from_slice(counts.as_bytes());
        (cells, offsets.hits as usize)
    }
}

/// Adds the bytes in new cells, and says which is the first of them.
fn append(cells: &mut Vec<Cell>, bytes: &[u8]) -> u32 {
    let start = cells.len();
    cells.resize(start + bytes.len().div_ceil(CELL_SIZE), Cell::default());
    cells[start..].as_flattened_mut()[..bytes.len()].copy_from_slice(bytes);
    start as u32
}
