//! Gives one federation's state machine a lock, a clock, and the model.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use shardwell_federated::{Admission, Aggregator, Closed, Closing, Rounds, Worth};
use shardwell_memory::{Buffer, Charge};
use shardwell_model::limits::FEDERATION_POLL;
use shardwell_model::{Error, random_bytes};
use shardwell_wire::federated::{Enrolments, Ledger, Settings, Upload, Versions};
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use super::arrays::{Blob, Snapshot, Staged};
use super::participant::{Enrolled, Partial};
use super::spool::{Spool, Spools, no_room};
use super::store::FederationStore;
use crate::clock::{Clock, TICK};
use crate::memory::no_buffer;
use crate::sync::{blocking, lock};

/// All that a federation begins with, or goes on from.
pub(super) struct Contents {
    pub(super) settings: Settings,
    pub(super) ledger: Ledger,
    pub(super) state: Buffer<f32>,
    pub(super) strategy_state: Blob,
    pub(super) fixed: Buffer<u8>,
    pub(super) charge: Charge,
}

pub(super) struct RoundState {
    pub(super) machine: Rounds,
    pub(super) snapshot: Arc<Snapshot>,
    /// What the attempt's clients get beside the model.
    pub(super) extra: Arc<Blob>,
    /// By the id in their tokens.
    pub(super) participants: HashMap<u64, Arc<Enrolled>>,
    clock: Clock,
}

impl RoundState {
    pub(super) fn versions(&self) -> Versions {
        Versions {
            model: self.snapshot.version,
            fixed: self.machine.ledger().fixed,
            extra: self.extra.id,
            extra_bytes: self.extra.bytes.len() as u64,
            state_bytes: self.snapshot.strategy_state.bytes.len() as u64,
        }
    }
}

/// The updates of one attempt.
#[derive(Default)]
pub(super) struct Accumulator {
    serial: u64,
    pub(super) aggregator: Aggregator<Spool>,
    /// What a custom strategy has made of them.
    pub(super) conclusion: Option<Blob>,
    pub(super) spoilt: Option<Error>,
}

impl Accumulator {
    fn turn_to(&mut self, serial: u64) {
        if std::mem::replace(&mut self.serial, serial) != serial {
            self.aggregator.clear();
            self.conclusion = None;
            self.spoilt = None;
        }
    }
}

pub(crate) struct Federation {
    live: Mutex<RoundState>,
    /// The machine's epoch.
    stirred: watch::Sender<u64>,
    /// Held from an update's admission until it is folded in, and while an attempt is closed.
    pub(super) accumulator: Arc<tokio::sync::Mutex<Accumulator>>,
    /// Held while a change to them is saved.
    pub(super) enrolments: Mutex<Enrolments>,
    pub(super) spools: Spools,
    pub(super) fixed: Buffer<u8>,
    /// What the driver is sending.
    pub(super) staged: Mutex<Option<Staged>>,
    pub(super) store: Option<FederationStore>,
    pub(super) is_gone: watch::Sender<bool>,
    pub(super) charge: Charge,
}

impl Federation {
    /// With a store it blocks.
    pub(super) fn new(contents: Contents, store: Option<FederationStore>) -> Result<Self, Error> {
        let Contents { settings, ledger, state, strategy_state, fixed, charge } = contents;
        let enrolments =
            store.as_ref().map(FederationStore::load_clients).transpose()?.unwrap_or_default();
        let spools = Spools::new(&settings);
        let clock = Clock::at(Duration::ZERO);
        let snapshot = Snapshot {
            version: ledger.version(),
            model_words: settings.layout().words(),
            state,
            strategy_state: strategy_state.into(),
        };
        let participants =
            enrolments.clients.iter().map(|(name, it)| (it.id, Enrolled::new(name, it))).collect();
        let names = enrolments.clients.keys().cloned();
        let machine = Rounds::new(settings.into(), ledger, names, random_bytes(), clock.now());
        Ok(Self {
            live: RoundState {
                machine,
                snapshot: snapshot.into(),
                extra: Arc::default(),
                participants,
                clock,
            }
            .into(),
            stirred: watch::Sender::default(),
            accumulator: Arc::default(),
            enrolments: enrolments.into(),
            spools,
            fixed,
            staged: Mutex::default(),
            store,
            is_gone: watch::Sender::default(),
            charge,
        })
    }

    pub(super) fn with<T>(&self, work: impl FnOnce(&mut RoundState, Duration) -> T) -> T {
        let live = &mut *lock(&self.live);
        let result = work(live, live.clock.now());
        let epoch = live.machine.epoch();
        self.stirred.send_if_modified(|known| std::mem::replace(known, epoch) != epoch);
        result
    }

    pub(super) fn settings(&self) -> Arc<Settings> {
        self.with(|live, _| live.machine.settings().clone())
    }

