//! Every backend's table. Backends with the same rules share one, so a batch that mixes them is still ranked at once.

use super::table::Table;
use crate::limits::MAX_BACKENDS;

/// The tables of a gateway, which are swapped together.
///
/// Their hits are counted in one row: table by table, a count for each rule and then one for no rule.
#[derive(Debug)]
pub struct Tables {
    pub(crate) tables: Vec<Table>,
    /// By backend, the index of its table.
    pub(crate) by_backend: [u8; MAX_BACKENDS],
    /// Where each table's hits start in the row, and where that ends.
    pub(crate) first_hits: Vec<usize>,
}

impl Tables {
    /// `by_backend` has the index of each backend's table.
    pub fn new(tables: Vec<Table>, by_backend: impl IntoIterator<Item = usize>) -> Self {
        let mut first_hits = vec![0];
        for (at, table) in tables.iter().enumerate() {
            first_hits.push(first_hits[at] + table.rules() + 1);
        }
        let mut indexes = [0; MAX_BACKENDS];
        indexes.iter_mut().zip(by_backend).for_each(|(index, table)| *index = table as u8);
        Self { tables, by_backend: indexes, first_hits }
    }

    #[inline]
    pub fn of(&self, backend: usize) -> &Table {
        &self.tables[self.index_of(backend)]
    }

    #[inline]
    pub(crate) fn index_of(&self, backend: usize) -> usize {
        self.by_backend[backend].into()
    }

    /// The length of a row of hits.
    pub fn hit_counts(&self) -> usize {
        self.first_hits[self.tables.len()]
    }
}

/// One table for all backends.
impl From<Table> for Tables {
    fn from(table: Table) -> Self {
        Self::new(vec![table], [])
    }
}
