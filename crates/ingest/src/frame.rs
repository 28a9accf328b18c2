//! Rows that come column by column, already parsed: from Parquet, or from a data frame.

use crate::array::Array;
use crate::cells::{Cell, Row};

/// Any source of typed columns.
pub trait Frame {
    /// Each column's name, and whether it holds single numbers.
    fn columns(&self) -> Vec<(String, bool)>;

    /// The next rows of the columns at these positions, or `None` at the end.
    fn next(&mut self, wanted: &[usize]) -> Result<Option<Vec<Array>>, String>;
}

/// Some rows of a frame.
pub(crate) struct Rows {
    /// By column. Only those that are read are there.
    pub(crate) arrays: Vec<Option<Array>>,
    /// The values of the columns after those.
    pub(crate) partitions: Vec<(String, String)>,
    pub(crate) count: usize,
}

impl Row for (&Rows, usize) {
    #[inline]
    fn cell(&self, column: usize) -> Cell<'_> {
        let &(Rows { arrays, partitions, .. }, row) = self;
        match arrays.get(column) {
            Some(Some(array @ Array { lists: Some(lists), .. })) => {
                lists[row].clone().map_or(Cell::Empty, |range| Cell::List(array, range))
            }
            Some(Some(array)) => array.item(row),
            Some(None) => Cell::Absent,
            None => partition(partitions, column - arrays.len()),
        }
    }
}

pub(crate) fn partition(partitions: &[(String, String)], at: usize) -> Cell<'_> {
    match partitions.get(at).map(|(_, value)| &**value) {
        None => Cell::Absent,
        Some("" | "__HIVE_DEFAULT_PARTITION__") => Cell::Empty,
        Some(value) => Cell::Text(value.as_bytes()),
    }
}
