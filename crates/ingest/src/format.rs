//! What the reader asks of edges and of nodes.

use crate::Parsed;
use crate::cells::Row;
use crate::columns::Header;
use crate::head::{Head, InLine};
use crate::lines::Lines;

/// What a text file's start says of the rest.
pub struct Start<L> {
    pub(crate) lines: Lines,
    pub(crate) layout: L,
    /// The bytes before the first row.
    pub(crate) skipped: usize,
}

/// What rows are read as.
pub trait Format: Sync {
    /// Which columns are which.
    type Layout: Send + Sync;
    type Batch: Default + Send;
    /// What the rows are, for errors.
    const WHAT: &str;

    fn of_header(&self, header: &Header) -> Parsed<Self::Layout>;
    fn of_text(&self, head: &Head<'_>, is_first: bool) -> InLine<Start<Self::Layout>>;
    /// Those that are read.
    fn columns(layout: &Self::Layout) -> Vec<usize>;
    fn describe(layout: &Self::Layout) -> &str;
    /// Whether two files of one load mean the same by their columns.
    fn agree(first: &Self::Layout, other: &Self::Layout) -> bool;
    /// Reads ordinary lines quickly, and says how many bytes and lines that took.
    fn skim(&self, _: &Self::Layout, _: &Lines, _text: &[u8], _: &mut Self::Batch) -> (usize, u64) {
        (0, 0)
    }
    fn row(&self, layout: &Self::Layout, row: &impl Row, batch: &mut Self::Batch) -> Parsed<()>;
}
