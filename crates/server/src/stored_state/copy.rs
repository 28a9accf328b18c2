//! A server's copy of the last state that it has acted on, from which a fixed coordinator's is mended.

use std::path::PathBuf;
use std::sync::Mutex;

use shardwell_wire::messages::State;

use super::StateFile;
use crate::sync::lock;

/// Every call blocks.
pub(crate) struct StateCopy(Mutex<StateFile>);

impl StateCopy {
    /// A copy that is damaged counts as none, and the next state replaces it.
    pub(crate) fn open(path: PathBuf) -> Self {
        let file = StateFile::open(path.clone()).unwrap_or_else(|why| {
            tracing::warn!("{why}; it will be copied from the coordinator again");
            StateFile::empty(path)
        });
        Self(file.into())
    }

    pub(crate) fn get(&self) -> Option<State> {
        lock(&self.0).state().cloned()
    }

    /// A full disk must not keep a table from being dropped, so the server then does without a copy.
    pub(crate) fn keep(&self, state: &State) -> Result<(), String> {
        let mut file = lock(&self.0);
        let Err(error) = file.write(state) else { return Ok(()) };
        if file.state().is_some() {
            tracing::warn!("cannot keep a copy of the cluster's state in {:?}: {error}", file.path);
        }
        drop(file);
        self.remove()
    }

    pub(crate) fn remove(&self) -> Result<(), String> {
        let mut file = lock(&self.0);
        file.remove().map_err(|error| format!("cannot remove {:?}: {error}", file.path))
    }
}
