//! The way to a federation's coordinator, which unlike a cluster may be started again.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use shardwell_memory::Buffer;
use shardwell_model::limits::FEDERATION_POLL;
use shardwell_wire::federated::response::Body;
use shardwell_wire::federated::{ParticipantCall, participant_call};
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::request;

use crate::per_process::PerProcess;
use crate::routing::Client;
use crate::threads::lock;
use crate::transport::{Call, Deadline, Endpoint, Pipeline, Purpose};
use crate::{Cluster, ErrorKind, Result};

const LONGEST_PAUSE: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(super) struct Channel {
    pub(super) cluster: Cluster,
    /// The node that last answered.
    reached: Arc<PerProcess<Mutex<Option<Endpoint>>>>,
}

pub(super) fn participant_call(action: participant_call::Action) -> request::Call {
    request::Call::ParticipantCall(ParticipantCall { action: Some(action) })
}

/// One try at one node.
pub(super) struct Attempt<'a> {
    client: &'a Client,
    deadline: &'a Deadline,
    endpoint: Endpoint,
    /// When the node last answered.
    heard: Option<Instant>,
    /// How many of the last calls were carried out, even if a later one failed.
    pub(super) answered: usize,
}

impl Channel {
    /// Whether the next coordinator has the federations of this one.
    pub(super) fn has_succession(&self) -> bool {
        self.cluster.client().router.known().is_some_and(|topology| topology.has_succession())
    }

    pub(super) fn new(cluster: Cluster) -> Self {
        Self { cluster, reached: Arc::new(PerProcess::new(Mutex::default())) }
    }

    /// Does `work` at each address in turn, until the coordinator has been away for the timeout.
    /// Unless it `may_return`, one that has died is not waited for.
    pub(super) fn retry<T>(
        &self,
        may_return: bool,
        mut work: impl FnMut(&mut Attempt<'_>) -> Result<T>,
    ) -> Result<T> {
        let client = self.cluster.client();
        let reached = self.reached.get(|_| Mutex::default());
        let addresses = candidates(client);
        let mut deadline = client.deadline();
        let Deadline { timeout, connect_grace, .. } = deadline;
        // A NAT or a dead machine leaves a connection silent, so there must be time for others.
        deadline.timeout /= 3.max(client.router.bootstrap.addresses.len() as u32);
        deadline.connect_grace = Duration::ZERO;
        // Clients mostly wait, and one machine may have a thousand of them.
        deadline.tick = (deadline.timeout / 10).min(LONGEST_PAUSE / 2);
        let mut turns = addresses.iter().cycle();
        let mut failed = None;
        let mut heard = Instant::now();
        loop {
            client.check_open()?;
            let endpoint = lock(reached).clone().unwrap_or_else(|| {
                let mut round = turns.by_ref().take(addresses.len());
                let other = round.find(|&address| Some(address) != failed.as_ref());
                let address = other.unwrap_or(&addresses[0]);
                Endpoint { node_id: None, ..Endpoint::of_node("the coordinator", address, 0) }
            });
            let start = Instant::now();
            let mut attempt =
                Attempt { client, deadline: &deadline, endpoint, heard: None, answered: 0 };
            match work(&mut attempt) {
                Err(error) if error.kind() == ErrorKind::Unavailable => {
                    *lock(reached) = None;
                    failed = attempt.endpoint.addresses.pop();
                    heard = attempt.heard.unwrap_or(heard);
                    let was_silent = attempt.heard.unwrap_or(start).elapsed() >= deadline.timeout;
                    let limit = if may_return || was_silent { timeout } else { connect_grace };
                    if heard.elapsed() >= limit {
                        return Err(error);
                    }
                    let pause = heard.elapsed() / 8;
                    deadline.sleep(pause.clamp(Duration::from_millis(1), LONGEST_PAUSE))?;
                }
                result => {
                    *lock(reached) = attempt.heard.map(|_| attempt.endpoint);
                    return result;
                }
            }
        }
    }
}

/// Where the coordinator may be, the likeliest address first.
fn candidates(client: &Client) -> Vec<String> {
    let mut addresses = client.router.bootstrap.addresses.clone();
    if let Some(topology) = client.router.known() {
        addresses.insert(0, topology.coordinator.addresses[0].clone());
        if topology.has_succession() {
            addresses.extend(topology.servers.iter().map(|server| server.addresses[0].clone()));
        }
    }
    addresses
}

impl Attempt<'_> {
    /// How long the coordinator may hold a call, so that silence means trouble.
    pub(super) fn wait_millis(&self) -> u32 {
        (self.deadline.timeout / 3).min(FEDERATION_POLL).as_millis() as u32
    }

    /// Gives the last call's answer.
    pub(super) fn send(&mut self, calls: Vec<Call<'_>>) -> Result<(Option<Body>, Buffer<u8>)> {
        let mut pipeline = Pipeline::new(&self.endpoint, calls);
        let pipelines = std::slice::from_mut(&mut pipeline);
        let result = self.client.exchange(pipelines, Purpose::Read, self.deadline);
        let node_id = pipeline.peer().node_id;
        let mut responses: Vec<_> =
            pipeline.into_responses().map_while(|response| response).collect();
        self.answered = responses.len();
        if self.answered > 0 {
            self.endpoint.node_id = node_id;
            self.heard = Some(Instant::now());
        }
        result?;
        let last = responses.pop().expect("there was a call");
        let body = if let Answer::Response(response) = last.answer { response.body } else { None };
        Ok((body, last.arrays))
    }
}
