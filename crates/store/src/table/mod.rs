//! Sparse tables. [`Table`] describes a row, and [`Rows`] holds one stripe's rows: an `index` from
//! ids to row numbers, an `arena` of rows, and `columns` beside it. The `cold` ones have an
//! index of their own.

mod arena;
mod block;
mod by_row;
mod by_slot;
mod changes;
mod cold;
mod columns;
mod holes;
mod index;
mod init;
mod layout;
mod narrow;
mod optimizer;
mod recency;
mod recent;
mod records;
mod rows;
mod stamps;
mod waiting;

pub use self::changes::{Cut, Overtaken};
pub use self::cold::{Pins, Tier};
pub use self::layout::Table;
pub use self::records::{RecordBuffer, Records, Tally};
pub use self::rows::blocks::Walk;
pub use self::rows::{
    Absent, Batch, Change, Lack, Losses, Misplaced, POSITIONS, Pass, Places, RowImages, Rows,
    evict, fill_digests, fill_state, fill_weights, refit, slots_at, stretch_of,
};
pub use self::stamps::tick;

/// The settings' enums are open so that the public API can grow. This crate knows every variant.
fn unknown_setting() -> ! {
    unreachable!("a setting was added without its kernel")
}
