//! What a server with a data folder does before it joins, as it is let in, and once it has left.

use std::sync::Arc;
use std::time::Instant;

use shardwell_model::{Error, ErrorKind, SlotSet};
use shardwell_wal::DataFolder;
use shardwell_wire::messages::{Join, Member, State, Testimony};
use shardwell_wire::transport::local::this_machine;
use tokio::sync::Mutex;

use crate::shard::Shard;
use crate::stored_state::StateCopy;
use crate::sync::{blocking, bug};

pub(crate) struct Restart {
    pub(crate) folder: Arc<DataFolder>,
    pub(crate) state_copy: Arc<StateCopy>,
    pub(crate) syncs_always: bool,
    pub(crate) shard: Arc<Shard>,
    /// Held while the server is being let in. After that there is none.
    pub(crate) found: Mutex<Option<Found>>,
}

/// What the replay came to.
#[derive(Default)]
pub(crate) struct Found {
    kept: SlotSet,
    may_be_behind: bool,
    /// The log stays as it is until other servers are known to have all that it held.
    damage: Option<String>,
}

impl Restart {
    pub(crate) fn has_data(&self) -> bool {
        self.folder.cluster_id() != 0
    }

    /// Refuses a coordinator under which this server would give up rows that it alone may have.
    pub(crate) async fn check_coordinator(&self, state: &State) -> Result<(), Error> {
        let path = self.folder.path();
        let copy = self.last_state().await?;
        // Until its cluster has formed, a server has no rows.
        if !self.has_data() || copy.as_ref().is_some_and(|copy| copy.map.is_none()) {
            return Ok(());
        }
        if state.cluster_id != self.folder.cluster_id() {
            return Err(Error::invalid(format!(
                "{path:?} holds the data of another cluster than the coordinator's. If the \
                 coordinator has lost its folder, or etcd its keys, put those back. To join this \
                 cluster instead, give the server another --data"
            )));
        }
        let last_start = self.folder.coordinator_start();
        if !copy.map_or(state.descends_from(last_start), |copy| state.comes_from(&copy)) {
            return Err(Error::invalid(format!(
                "the coordinator was started with an old copy of its folder, and {path:?} is newer; \
                 start the coordinator with the folder that it last had, or to give up what this \
                 server has, start it with an empty one"
            )));
        }
        Ok(())
    }

    async fn last_state(&self) -> Result<Option<State>, Error> {
        let copy = self.state_copy.clone();
        blocking(move || Ok(copy.get())).await
    }

    /// Must come before a state is put into effect.
    pub(crate) async fn keep_state(&self, state: &State) -> Result<(), Error> {
        if state.starts == 0 {
            return Ok(());
        }
        let copy = self.state_copy.clone();
        let state = state.clone();
        blocking(move || copy.keep(&state).map_err(Error::unavailable)).await
    }

    /// What a fixed coordinator must hear from this server, if anything, before it may act on `state`.
    pub(crate) async fn testimony(
        &self,
        member: &Member,
        state: &State,
    ) -> Result<Option<Testimony>, Error> {
        let copy = self.last_state().await?.filter(|copy| copy.map.is_some());
        let is_blank = state.starts > 0 && state.map.is_none();
        if !(state.is_in_doubt() || is_blank && copy.is_some()) {
            return Ok(None);
        }
        if copy.is_none() {
            self.check_coordinator(state).await?;
        }
        let vouches = copy.as_ref().is_some_and(|copy| state.comes_from(copy));
        Ok(Some(Testimony {
            member: Some(member.clone()),
            incarnations: self.folder.incarnations(),
            term: state.term,
            vouches,
            offer: if vouches { None } else { copy },
        }))
    }

    /// Must come before the server follows a coordinator, whose state must not be in doubt.
    pub(crate) async fn meet(&self, state: &State) -> Result<(), Error> {
        self.check_coordinator(state).await?;
        let start = state.last_start();
        self.in_folder(move |folder| folder.note_coordinator_start(start)).await
    }

