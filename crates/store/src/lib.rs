//! Tables and graphs in memory. Every call takes a batch; there are no locks, sockets or clocks
//! here.

mod graph;
pub mod serving;
mod table;
mod work;

pub use graph::{
    Changes, Chooser, Class, Doomed, Export, Graph, Nodes, Page, SlotEdit, Values, encode_value,
};
pub use table::Walk;
pub use table::{
    Absent, Batch, Change, Cut, Losses, Overtaken, POSITIONS, RecordBuffer, Records, RowImages,
    Rows, Table, Tally, evict, refit, slots_at, stretch_of, tick,
};
pub use table::{
    Lack, Misplaced, Pass, Pins, Places, Tier, fill_digests, fill_state, fill_weights,
};
