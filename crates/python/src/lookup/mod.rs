//! The passes of `shardwell.torch`. Each takes all of a call's tables, and loops over them here.

mod inputs;
mod pending;
mod plan;
mod prefetch;
mod snapshot;
mod trace;

pub(crate) use pending::{Pending, Rules, discard};
pub(crate) use plan::{Batch, Plan};
pub(crate) use prefetch::{Ahead, Prefetcher};
pub(crate) use snapshot::{Snapshot, are_same};
pub(crate) use trace::{Trace, pool};
