//! The store of a fixed coordinator that has a data folder. Nobody competes for the lease.

use std::io;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use shardwell_wire::messages::{Member, State};

use super::{LeadershipLease, MetaStore, StoreError};
use crate::stored_state::StateFile;
use crate::sync::lock;

pub(crate) struct InFile(Arc<Mutex<Store>>);

struct Store {
    file: StateFile,
    /// `forget` has ended the lease.
    is_forgotten: bool,
}

impl InFile {
    pub(crate) fn new(file: StateFile) -> Self {
        Self(Arc::new(Mutex::new(Store { file, is_forgotten: false })))
    }

    /// `work` runs to its end even if the caller stops waiting.
    async fn run<T: Send + 'static>(
        &self,
        verb: &'static str,
        work: impl FnOnce(&mut Store) -> io::Result<T> + Send + 'static,
    ) -> Result<T, StoreError> {
        let store = self.0.clone();
        let done = tokio::task::spawn_blocking(move || {
            let mut store = lock(&store);
            work(&mut store).map_err(|error| {
                let why = match error.kind() {
                    io::ErrorKind::StorageFull => "the disk is full".into(),
                    io::ErrorKind::QuotaExceeded => "the disk is full, up to its quota".into(),
                    _ => error.to_string(),
                };
                format!("cannot {verb} the cluster's state in {:?}: {why}", store.file.path)
            })
        });
        done.await.unwrap_or_else(|error| Err(error.to_string())).map_err(StoreError::Refused)
    }
}

#[async_trait]
impl MetaStore for InFile {
    fn is_shared(&self) -> bool {
        false
    }

    async fn leader(&self) -> Result<Option<(Member, i64)>, StoreError> {
        Ok(None)
    }

    async fn campaign(&self, _: &Member) -> Result<Option<LeadershipLease>, StoreError> {
        let read = |store: &mut Store| {
            store.is_forgotten = false;
            Ok(store.file.state().cloned())
        };
        let state = self.run("read", read).await?;
        Ok(Some(LeadershipLease { state, ..LeadershipLease::default() }))
    }

    async fn renew(&self, _: i64) -> Result<bool, StoreError> {
        Ok(true)
    }

    async fn revoke(&self, _: i64) {}

    async fn store(&self, _: &mut LeadershipLease, state: &State) -> Result<bool, StoreError> {
        let state = state.clone();
        let write = move |store: &mut Store| match store.is_forgotten {
            true => Ok(false),
            false => store.file.write(&state).map(|()| true),
        };
        self.run("write", write).await
    }

    async fn forget(&self) -> Result<(), StoreError> {
        let remove = |store: &mut Store| {
            store.is_forgotten = true;
            store.file.remove()
        };
        self.run("remove", remove).await
    }
}

#[cfg(test)]
mod tests;
