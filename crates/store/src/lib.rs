//! Tables and optimizers. Every call takes a batch; there are no locks, sockets or clocks here.

mod arena;
mod block;
mod index;
mod init;
mod optimizer;
mod rows;
mod table;

pub use rows::{Absent, Change, Rows};
pub use table::Table;
