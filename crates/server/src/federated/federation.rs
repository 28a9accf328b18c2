//! Gives one federation's state machine a lock, a clock, and the model.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use shardwell_federated::{Admission, Aggregator, Format, Rounds, Worth};
use shardwell_memory::{Buffer, Charge};
use shardwell_model::limits::{FEDERATION_POLL, MAX_CLIENTS, MAX_PAYLOAD_BYTES};
use shardwell_model::{Error, ErrorKind};
use shardwell_wire::federated::{Enrolments, Fetch, Ledger, Settings, Upload};
use shardwell_wire::table::settings::check_name_of;
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use super::participant::{Enrolled, Partial};
use super::spool::{Spool, Spools, no_room};
use super::store::FederationStore;
use crate::clock::{Clock, TICK};
use crate::memory::no_buffer;
use crate::sync::{blocking, lock};

/// So many are remembered, in case they are sent again.
const KEPT_REVOCATIONS: usize = 256;

/// The model and the strategy's state after some rounds. It never changes, so it is sent uncopied.
pub(super) struct Snapshot {
    pub(super) completed: u64,
    model_words: usize,
    state: Buffer<f32>,
}

impl Snapshot {
    pub(super) fn read(&self, fetch: &Fetch) -> Result<&[u8], Error> {
        if fetch.completed != self.completed {
            return Err(Error::new(
                ErrorKind::Overtaken,
                "the model keeps changing while it is read",
            ));
        }
        let model: &[u8] = bytemuck::cast_slice(&self.state[..self.model_words]);
        let found =
            model.get(fetch.offset as usize..).and_then(|it| it.get(..fetch.bytes as usize));
        found
            .filter(|it| it.len() <= MAX_PAYLOAD_BYTES)
            .ok_or_else(|| Error::invalid("the model has no such block"))
    }
}

pub(super) struct RoundState {
    pub(super) machine: Rounds,
    pub(super) snapshot: Arc<Snapshot>,
    /// By the id in their tokens.
    pub(super) participants: HashMap<u64, Arc<Enrolled>>,
    clock: Clock,
}

/// The updates of one attempt.
#[derive(Default)]
pub(super) struct Accumulator {
    serial: u64,
    aggregator: Aggregator<Spool>,
    spoilt: Option<Error>,
}

