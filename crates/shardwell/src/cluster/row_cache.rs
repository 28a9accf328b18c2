//! Lets a geo job put its local rows between this connection's calls and the servers.

use std::sync::Arc;

use shardwell_wire::messages::Part;

use super::{Cluster, Shared};
use crate::Result;
use crate::threads::lock;

/// Rows that this process has changed, and the servers have not yet heard of. A `Part` names a
/// table and says what shape the caller takes it to have.
pub(crate) trait RowCache: Send + Sync {
    /// Drops the rows that no longer exist on the servers. It comes before a pull.
    fn revalidate(&self, cluster: &Cluster) -> Result<()>;

    /// Whether it has a row for each of `ids`, so that the servers need not be asked.
    fn holds_all(&self, table: &Part, ids: &[i64]) -> bool;

    /// Writes the rows that it has over those in `out`, which is laid out as a pull's result.
    fn overlay(&self, table: &Part, ids: &[i64], out: &mut [f32]);

    /// Sends its changes to these rows, or to all of a table's, so that a write comes after them.
    fn write_back(&self, cluster: &Cluster, table: &str, ids: Option<&[i64]>) -> Result<()>;

    /// Forgets rows, or all of a table's, that this connection has removed.
    fn invalidate(&self, table: &str, ids: Option<&[i64]>);
}

impl Shared {
    pub(crate) fn row_cache(&self) -> Option<Arc<dyn RowCache>> {
        lock(&self.row_cache).as_ref()?.upgrade()
    }
}

impl Cluster {
    /// Uses `cache` until it is dropped or detached. Returns false if another is in use.
    pub(crate) fn attach_row_cache(&self, cache: &Arc<impl RowCache + 'static>) -> bool {
        let mut attached = lock(&self.shared().row_cache);
        let is_free = attached.as_ref().is_none_or(|old| old.strong_count() == 0);
        if is_free {
            *attached = Some(Arc::downgrade(cache) as _);
        }
        is_free
    }

    /// Stops using `cache`, if that is the one in use.
    pub(crate) fn detach_row_cache(&self, cache: &impl RowCache) {
        let mut attached = lock(&self.shared().row_cache);
        attached.take_if(|attached| std::ptr::addr_eq(attached.as_ptr(), cache));
    }
}
