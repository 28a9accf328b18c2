//! Chain replication of slots: a server's roles, its log, its read lease, and copies for learners.

mod lease;
mod log;
mod primary;
mod roles;

pub use self::lease::{ReadCheck, ReadLease};
pub use self::log::{Barrier, Entry, Log, Tenure};
pub use self::primary::{Primary, SlotCopy};
pub use self::roles::Roles;
