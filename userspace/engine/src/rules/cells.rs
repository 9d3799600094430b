//! Serialises the tables for XDP, as the array of cells that a BPF map holds.

use super::layout::{CELL_SIZE, CELLS_PER_BACKEND, COUNTS_CELL, OFFSETS_CELL, TableCounts, TableOffsets};
use super::{Table, Tables};
use crate::limits::MAX_BACKENDS;
use zerocopy::IntoBytes;

/// One value of the BPF array that holds the tables.
pub type Cell = [u8; CELL_SIZE];

impl Tables {
    /// The tables as XDP gets them, and the cell at which their counters start: a row of `u64`s for each of `workers`.
    pub fn cells(&self, workers: usize) -> (Vec<Cell>, usize) {
        let mut cells = vec![Cell::default(); CELLS_PER_BACKEND * MAX_BACKENDS];
        let offsets: Vec<TableOffsets> = self.tables.iter().map(|table| table.append_to(&mut cells)).collect();
        let hits_cell = append(&mut cells, vec![0u64; workers * self.hit_counts()].as_bytes());
        for (backend, own_cells) in cells.chunks_mut(CELLS_PER_BACKEND).take(MAX_BACKENDS).enumerate() {
            let index = self.index_of(backend);
            let table = &self.tables[index];
            let counts = TableCounts {
                rules: table.rules() as u32,
                xdp_rules: table.xdp_rules as u32,
                subtables: table.subtables.len() as u32,
                hits_cell,
                hits_per_row: self.hit_counts() as u32,
                first_hit: self.first_hits[index] as u32,
                padding: Default::default(),
            };
            own_cells[OFFSETS_CELL].copy_from_slice(offsets[index].as_bytes());
            own_cells[COUNTS_CELL].copy_from_slice(counts.as_bytes());
        }
        (cells, hits_cell as usize)
    }
}

impl Table {
    fn append_to(&self, cells: &mut Vec<Cell>) -> TableOffsets {
        TableOffsets {
            subtables: append(cells, self.subtables.as_bytes()),
            key_fields: append(cells, self.key_fields.as_bytes()),
            displacements: append(cells, self.displacements.as_bytes()),
            slots: append(cells, self.slots.as_bytes()),
            candidates: append(cells, self.candidates.as_bytes()),
            rules: append(cells, self.rules.as_bytes()),
            checks: append(cells, self.checks.as_bytes()),
            patterns: append(cells, self.patterns.as_bytes()),
        }
    }
}

/// Adds the bytes in new cells, and says which is the first of them.
fn append(cells: &mut Vec<Cell>, bytes: &[u8]) -> u32 {
    let start = cells.len();
    cells.resize(start + bytes.len().div_ceil(CELL_SIZE), Cell::default());
    cells[start..].as_flattened_mut()[..bytes.len()].copy_from_slice(bytes);
    start as u32
}
