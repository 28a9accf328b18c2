//! Tables and optimizers. Every call takes a batch; there are no locks, sockets or clocks here.

mod arena;
mod block;
mod changes;
mod graph;
mod index;
mod init;
mod narrow;
mod optimizer;
mod recency;
mod records;
mod rows;
mod table;
mod waiting;

pub use changes::{Cut, Overtaken};
pub use graph::{Addition, Doomed, Graph, Page};
pub use records::{RecordBuffer, Records};
pub use rows::{Absent, Batch, Change, Losses, RowImages, Rows, evict, refit, stretch_of};
pub use table::Table;

/// An id's occurrences and clicks.
pub type Tally = [f32; 2];

/// The settings' enums are open so that the public API can grow. This crate knows every variant.
fn unknown_setting() -> ! {
    unreachable!("a setting was added without its kernel")
}
