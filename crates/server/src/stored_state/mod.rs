//! How the cluster's state is stored: by its coordinator, and as a copy by each server.

mod copy;
pub(crate) mod file;
mod journal;

pub(crate) use self::copy::StateCopy;
pub(crate) use self::file::StateFile;
pub(crate) use self::journal::Journal;
