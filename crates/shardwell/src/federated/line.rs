//! The way to a federation's coordinator, which unlike a cluster may be started again.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use shardwell_memory::Buffer;
use shardwell_wire::federation::response::News;
use shardwell_wire::limits::FEDERATION_POLL;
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
        let most = if may_return { patience.timeout } else { patience.grace };
        let (known, given) = (client.atlas.known(), &client.atlas.entrance.addresses);
        let coordinator = known.iter().map(|it| &it.coordinator.addresses[0]);
        let heirs = known
            .iter()
            .filter(|it| it.is_elected())
            .flat_map(|it| &it.servers)
            .map(|it| &it.addresses[0]);
        let addresses: Vec<_> = coordinator.chain(given).chain(heirs).collect();
        // A silent address must leave time for the others.
        patience.timeout /=
            if known.as_ref().is_some_and(|it| it.is_elected()) { 2 } else { given.len() as u32 };
        patience.grace = Duration::ZERO;
        let mut addresses = addresses.into_iter().cycle().map(|address| Endpoint {
            node_id: None,
            ..Endpoint::of_node("the coordinator", address, 0)
        });
        loop {
            client.check_open()?;
            let endpoint =
                lock(reached).clone().or_else(|| addresses.next()).expect("there is an address");
            let mut attempt = Try { client, patience: &patience, endpoint, heard: None };
            let result = work(&mut attempt);
            *lock(reached) = attempt.heard.map(|_| attempt.endpoint);
            heard = attempt.heard.unwrap_or(heard);
            match result {
                Err(error) if error.kind() == ErrorKind::Unavailable && heard.elapsed() < most => {
                    patience.rest(
                        (heard.elapsed() / 8).clamp(Duration::from_millis(1), LONGEST_PAUSE),
                    )?;
                }
                result => return result,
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
        self.client.exchange(Purpose::Read, self.patience, &mut asked)?;
        let [mut asked] = asked;
        (self.endpoint.node_id, self.heard) =
            (asked.reached.as_ref().unwrap_or(&endpoint).node_id, Some(Instant::now()));
        let last = asked.calls.pop().expect("there was a call");
        Ok((
            if let Some(Answer::Response(response)) = last.answer { response.news } else { None },
            last.arrays,
        ))
    }
}
