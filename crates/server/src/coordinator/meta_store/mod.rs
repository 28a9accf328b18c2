//! Where the cluster's state is kept, and who may change it.

mod etcd;
mod file;
mod memory;

use async_trait::async_trait;
use shardwell_wire::messages::{Member, State};

pub(crate) use self::etcd::Etcd;
pub(crate) use self::file::InFile;
pub(crate) use self::memory::InMemory;

/// Its message names the store.
#[derive(Debug, thiserror::Error)]
pub(crate) enum StoreError {
    /// Trying again may help.
    #[error("{0}")]
    Absent(String),
    #[error("{0}")]
    Refused(String),
}

/// What winning an election gives.
#[derive(Default)]
pub(crate) struct LeadershipLease {
    pub(crate) id: i64,
    /// The last state that was stored, unless the cluster is new.
    pub(crate) state: Option<State>,
    /// Only etcd has several writers, and so needs to know what each has seen.
    keys: etcd::Keys,
}

/// At most one lease exists at a time. Every method returns within a few seconds.
#[async_trait]
pub(crate) trait MetaStore: Send + Sync {
    /// Whether other nodes use the same store, and so can take over from this one.
    fn is_shared(&self) -> bool;

    /// The holder of the lease, and the lease's id.
    async fn leader(&self) -> Result<Option<(Member, i64)>, StoreError>;

    /// Takes the lease, unless another node holds it.
    async fn campaign(&self, member: &Member) -> Result<Option<LeadershipLease>, StoreError>;

    /// Extends the lease. `true` proves that it was still held at some moment after the call began.
    async fn renew(&self, lease: i64) -> Result<bool, StoreError>;

    /// Ends a lease early, if the store can be reached.
    async fn revoke(&self, lease: i64);

    /// Replaces the state, and returns `false` instead if the lease has ended. After an error the
    /// state may or may not have been stored.
    async fn store(&self, lease: &mut LeadershipLease, state: &State) -> Result<bool, StoreError>;

    /// Removes all that the cluster has stored, once it is stopped.
    async fn forget(&self) -> Result<(), StoreError>;
}