impl Accumulator {
    fn turn_to(&mut self, serial: u64) {
        if std::mem::replace(&mut self.serial, serial) != serial {
            self.aggregator.clear();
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
    enrolments: Mutex<Enrolments>,
    pub(super) spools: Spools,
    store: Option<FederationStore>,
    pub(super) is_gone: watch::Sender<bool>,
    _charge: Charge,
}

impl Federation {
    /// With a store it blocks.
    pub(super) fn new(
        settings: Settings,
        ledger: Ledger,
        state: Buffer<f32>,
        store: Option<FederationStore>,
        charge: Charge,
    ) -> Result<Self, Error> {
        let enrolments =
            store.as_ref().map(FederationStore::load_clients).transpose()?.unwrap_or_default();
        let spools = Spools::new(&settings);
        let clock = Clock::at(Duration::ZERO);
        let snapshot = Snapshot {
            completed: ledger.completed(),
            model_words: settings.layout().words(),
            state,
        };
        let participants =
            enrolments.clients.iter().map(|(name, it)| (it.id, Enrolled::new(name, it))).collect();
        let names = enrolments.clients.keys().cloned();
        let life = shardwell_model::random_u64() as u32;
        let machine = Rounds::new(settings.into(), ledger, names, life, clock.now());
        Ok(Self {
            live: RoundState { machine, snapshot: snapshot.into(), participants, clock }.into(),
            stirred: watch::Sender::default(),
            accumulator: Arc::default(),
            enrolments: enrolments.into(),
            spools,
            store,
            is_gone: watch::Sender::default(),
            _charge: charge,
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
            let Some(ledger) = closing else {
                // A failed attempt's updates would otherwise keep their buffers from the next.
                if let Ok(mut accumulator) = self.accumulator.try_lock() {
                    accumulator.turn_to(self.with(|live, _| live.machine.serial()));
                }
                continue;
            };
            let mut accumulator = self.accumulator.clone().lock_owned().await;
            let federation = self.clone();
            let closed = blocking(move || {
                let snapshot = federation.conclude(&mut accumulator, &ledger);
                accumulator.turn_to(serial.wrapping_sub(1));
                Ok((snapshot?, ledger))
            });
            let closed =
                closed.await.inspect_err(|error| tracing::warn!("a round was undone: {error}"));
            self.with(|live, now| {
                let ledger =
                    closed.map(|(snapshot, ledger)| (live.snapshot = snapshot.into(), ledger).1);
                live.machine.handle_closed(ledger, now);
            });
        }
    }

    fn conclude(&self, accumulator: &mut Accumulator, ledger: &Ledger) -> Result<Snapshot, Error> {
        accumulator.spoilt.take().map_or(Ok(()), Err)?;
        let (settings, old) =
            self.with(|live, _| (live.machine.settings().clone(), live.snapshot.clone()));
        let mut state = Buffer::dirty(old.state.len()).map_err(no_buffer)?;
        accumulator.aggregator.conclude(&settings, &old.state, &mut state).map_err(no_room)?;
        self.store.iter().try_for_each(|store| store.save_round(&settings, ledger, &state))?;
        Ok(Snapshot { completed: ledger.completed(), model_words: old.model_words, state })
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
        let (settings, snapshot) =
            self.with(|live, _| (live.machine.settings().clone(), live.snapshot.clone()));
        let inspected = Format::of(&settings)
            .inspect(&settings, &snapshot.state, &whole.spool)
            .map_err(no_room)?;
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
                let added =
                    accumulator.aggregator.add(&settings, &snapshot.state, whole.spool, worth);
                accumulator.spoilt = accumulator.spoilt.take().or(added.err().map(no_room));
            }
            Admission::Later => *partial = Some(whole),
            Admission::Counted | Admission::Superseded => {}
        }
        Ok(admission)
    }

    /// Gives the client's token. It blocks.
    pub(super) fn enroll(&self, name: &str, cluster_token: Option<&str>) -> Result<String, Error> {
        check_name_of("client", name).map_err(Error::invalid)?;
        let mut enrolments = lock(&self.enrolments);
        let old = enrolments.clients.get(name).cloned();
        if old.is_none() && enrolments.clients.len() >= MAX_CLIENTS {
            return Err(Error::invalid(format!("it is at its limit of {MAX_CLIENTS} clients")));
        }
        let mut new = old.clone().unwrap_or_else(shardwell_wire::federated::Enrolment::random);
        let token = new.issue(&self.settings().name, cluster_token);
        if old.as_ref() != Some(&new) {
            self.change(&mut enrolments, |it| _ = it.clients.insert(name.into(), new.clone()))?;
            self.with(|live, _| {
                live.machine.handle_enroll(name);
                live.participants
                    .insert(new.id, Enrolled::new(name, &new))
                    .inspect(|old| old.disconnect());
            });
        }
        Ok(token)
    }

    /// It blocks.
    pub(super) fn revoke(&self, name: &str, revocation: u64) -> Result<(), Error> {
        let mut enrolments = lock(&self.enrolments);
        if enrolments.revocations.contains(&revocation) {
            return Ok(());
        }
        let unknown = || Error::new(ErrorKind::NotFound, format!("{name:?} is not enrolled"));
        let id = enrolments.clients.get(name).ok_or_else(unknown)?.id;
        self.change(&mut enrolments, |it| {
            it.clients.remove(name);
            it.revocations.insert(0, revocation);
            it.revocations.truncate(KEPT_REVOCATIONS);
        })?;
        self.with(|live, now| {
            live.machine.handle_revoke(name, now);
            live.participants.remove(&id).inspect(|enrolled| enrolled.disconnect());
        });
        Ok(())
    }

    /// A change takes effect only once it is saved.
    fn change(
        &self,
        enrolments: &mut Enrolments,
        change: impl Fn(&mut Enrolments),
    ) -> Result<(), Error> {
        if let Some(store) = &self.store {
            let mut changed = enrolments.clone();
            change(&mut changed);
            store.save_clients(&changed)?;
        }
        change(enrolments);
        Ok(())
    }
}
