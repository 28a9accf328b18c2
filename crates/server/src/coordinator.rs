//! Gives the coordinator's state machine a lock, a clock, and ways to wait.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use shardwell_control::Coordinator;
use shardwell_wire::limits::HEARTBEAT;
use shardwell_wire::messages::act::Step;
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::{Changed, Member, Open, Refusal, State, Table, Watch};
use shardwell_wire::settings::rate_of;
use shardwell_wire::wall_micros;
use tokio::sync::watch::Sender;
use tokio::time::timeout;

use crate::jobs::SharedJobs;
use crate::node::DONE;

pub(crate) struct SharedCoordinator {
    machine: Mutex<Coordinator>,
    version: Sender<u64>,
    /// Signalled when a server reports.
    reports: Sender<()>,
    pub(crate) jobs: SharedJobs,
    /// Held by the save or restore that is under way.
    pub(crate) turn: tokio::sync::Mutex<()>,
}

impl SharedCoordinator {
    pub(crate) fn new(member: Member, servers: usize) -> Self {
        let machine = Coordinator::new(shardwell_wire::random_u64(), member, servers as u32);
        let version = Sender::new(machine.state().version);
        Self {
            machine: Mutex::new(machine),
            version,
            reports: Sender::new(()),
            jobs: SharedJobs::default(),
            turn: Default::default(),
        }
    }

    pub(crate) fn state(&self) -> State {
        self.lock().state().clone()
    }

    pub(crate) fn join(&self, member: Member) -> Result<Answer, Refusal> {
        shardwell_wire::check_address(&member.address).map_err(Refusal::invalid)?;
        let address = member.address.clone();
        self.change(|machine| machine.handle_join(member, Instant::now()))?;
        let state = self.state();
        let (joined, expected) = (state.servers.len(), state.expected_servers);
        tracing::info!("server {address} joined ({joined} of {expected})");
        Ok(Answer::State(state))
    }

    pub(crate) async fn watch(&self, watch: Watch) -> Result<Answer, Refusal> {
        self.lock().handle_watch(watch, Instant::now())?;
        self.reports.send_replace(());
        let mut version = self.version.subscribe();
        let newer = timeout(HEARTBEAT, version.wait_for(|&version| version > watch.version));
        let changed = newer.await.is_ok();
        Ok(if changed { Answer::State(self.state()) } else { DONE })
    }

    pub(crate) async fn open(&self, open: Open) -> Result<Answer, Refusal> {
        let table = self.change(|machine| machine.handle_open(open, wall_micros()))?;
        Ok(self.settled(Some(table)).await)
    }

    pub(crate) async fn drop_table(&self, id: u64) -> Result<Answer, Refusal> {
        self.change(|machine| machine.handle_drop(id));
        Ok(self.settled(None).await)
    }

    /// Checks a step's servers, and spells out the rates that are the tables' own.
    pub(crate) fn complete_step(&self, step: &mut Step) -> Result<(), Refusal> {
        let machine = self.lock();
        let State { servers, tables, .. } = machine.state();
        if step.servers.iter().any(|&server| server as usize >= servers.len()) {
            return Err(Refusal::invalid("the step names a server that there is not"));
        }
        for rate in step.rates.iter_mut().filter(|rate| rate.lr.is_none()) {
            let table = tables.binary_search_by(|table| table.name.cmp(&rate.table)).ok();
            rate.lr = table.and_then(|at| tables[at].settings?.optimizer).map(rate_of);
        }
        Ok(())
    }

    /// Waits for the servers to catch up, so that other clients see the change too. This client
    /// sees it in any case, since its requests name the version.
    pub(crate) async fn settled(&self, table: Option<Table>) -> Answer {
        let state_version = *self.version.borrow();
        let mut reports = self.reports.subscribe();
        let _ = timeout(HEARTBEAT, async {
            while !self.lock().is_settled(state_version, Instant::now()) {
                let _ = reports.changed().await;
            }
        })
        .await;
        Answer::Changed(Changed { state_version, table, now_micros: wall_micros() })
    }

    pub(crate) fn change<T>(&self, change: impl FnOnce(&mut Coordinator) -> T) -> T {
        let mut machine = self.lock();
        let result = change(&mut machine);
        let new = machine.state().version;
        self.version.send_if_modified(|version| std::mem::replace(version, new) != new);
        result
    }

    fn lock(&self) -> MutexGuard<'_, Coordinator> {
        self.machine.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
