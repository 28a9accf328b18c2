//! Makes a write apply once, and a transaction whole or not at all.
//!
//! A client **prepares** a transaction's writes on the servers, which reserve their memory. The
//! coordinator **decides** whether it commits, and delivers that decision itself: if the client
//! did, its death could leave the transaction half-applied.

mod commits;
mod prepared;
mod sessions;

pub use self::commits::{Commits, Delivery, Origin, Standing};
pub use self::prepared::{Prepared, PreparedWrites, expired};
pub use self::sessions::Sessions;
