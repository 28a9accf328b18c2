//! The coordinator: its election, the cluster's state, and the order of steps and commits.

pub(crate) mod capacity;
mod dispatcher;
pub(crate) mod election;
pub(crate) mod files;
pub(crate) mod meta_store;
pub(crate) mod sequencer;
pub(crate) mod state;

use std::sync::Arc;

use shardwell_model::Error;
use shardwell_wire::messages::State;
use tokio::sync::{Mutex, watch};

use self::files::Files;
use self::meta_store::MetaStore;
use self::sequencer::Sequencer;
use self::state::ClusterState;
use crate::shard::Shard;

/// All that a node has for as long as it is the leader.
pub(crate) struct Coordinator {
    pub(crate) cluster: Arc<ClusterState>,
    pub(crate) sequencer: Arc<Sequencer>,
    pub(crate) files: Arc<Files>,
    /// Held by the save, restore or copy that is under way.
    pub(crate) turn: Mutex<()>,
}

/// Whether this node coordinates, and otherwise which does.
pub(crate) struct Leadership {
    pub(crate) store: Box<dyn MetaStore>,
    current: watch::Sender<Option<Arc<Coordinator>>>,
    /// Where the coordinator is, which may be this node.
    pub(crate) address: watch::Sender<Option<String>>,
    /// It has the last state that any coordinator told this node.
    shard: Option<Arc<Shard>>,
    /// A follower has no coordinator, and puts the state that it shows here.
    pub(crate) shown: watch::Sender<Option<State>>,
}

impl Leadership {
    pub(crate) fn new(
        store: Box<dyn MetaStore>,
        address: Option<String>,
        shard: Option<Arc<Shard>>,
    ) -> Self {
        Self {
            store,
            current: watch::Sender::new(None),
            address: watch::Sender::new(address),
            shard,
            shown: watch::Sender::new(None),
        }
    }

    /// An error that names the coordinator, if that is another node, or says what it waits for.
    pub(crate) fn coordinator(&self) -> Result<Arc<Coordinator>, Error> {
        let coordinator = self.coordinator_even_in_doubt()?;
        coordinator.cluster.check_certain().map(|()| coordinator)
    }

    pub(crate) fn coordinator_even_in_doubt(&self) -> Result<Arc<Coordinator>, Error> {
        let current = self.current.borrow().clone();
        current.ok_or_else(|| {
            let address = self.state().coordinator.unwrap_or_default().address;
            let why = format!("this server is not the coordinator, which is at {address}");
            if self.store.is_shared() { Error::moved(why) } else { Error::invalid(why) }
        })
    }

    pub(crate) async fn until_leading(&self) -> Arc<Coordinator> {
        let mut current = self.current.subscribe();
        let current = current.wait_for(Option::is_some).await.expect("this holds the sender");
        current.clone().expect("it was waited for")
    }

    /// The newest state that this node knows.
    pub(crate) fn state(&self) -> State {
        self.state_after(0).unwrap_or_default()
    }

    /// The same, unless it is no newer than the version `known`.
    pub(crate) fn state_after(&self, known: u64) -> Option<State> {
        self.with_state(|state| (known == 0 || state.version > known).then(|| state.clone()))?
    }

    /// Looks at the newest state, if there is any, without copying it.
    pub(crate) fn with_state<T>(&self, look: impl FnOnce(&State) -> T) -> Option<T> {
        if let Some(shown) = &*self.shown.borrow() {
            return Some(look(shown));
        }
        let published = self.current.borrow().as_ref().map(|current| current.cluster.published());
        let view = self.shard.as_ref().map(|shard| shard.views.current());
        let states = published.iter().map(|it| &it.state).chain(view.iter().map(|it| &it.state));
        states.max_by_key(|state| state.version).map(look)
    }
}
