//! The way to a federation's coordinator, which unlike a cluster may be started again.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use shardwell_memory::Buffer;
use shardwell_model::limits::FEDERATION_POLL;
use shardwell_wire::federated::response::News;
use shardwell_wire::messages::reply::Answer;

use crate::client::{Client, lock};
use crate::net::{Call, Conversation, Endpoint, Patience, Purpose};
use crate::per_process::PerProcess;
use crate::{Cluster, ErrorKind, Result};

const LONGEST_PAUSE: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(super) struct Line {
    pub(super) cluster: Cluster,
    /// The node that last answered.
    reached: Arc<PerProcess<Mutex<Option<Endpoint>>>>,
}

/// One go at one node.
pub(super) struct Try<'a> {
    client: &'a Client,
    patience: &'a Patience,
    endpoint: Endpoint,
    heard: Option<Instant>,
    /// How many of the last calls were carried out, even if a later one failed.
    pub(super) answered: usize,
}

impl Line {
    pub(super) fn new(cluster: Cluster) -> Self {
        Self { cluster, reached: Arc::new(PerProcess::new(Mutex::default())) }
    }

    /// Does `work` at each address in turn, until the coordinator has been away for the timeout.
    /// Unless it `may_return`, one that has died is not waited for.
    pub(super) fn persist<T>(
        &self,
        may_return: bool,
        mut work: impl FnMut(&mut Try<'_>) -> Result<T>,
    ) -> Result<T> {
        let (client, reached) = (self.cluster.client(), self.reached.get(|_| Mutex::default()));
        let (mut patience, mut heard) = (client.patience(), Instant::now());
        let (timeout, grace) = (patience.timeout, patience.grace);
        let (known, given) = (client.atlas.known(), &client.atlas.entrance.addresses);
        let coordinator = known.iter().map(|it| &it.coordinator.addresses[0]);
        let candidates = known
            .iter()
            .filter(|it| it.is_elected())
            .flat_map(|it| &it.servers)
            .map(|it| &it.addresses[0]);
        let addresses: Vec<_> = coordinator.chain(given).chain(candidates).collect();
        // A NAT or a dead machine leaves a connection silent, so there must be time for others.
        patience.timeout /= 3.max(given.len() as u32);
        // Clients mostly wait, and one machine may have a thousand of them.
        (patience.grace, patience.tick) =
            (Duration::ZERO, (patience.timeout / 10).min(LONGEST_PAUSE / 2));
        let (mut turns, mut failed) = (addresses.iter().cycle(), None);
        loop {
            client.check_open()?;
            let endpoint = lock(reached).clone().unwrap_or_else(|| {
                let other =
                    turns.by_ref().take(addresses.len()).find(|&&it| Some(it) != failed.as_ref());
                Endpoint {
                    node_id: None,
                    ..Endpoint::of_node("the coordinator", other.unwrap_or(&addresses[0]), 0)
                }
            });
            let (mut attempt, start) = (
                Try { client, patience: &patience, endpoint, heard: None, answered: 0 },
                Instant::now(),
            );
            match work(&mut attempt) {
                Err(error) if error.kind() == ErrorKind::Unavailable => {
                    (*lock(reached), failed, heard) =
                        (None, attempt.endpoint.addresses.pop(), attempt.heard.unwrap_or(heard));
                    let was_silent = attempt.heard.unwrap_or(start).elapsed() >= patience.timeout;
                    if heard.elapsed() >= if may_return || was_silent { timeout } else { grace } {
                        return Err(error);
                    }
                    patience.rest(
                        (heard.elapsed() / 8).clamp(Duration::from_millis(1), LONGEST_PAUSE),
                    )?;
                }
                result => {
                    *lock(reached) = attempt.heard.map(|_| attempt.endpoint);
                    return result;
                }
            }
        }
    }
}

impl Try<'_> {
    /// How long the coordinator may hold a call, so that silence means trouble.
    pub(super) fn wait_millis(&self) -> u32 {
        (self.patience.timeout / 3).min(FEDERATION_POLL).as_millis() as u32
    }

    /// Gives the last call's answer.
    pub(super) fn send(&mut self, calls: Vec<Call<'_>>) -> Result<(Option<News>, Buffer<u8>)> {
        let endpoint = self.endpoint.clone();
        let mut asked = [Conversation::new(&endpoint, calls)];
        let result = self.client.exchange(Purpose::Read, self.patience, &mut asked);
        let [mut asked] = asked;
        let is_done = |call: &&Call<'_>| !matches!(call.answer, None | Some(Answer::Refusal(_)));
        self.answered = asked.calls.iter().take_while(is_done).count();
        if self.answered > 0 {
            (self.endpoint.node_id, self.heard) =
                (asked.reached.as_ref().unwrap_or(&endpoint).node_id, Some(Instant::now()));
        }
        result?;
        let last = asked.calls.pop().expect("there was a call");
        Ok((
            if let Some(Answer::Response(response)) = last.answer { response.news } else { None },
            last.arrays,
        ))
    }
}
