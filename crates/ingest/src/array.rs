//! One column of a frame or of a Parquet file.

use std::ops::Range;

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
}