    /// Looks whenever the phase changes, until it finds something or the caller's time is up.
    pub(super) async fn wait<T>(
        &self,
        millis: u32,
        mut look: impl FnMut(&mut RoundState, Duration) -> Option<T>,
    ) -> Option<T> {
        let until = Instant::now() + FEDERATION_POLL.min(Duration::from_millis(millis.into()));
        let mut stirred = self.stirred.subscribe();
        loop {
            if let Some(found) = self.with(&mut look) {
                return Some(found);
            }
            tokio::time::timeout_at(until, stirred.changed()).await.ok()?.ok()?;
        }
    }

    /// Keeps the time, and closes each attempt that has its updates. It never returns.
    pub(super) async fn keep_time(self: &Arc<Self>) {
        let mut stirred = self.stirred.subscribe();
        loop {
            let has_changed = timeout(TICK, stirred.changed()).await.is_ok();
            let (closing, serial) = self.with(|live, _| {
                live.machine.handle_tick(live.clock.tick());
                if has_changed {
                    live.participants.values().for_each(|enrolled| enrolled.sweep(&live.machine));
                }
                (live.machine.poll_closing(), live.machine.serial())
            });
            let Some(closing) = closing else {
                if let Ok(mut staged) = self.staged.try_lock() {
                    staged.take_if(|staged| staged.is_abandoned());
                }
                // A failed attempt's updates would otherwise keep their buffers from the next.
                if let Ok(mut accumulator) = self.accumulator.try_lock() {
                    accumulator.turn_to(self.with(|live, _| live.machine.serial()));
                }
                continue;
            };
            let mut accumulator = self.accumulator.clone().lock_owned().await;
            let federation = self.clone();
            let closed = blocking(move || {
                // A round for which nobody was drawn must not take an earlier attempt's sums.
                accumulator.turn_to(serial);
                let concluded = federation.conclude(&mut accumulator, closing);
                accumulator.turn_to(serial.wrapping_sub(1));
                concluded
            });
            let closed =
                closed.await.inspect_err(|error| tracing::warn!("a round was undone: {error}"));
            self.with(|live, now| {
                let closed = closed.map(|(snapshot, closed)| (live.snapshot = snapshot, closed).1);
                live.machine.handle_closed(closed, now);
            });
        }
    }

    fn conclude(
        &self,
        accumulator: &mut Accumulator,
        closing: Closing,
    ) -> Result<(Arc<Snapshot>, Closed), Error> {
        accumulator.spoilt.take().map_or(Ok(()), Err)?;
        let (settings, old) =
            self.with(|live, _| (live.machine.settings().clone(), live.snapshot.clone()));
        let rules = closing.rules.clone();
        let kept: &[f32] = if rules.terms.evaluates { &[] } else { &old.state };
        let mut state = Buffer::concat(&[kept]).map_err(no_buffer)?;
        let closed = accumulator.aggregator.conclude(closing, &old.state, &mut state);
        let closed = closed.map_err(no_room)?.map_err(Error::unavailable)?;
        let new = match accumulator.conclusion.take() {
            _ if rules.terms.evaluates => old,
            Some(given) => {
                old.concluded(state, &given, closed.ledger.version(), self.charge.budget())?.into()
            }
            None => old.followed_by(state, closed.ledger.version()).into(),
        };
        // Any other evaluation is saved with the next round.
        if !rules.terms.evaluates || rules.is_private() {
            self.store
                .iter()
                .try_for_each(|store| store.save_round(&settings, &closed.ledger, &new.parts()))?;
        }
        Ok((new, closed))
    }

    /// Checks a whole update and folds it in. It stays in `partial` only if it is for later. It blocks.
    pub(super) fn fold(
        &self,
        accumulator: &mut Accumulator,
        name: &str,
        upload: &Upload,
        partial: &mut Option<Partial>,
    ) -> Result<Admission, Error> {
        let whole = partial.take().expect("the update has come");
        let snapshot = self.with(|live, _| live.snapshot.clone());
        let inspected = whole.rules.inspect(&snapshot.state, &whole.spool).map_err(no_room)?;
        let (serial, admission, norm, staleness) =
            self.with(|RoundState { machine, .. }, now| {
                let norm = inspected.map_err(|why| machine.handle_flaw(name, upload, &why))?;
                let staleness = (machine.completed() + 1).saturating_sub(upload.round);
                Ok::<_, Error>((
                    machine.serial(),
                    machine.handle_update(name, upload, now)?,
                    norm,
                    staleness,
                ))
            })?;
        match admission {
            Admission::Now => {
                accumulator.turn_to(serial);
                let worth = Worth { examples: upload.examples, staleness, norm };
                let added = accumulator.aggregator.add(
                    &whole.rules,
                    &snapshot.state,
                    name,
                    whole.spool,
                    worth,
                );
                accumulator.spoilt = accumulator.spoilt.take().or(added.err().map(no_room));
            }
            Admission::Later => *partial = Some(whole),
            Admission::Counted | Admission::Superseded => {}
        }
        Ok(admission)
    }
}
