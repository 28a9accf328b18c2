//! A save or a restore needs the same servers to hold the same slots from its start to its end.

use std::sync::Arc;

use shardwell_checkpoint::Meter;
use shardwell_model::limits::{CATCH_UP_TIMEOUT, FAILURE_TIMEOUT, HEARTBEAT};
use shardwell_model::{Error, ErrorKind};
use shardwell_wire::messages::{Member, Slot, State};
use tokio::sync::MutexGuard;
use tokio::time::timeout;

use crate::clock::TICK;
use crate::coordinator::Coordinator;
use crate::coordinator::state::Published;

const MOST_TRIES: usize = 5;

pub(super) fn same_holders(left: &State, right: &State) -> bool {
    let same = |(left, right): (&Slot, &Slot)| {
        left.primary == right.primary && left.secondaries().eq(right.secondaries())
    };
    left.slots().iter().zip(right.slots()).all(same)
}

/// While it lives, it is this task's turn and no slot begins to move.
pub(super) struct Turn<'a> {
    coordinator: &'a Coordinator,
    tries: usize,
    _turn: MutexGuard<'a, ()>,
}

impl<'a> Turn<'a> {
    pub(super) async fn take(coordinator: &'a Coordinator) -> Self {
        let turn = Self { _turn: coordinator.turn.lock().await, coordinator, tries: 0 };
        // Saves without a pause must not keep lost copies from being made again.
        coordinator.cluster.change(|machine, now| {
            machine.handle_tick(now);
            machine.handle_pin(true);
        });
        turn
    }

    /// The state, once no slot is being handed over.
    pub(super) async fn steady(&self) -> State {
        let version = self.coordinator.cluster.decided_version();
        let mut published = self.coordinator.cluster.subscribe();
        let is_steady = |it: &Arc<Published>| {
            it.state.version >= version
                && it.state.slots().iter().all(|slot| slot.transfer_since == 0)
        };
        // While the store is away, the last state that it took will do.
        let _ = timeout(CATCH_UP_TIMEOUT, published.wait_for(is_steady)).await;
        self.coordinator.cluster.published().state.clone()
    }

    /// Whether a failure came from a change since `state`, so that another try is worth it.
    pub(super) async fn retries(&mut self, state: &State, error: &Error, meter: &Meter) -> bool {
        self.tries += 1;
        let cluster = &self.coordinator.cluster;
        if self.tries >= MOST_TRIES
            || !matches!(error.kind, ErrorKind::Unavailable | ErrorKind::Moved)
        {
            return false;
        }
        let has_restarted = |newer: &State, server: &Member| {
            newer.member(server.node_id).is_some_and(|it| it.incarnation != server.incarnation)
        };
        let has_changed = |it: &Arc<Published>| {
            !same_holders(&it.state, state)
                || state.servers.iter().any(|server| has_restarted(&it.state, server))
        };
        let mut published = cluster.subscribe();
        let mut wait =
            if state.replicas > 1 { FAILURE_TIMEOUT + HEARTBEAT } else { Default::default() };
        while !cluster.is_deposed() {
            if timeout(wait, published.wait_for(has_changed)).await.is_ok() {
                return true;
            }
            // A server with a data folder is waited for until the caller's timeout calls the task off.
            let is_awaited = |server: &Member| server.is_durable() && !server.is_up();
            if meter.is_cancelled() || !cluster.published().state.servers.iter().any(is_awaited) {
                break;
            }
            wait = TICK;
        }
        false
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.coordinator.cluster.change(|machine, _| machine.handle_pin(false));
        }
    }
}
