//! libpmix, opened at run time so that nothing else needs it.

mod client;
mod host;
mod library;
mod mapping;

pub(crate) use self::client::Client;
pub(crate) use self::host::Host;
pub(crate) use self::mapping::process_mapping;
