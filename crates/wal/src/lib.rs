//! A server's data folder, and the write-ahead log in it.
//!
//! The log is all that a server stores of its rows. Its owner copies what it holds into the log,
//! piece by piece and round after round, among the changes. Whatever is older than one whole round
//! is deleted, and a restart replays the rest.

mod folder;
mod frame;
mod horizon;
mod log;
mod recovery;
mod segment;
mod state;
mod syncer;
#[cfg(test)]
mod tests;
mod writer;

pub use folder::{DataFolder, replace_file};
pub use frame::{Cursor, Entry};
pub use log::{Log, OpenRequest, Size, Ticket};
pub use recovery::{Recovered, recover};
pub use segment::Place;
pub use state::MOST_LAG_BYTES;