    /// `state` must be the cluster's newest, unless the folder has no data.
    pub(crate) async fn replay(&self, state: State) -> Result<(), Error> {
        let path = self.folder.path();
        self.check_coordinator(&state).await?;
        let start = Instant::now();
        let found = match self.start_log(state).await {
            Err(error) if error.kind == ErrorKind::Corrupt => {
                tracing::error!("{error}; it must get its rows from other servers");
                Found { damage: Some(error.message), ..Found::default() }
            }
            found => {
                found.map_err(|error| error.within(format_args!("cannot start from {path:?}")))?
            }
        };
        if let Some(log) = self.shard.wal().log().filter(|_| self.has_data()) {
            tracing::info!(
                "replayed {} bytes of log in {:.1?}",
                log.size().bytes(),
                start.elapsed()
            );
        }
        *self.found.lock().await = Some(found);
        Ok(())
    }

    async fn start_log(&self, state: State) -> Result<Found, Error> {
        let place = self.folder.log(&this_machine());
        let missing = format!("the log in {:?} is missing", place.folder);
        let has_data = state.cluster_id != 0;
        let shard = self.shard.clone();
        let (recovered, kept) = blocking(move || {
            Ok((shard.replayer().replay(place, state)?, shard.replayer().slots_with_rows()))
        })
        .await?;
        if has_data && recovered.is_empty() {
            return Err(Error::new(ErrorKind::Corrupt, missing));
        }
        if recovered.torn_bytes > 0 {
            tracing::warn!("dropped the log's torn tail of {} bytes", recovered.torn_bytes);
        }
        let may_be_behind = recovered.may_be_behind;
        self.shard.wal().start(recovered, self.syncs_always).await?;
        self.shard.start_compacting();
        Ok(Found { kept, may_be_behind, damage: None })
    }

    /// Adds what the coordinator must know of the server's old rows.
    pub(crate) async fn describe(&self, join: Join) -> Join {
        let join = Join { incarnations: self.folder.incarnations(), ..join };
        let Some(found) = &*self.found.lock().await else {
            // It has been running, and was taken for dead.
            return Join { kept: self.shard.views.current().roles.held.to_bytes(), ..join };
        };
        Join {
            kept: found.kept.to_bytes(),
            may_be_behind: found.may_be_behind,
            is_damaged: found.damage.is_some(),
            ..join
        }
    }

    /// Says why the coordinator has not let the server in, and what can be done.
    pub(crate) async fn explain(&self, error: Error) -> Error {
        if error.kind != ErrorKind::Corrupt {
            return error;
        }
        let damage = self.found.lock().await.as_ref().and_then(|found| found.damage.clone());
        let old_copy =
            || format!("{:?} is an old copy of this server's folder", self.folder.path());
        let why = format!(
            "{}, and {error}. Put a sound folder back, or start with an empty one and restore a \
             checkpoint",
            damage.unwrap_or_else(old_copy)
        );
        Error::new(ErrorKind::Corrupt, why)
    }

    /// Must come before the first state is put into effect. It goes on if its caller gives up.
    pub(crate) async fn note_admitted(self: &Arc<Self>, cluster_id: u64) -> Result<(), Error> {
        let restart = self.clone();
        let noted = tokio::spawn(async move {
            let mut found = restart.found.lock().await;
            if found.as_ref().is_some_and(|found| found.damage.is_some()) {
                restart.in_folder(DataFolder::remove_log).await?;
                restart.start_log(State::default()).await?;
            }
            *found = None;
            restart.in_folder(move |folder| folder.note_admitted(cluster_id)).await
        });
        noted.await.unwrap_or_else(|_| Err(bug()))
    }

    /// Other servers have all its slots, so the folder is free for any cluster.
    pub(crate) async fn forget(&self) {
        let shard = self.shard.clone();
        let copy = self.state_copy.clone();
        let forget = move |folder: &DataFolder| {
            shard.wal().close();
            folder.note_admitted(0).and_then(|()| folder.remove_log())?;
            // Most servers never had one.
            let _ = std::fs::remove_file(crate::data::cold_file(folder));
            copy.remove()
        };
        if let Err(error) = self.in_folder(forget).await {
            tracing::warn!("its old data stays behind: {error}");
        }
    }

    async fn in_folder(
        &self,
        work: impl FnOnce(&DataFolder) -> Result<(), String> + Send + 'static,
    ) -> Result<(), Error> {
        let folder = self.folder.clone();
        blocking(move || work(&folder).map_err(Error::unavailable)).await
    }
}
