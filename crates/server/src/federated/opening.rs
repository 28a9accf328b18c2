//! Opens a federation: one that is open already, one from its checkpoint, or a new one.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use shardwell_federated::{begin_state, check_model};
use shardwell_memory::{Budget, Buffer, Charge};
use shardwell_model::limits::{FAILURE_TIMEOUT, HEARTBEAT, MAX_FEDERATIONS};
use shardwell_model::{Error, ErrorKind, random_u64};
use shardwell_wire::federated::{Ledger, Open, Settings};
use shardwell_wire::table::settings::check_name_of;
use shardwell_wire::transport::participant::tag_of;

use super::Federations;
use super::arrays::{Blob, Staged, charge_for};
use super::federation::{Contents, Federation};
use super::register::Register;
use super::spool::Spools;
use super::store::FederationStore;
use crate::coordinator::Coordinator;
use crate::memory::no_buffer;
use crate::sync::{blocking, lock};

const RESUME_PAUSE: Duration = Duration::from_secs(2);
/// After these errors, resuming is tried again.
const PASSING: [ErrorKind; 3] =
    [ErrorKind::Unavailable, ErrorKind::OutcomeUnknown, ErrorKind::Moved];

impl Federations {
    /// Whenever this node begins to coordinate, opens those that its predecessor had open.
    pub(crate) async fn resume_in_each_term(self: Arc<Self>) {
        loop {
            let coordinator = self.host.leadership.until_leading().await;
            let resume = async {
                let term = coordinator.cluster.until_formed().await.state.term;
                while let Err(error) = self.resume(&coordinator).await {
                    tracing::warn!("the federations cannot be read back yet: {error}");
                    tokio::time::sleep(RESUME_PAUSE).await;
                }
                self.resumed_term.store(term, Ordering::SeqCst);
                std::future::pending::<()>().await
            };
            let _ = coordinator.cluster.while_leading(resume).await;
        }
    }

    async fn resume(self: &Arc<Self>, coordinator: &Arc<Coordinator>) -> Result<(), Error> {
        let mut registers = vec![Register::Replicated(coordinator.files.clone())];
        registers.extend(self.host.folder.clone().map(Register::Folder));
        let given_up = |error| tracing::error!("a federation cannot be resumed: {error}");
        let list = move || registers.iter().map(Register::list).collect::<Result<Vec<_>, _>>();
        let listed = blocking(list).await?.into_iter().flatten();
        let mut all = Vec::from_iter(listed.filter_map(|it| it.map_err(given_up).ok()));
        all.sort_by_key(|settings| settings.checkpoint.is_some());
        let unopened = all.iter().filter(|it| self.find(&it.name).is_none());
        *lock(&self.stalled) = unopened.map(|it| (tag_of(&it.name), it.clone())).collect();
        for settings in all {
            let name = format!("federation {:?}", settings.name);
            lock(&self.closed).retain(|&tag| tag != tag_of(&settings.name));
            let has_checkpoint = settings.checkpoint.is_some();
            let open = Open { settings: Some(settings), only_resumes: true, ..Open::default() };
            let (all, coordinator) = (self.clone(), coordinator.clone());
            let opening = blocking(move || all.open(&coordinator, open, &[]));
            // A driver can resume from a checkpoint later, so its storage must not hold up the others.
            let patience = if has_checkpoint { FAILURE_TIMEOUT } else { Duration::MAX };
            match tokio::time::timeout(patience, opening).await {
                Ok(Err(error)) if PASSING.contains(&error.kind) && !has_checkpoint => {
                    return Err(error.within(name));
                }
                Ok(Err(error)) => given_up(error.within(name)),
                Ok(Ok(_)) | Err(_) => {}
            }
        }
        Ok(())
    }

    /// Tries again, so that a federation which could not be resumed is neither reported as absent
    /// nor begun anew. One who `asks` for another checkpoint means another federation. It blocks.
    pub(super) fn resume_stalled(
        self: &Arc<Self>,
        coordinator: &Coordinator,
        name: &str,
        asks: Option<&Settings>,
    ) -> Result<(), Error> {
        let asked = asks.and_then(|it| it.checkpoint.as_ref());
        let stalled = lock(&self.stalled).get(&tag_of(name)).cloned();
        let is_meant = |it: &Settings| asked.is_none() || asked == it.checkpoint.as_ref();
        let Some(settings) = stalled.filter(is_meant) else { return Ok(()) };
        let checkpoint = settings.checkpoint.clone();
        let open = Open { settings: Some(settings), only_resumes: true, ..Open::default() };
        self.open(coordinator, open, &[])?;
        match checkpoint.filter(|_| lock(&self.stalled).contains_key(&tag_of(name))) {
            Some(url) => Err(Error::invalid(format!(
                "it was open, and its checkpoint {url:?} is missing; put that back, or give another checkpoint to begin anew"
            ))),
            None => Ok(()),
        }
    }

    /// Frees the first models whose drivers have stopped sending them.
    pub(crate) async fn forget_abandoned(self: Arc<Self>) {
        loop {
            tokio::time::sleep(HEARTBEAT).await;
            if let Ok(mut first_models) = self.first_models.try_lock() {
                first_models.retain(|_, model| !model.is_abandoned());
            }
        }
    }
}

/// The most that it will need: two states, the sums or a copy to save, and the buffers of updates.
fn reserve(budget: &Budget, settings: &Settings) -> Result<Charge, Error> {
    let spools = Spools::new(settings);
    let state = 12 * settings.state_words() + 8 * settings.layout().words();
    charge_for(budget, state + settings.fixed_bytes() + spools.buffers * spools.bytes)
}

