//! Rows that come column by column, already parsed: from Parquet, or from a data frame.

use std::ops::Range;

use crate::cells::{Cell, Row};

/// Any source of typed columns.
pub trait Frame {
    /// Each column's name, and whether it holds single numbers.
    fn columns(&self) -> Vec<(String, bool)>;

    /// The next rows of the columns at these positions, or `None` at the end.
    fn next(&mut self, wanted: &[usize]) -> Result<Option<Vec<Array>>, String>;
}

/// The values of one column.
#[allow(missing_docs)]
pub enum Items {
    Signed(Vec<i64>),
    Unsigned(Vec<u64>),
    Single(Vec<f32>),
    Double(Vec<f64>),
    /// Nanoseconds since 1970.
    Times(Vec<i64>),
    /// Where each text starts and the last one ends, and the bytes of all.
    Texts(Vec<usize>, Vec<u8>),
}

/// Some rows of one column.
pub struct Array {
    /// One for each row, unless the rows are lists.
    pub items: Items,
    /// For each item, whether it is null. Empty if none is.
    pub nulls: Vec<bool>,
    /// If the rows are lists, the items of each that is not null.
    pub lists: Option<Vec<Option<Range<usize>>>>,
}

impl Array {
    pub(crate) fn len(&self) -> usize {
        match (&self.lists, &self.items) {
            (Some(lists), _) => lists.len(),
            (_, Items::Signed(items) | Items::Times(items)) => items.len(),
            (_, Items::Unsigned(items)) => items.len(),
            (_, Items::Single(items)) => items.len(),
            (_, Items::Double(items)) => items.len(),
            (_, Items::Texts(starts, _)) => starts.len() - 1,
        }
    }

    #[inline]
    pub(crate) fn item(&self, at: usize) -> Cell<'_> {
        match &self.items {
            _ if self.nulls.get(at) == Some(&true) => Cell::Empty,
            Items::Signed(items) => Cell::Integer(items[at].into()),
            Items::Unsigned(items) => Cell::Integer(items[at].into()),
            Items::Single(items) => Cell::Single(items[at]),
            Items::Double(items) => Cell::Double(items[at]),
            Items::Times(items) => Cell::Time(items[at]),
            Items::Texts(starts, bytes) => Cell::Text(&bytes[starts[at]..starts[at + 1]]),
        }
    }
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
