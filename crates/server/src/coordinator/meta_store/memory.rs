//! The store of a cluster with a fixed coordinator. The state lives and dies with that process, so
//! its copy is the only one, and nobody competes for the lease.

use async_trait::async_trait;
use shardwell_wire::messages::{Member, State};

use super::{LeadershipLease, MetaStore, StoreError};

pub(crate) struct InMemory;

#[async_trait]
impl MetaStore for InMemory {
    fn is_shared(&self) -> bool {
        false
    }

    async fn leader(&self) -> Result<Option<(Member, i64)>, StoreError> {
        Ok(None)
    }

    async fn campaign(&self, _: &Member) -> Result<Option<LeadershipLease>, StoreError> {
        Ok(Some(LeadershipLease::default()))
    }

    async fn renew(&self, _: i64) -> Result<bool, StoreError> {
        Ok(true)
    }

    async fn revoke(&self, _: i64) {}

    async fn store(&self, _: &mut LeadershipLease, _: &State) -> Result<bool, StoreError> {
        Ok(true)
    }

    async fn forget(&self) -> Result<(), StoreError> {
        Ok(())
    }
}