impl Federations {
    /// Returns false while more of the first model is to come. It blocks.
    pub(super) fn open(
        self: &Arc<Self>,
        coordinator: &Coordinator,
        mut open: Open,
        block: &[u8],
    ) -> Result<bool, Error> {
        let settings = open.settings.take().unwrap_or_default();
        check_name_of("federation", &settings.name).map_err(Error::invalid)?;
        let mut first_models = lock(&self.first_models);
        let begun = first_models.remove(&open.id);
        let tag = tag_of(&settings.name);
        if open.only_resumes
            && (lock(&self.open).contains_key(&tag) || lock(&self.closed).contains(&tag))
        {
            return Ok(true);
        }
        if let Some(federation) = self.find(&settings.name) {
            return self.change(coordinator, &federation, settings, &open.unnamed).map(|()| true);
        }
        let register = self.register(coordinator, &settings);
        if lock(&self.open).len() >= MAX_FEDERATIONS {
            return Err(Error::invalid(format!("{MAX_FEDERATIONS} are open already; close one")));
        }
        if let Some(register) = &register
            && begun.is_none()
            && !register.has(&settings.name)?
        {
            // What a close, or an opening, left behind when it was cut short.
            register.remove(&settings.name)?;
        }
        let store = || match (&settings.checkpoint, &register) {
            (Some(url), _) => FederationStore::open(url, &self.host.access).map(Some),
            (None, Some(register)) => register.store_of(&settings.name).map(Some),
            (None, None) => Ok(None),
        };
        let budget = &self.host.budget;
        let (store, contents) = if open.id == 0 {
            let Some(store) = store()? else { return Ok(true) };
            let Some(contents) = store.load(&settings, &open, |it| reserve(budget, it))? else {
                return Ok(true);
            };
            (Some(store), contents)
        } else {
            settings.check().map_err(Error::invalid)?;
            let total = 4 * settings.layout().words() + settings.fixed_bytes();
            let begun = begun.filter(|begun| begun.blob.bytes.len() == total);
            let mut new = begun.map_or_else(|| Staged::new(open.id, total, budget), Ok)?;
            if !new.receive(open.offset as usize, block)? {
                first_models.insert(open.id, new);
                return Ok(false);
            }
            let contents = first_contents(settings.clone(), new.blob, budget)?;
            let store = store()?;
            store.iter().try_for_each(|store| store.save_first(&contents))?;
            (store, contents)
        };
        register.iter().try_for_each(|register| register.put(&contents.settings))?;
        tracing::info!(
            "federation {:?} is open, after round {}",
            settings.name,
            contents.ledger.completed()
        );
        let federation = Arc::new(Federation::new(contents, store)?);
        lock(&self.open).insert(tag, federation.clone());
        lock(&self.stalled).remove(&tag);
        let all = self.clone();
        let cluster = coordinator.cluster.clone();
        self.host.lifecycle.supervise(async move {
            let mut is_gone = federation.is_gone.subscribe();
            tokio::select! {
                _ = cluster.while_leading(federation.keep_time()) => {}
                _ = async { is_gone.wait_for(|&is_gone| is_gone).await.is_ok() } => {}
            }
            // The next coordinator resumes it.
            lock(&all.open).retain(|_, open| !Arc::ptr_eq(open, &federation));
            federation.is_gone.send_replace(true);
        });
        Ok(true)
    }

    fn change(
        &self,
        coordinator: &Coordinator,
        federation: &Federation,
        settings: Settings,
        unnamed: &[String],
    ) -> Result<(), Error> {
        let (old, completed) =
            federation.with(|live, _| (live.machine.settings().clone(), live.machine.completed()));
        let settings = settings.merged(unnamed, &old, completed).map_err(Error::invalid)?;
        let fixed = [
            ("upload", old.upload != settings.upload),
            ("checkpoint", old.checkpoint != settings.checkpoint),
            ("whether it is secure", old.is_secure() != settings.is_secure()),
            ("whether it has privacy", old.privacy.is_some() != settings.privacy.is_some()),
        ];
        if let Some((what, _)) = fixed.into_iter().find(|it| it.1) {
            let lost = ", which discards its model and its epsilon, since it has no checkpoint";
            let lost = if old.checkpoint.is_none() { lost } else { "" };
            return Err(Error::invalid(format!(
                "{what} cannot change while it is open; close it first{lost}"
            )));
        }
        if settings != *old {
            federation.store.iter().try_for_each(|store| store.save_settings(&settings))?;
        }
        self.register(coordinator, &settings).iter().try_for_each(|it| it.put(&settings))?;
        federation.with(|live, now| live.machine.handle_settings(settings.into(), now));
        Ok(())
    }
}

/// `sent` has the first model, and then its fixed tensors.
fn first_contents(settings: Settings, sent: Blob, budget: &Budget) -> Result<Contents, Error> {
    // The reservation takes the place of its own charge.
    let sent = sent.into_bytes();
    let charge = reserve(budget, &settings)?;
    let (model, fixed) = sent.split_at(4 * settings.layout().words());
    let mut state = Buffer::dirty(settings.state_words()).map_err(no_buffer)?;
    bytemuck::cast_slice_mut(&mut state)[..model.len()].copy_from_slice(model);
    check_model(&settings, &state).map_err(Error::invalid)?;
    begin_state(&settings, &mut state);
    let ledger = Ledger {
        fixed: if fixed.is_empty() { 0 } else { random_u64().max(1) },
        ..Ledger::default()
    };
    let fixed = Buffer::concat(&[fixed]).map_err(no_buffer)?;
    Ok(Contents { settings, ledger, state, strategy_state: Blob::default(), fixed, charge })
}
