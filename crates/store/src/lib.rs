//! Tables and graphs in memory. Every call takes a batch; there are no locks, sockets or clocks
//! here.

mod graph;
pub mod serving;
mod table;
mod work;

pub use graph::{Addition, Doomed, Graph, Nodes, Page};
pub use table::Walk;
pub use table::{
    Absent, Batch, Change, Cut, Losses, Overtaken, POSITIONS, RecordBuffer, Records, RowImages,
    Rows, Table, Tally, evict, refit, slots_at, stretch_of, tick,
};
