//! With etcd, any server can coordinate. This finds out which does, and stands when none does.

use std::sync::Arc;
use std::time::{Duration, Instant};

use shardwell_control::Coordinator;
use shardwell_model::limits::{ELECTION_LEASE, JOIN_TIMEOUT, SERVER_HEARTBEAT};
use shardwell_model::{random_u64, wall_micros};
use shardwell_wire::messages::Member;
use tokio::sync::watch::Sender;
use tokio::time::sleep;

use crate::coordinator::{SharedCoordinator, govern, is_dead};
use crate::etcd::{Etcd, EtcdError, Office};
use crate::node::Node;
use crate::{Phase, lock};

const PAUSE: Duration = Duration::from_millis(200);

pub(crate) struct Candidate {
    pub(crate) node: Arc<Node>,
    /// For a cluster that does not exist yet.
    pub(crate) servers: u32,
    pub(crate) replicas: u32,
    /// The coordinator's address.
    pub(crate) leader: Sender<Option<String>>,
}

impl Candidate {
    pub(crate) async fn run(self) {
        let (etcd, start, mut warned) =
            (self.node.etcd.as_ref().expect("it has one"), Instant::now(), false);
        loop {
            match self.look(etcd).await {
                Ok(()) => warned = false,
                Err(error) => {
                    let is_final =
                        matches!(error, EtcdError::Refused(_)) || start.elapsed() > JOIN_TIMEOUT;
                    if is_final && *self.node.phase.borrow() == Phase::Joining {
                        return self.node.enter(Phase::Failed(error.to_string()));
                    }
                    if !std::mem::replace(&mut warned, true) {
                        tracing::warn!("{error}");
                    }
                }
            }
            sleep(if self.node.is_in_touch() { 2 * SERVER_HEARTBEAT } else { PAUSE }).await;
        }
    }

    async fn look(&self, etcd: &Etcd) -> Result<(), EtcdError> {
        if let Some((leader, lease)) = etcd.leader().await? {
            let is_own = leader.node_id == self.node.member.node_id;
            // Deposing one that lives is safe too, since all that it does is fenced.
            if !is_own && (self.node.is_in_touch() || !is_dead(&self.node, &leader).await) {
                self.follow(&leader);
                return Ok(());
            }
            etcd.revoke(lease).await;
        }
        let asked = Instant::now();
        let Some(mut office) = etcd.campaign(&self.node.member).await? else { return Ok(()) };
        let known = self.node.state();
        let founded = || {
            Coordinator::new(random_u64(), self.node.member.clone(), self.servers, self.replicas)
                .state()
                .clone()
        };
        let state = office.state.take().unwrap_or_else(founded);
        if known.version > 0
            && (state.cluster_id != known.cluster_id || state.version < known.version)
        {
            etcd.revoke(office.lease).await;
            return Err(EtcdError::Refused(
                "this cluster's state is gone from it; serving with the last map".into(),
            ));
        }
        let machine = Coordinator::succeed(state, self.node.member.clone(), wall_micros());
        if etcd.store(&mut office, machine.state()).await? {
            let coordinator =
                Arc::new(SharedCoordinator::new(machine, Some(asked + ELECTION_LEASE)));
            tracing::info!("this server coordinates");
            self.node.appoint(Some(coordinator.clone()));
            self.follow(&self.node.member);
            let why = self.lead(etcd, office, &coordinator).await;
            self.node.appoint(None);
            coordinator.deposed.send_replace(true);
            tracing::warn!("this server no longer coordinates: {why}");
        }
        Ok(())
    }

    fn follow(&self, leader: &Member) {
        let address = Some(self.node.address_of(leader).to_owned());
        self.leader.send_if_modified(|known| std::mem::replace(known, address.clone()) != address);
    }

    /// It goes on while etcd is away, but can then change nothing and promises no leases.
    async fn lead(
        &self,
        etcd: &Etcd,
        mut office: Office,
        coordinator: &Arc<SharedCoordinator>,
    ) -> String {
        let lease = office.lease;
        let renew = async {
            loop {
                let asked = Instant::now();
                match (etcd.renew(lease).await, &coordinator.office) {
                    (Ok(true), Some(until)) => *lock(until) = asked + ELECTION_LEASE,
                    (Ok(_), _) => return,
                    (Err(_), _) => {}
                }
                // After a member of etcd has hung, the lease has no time for a pause.
                sleep(SERVER_HEARTBEAT.saturating_sub(asked.elapsed())).await;
            }
        };
        let store = async {
            let (mut decided, mut warned) = (coordinator.decided.subscribe(), false);
            loop {
                let version = coordinator.published.borrow().state.version;
                let _ = decided.wait_for(|&decided| decided > version).await;
                let state = coordinator.change(|machine, _| machine.state().clone());
                match etcd.store(&mut office, &state).await {
                    Ok(true) => (warned, _) = (false, coordinator.publish(state)),
                    Ok(false) => return,
                    Err(error) => {
                        if !std::mem::replace(&mut warned, true) {
                            tracing::warn!("no change can take effect: {error}");
                        }
                        sleep(PAUSE).await;
                    }
                }
            }
        };
        tokio::select! {
            () = renew => "its lease has ended".into(),
            () = store => "its office was taken".into(),
            () = govern(self.node.clone(), coordinator.clone()) => unreachable!(),
            error = coordinator.keep_memos(&self.node) => error.message,
        }
    }
}
