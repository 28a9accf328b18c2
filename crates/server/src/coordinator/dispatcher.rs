//! Takes a coordinator's call to whichever servers lead some slots, through any change of map.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::{Duration, Instant};

use shardwell_memory::Buffer;
use shardwell_model::{Error, ErrorKind, SlotSet};
use shardwell_wire::messages::State;
use shardwell_wire::messages::member::Health;
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::request::Call;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::state::{ClusterState, Published};
use crate::cluster::peers::Peers;
use crate::sync::bug;
use crate::transport::peer::PeerError;
use crate::transport::reply::copy;

const LONGEST_PAUSE: Duration = Duration::from_millis(500);
/// A call that has no answer is sent again on a new connection, after ever longer waits, in case a
/// proxy or a NAT has swallowed it.
const ANSWER_WAITS: RangeInclusive<Duration> = Duration::from_secs(1)..=Duration::from_secs(16);

pub(super) enum Undelivered {
    Refused(Error),
    /// A dead server had the only copy of some slots. A later try succeeds if they are given up.
    Stranded(Error),
}

pub(super) struct Dispatcher {
    pub(super) cluster: Arc<ClusterState>,
    pub(super) peers: Arc<Peers>,
}

impl Dispatcher {
    /// Takes the slots that have answered out of `left`, and hands each answer to `take`. It waits
    /// for a failover or a move for as long as that takes. The call must be harmless to repeat.
    pub(super) async fn deliver(
        &self,
        left: &mut SlotSet,
        call: impl Fn(SlotSet) -> Call,
        payload: &[u8],
        mut take: impl FnMut(Answer, Buffer<u8>),
    ) -> Result<(), Undelivered> {
        let mut published = self.cluster.subscribe();
        let start = Instant::now();
        while !left.is_empty() {
            let known = published.borrow_and_update().clone();
            let state = &known.state;
            let mut asked = JoinSet::new();
            for (index, share) in known.shares.iter().enumerate().filter(|(_, it)| it.meets(left)) {
                let peers = self.peers.clone();
                let known = known.clone();
                let slots = share.intersection(left);
                let call = call(slots);
                let payload = copy(payload).map_err(Undelivered::Refused)?;
                asked.spawn(async move {
                    let state = &known.state;
                    (
                        index,
                        slots,
                        peers.ask(&state.servers[index], call, state.version, payload).await,
                    )
                });
            }
            let has_new_map =
                |newer: &Arc<Published>| newer.state.map_version() != state.map_version();
            let mut failure = None;
            let wait = start.elapsed().clamp(*ANSWER_WAITS.start(), *ANSWER_WAITS.end());
            loop {
                let joined = tokio::select! {
                    biased;
                    joined = asked.join_next() => joined,
                    _ = published.wait_for(has_new_map) => None,
                    () = sleep(wait) => None,
                };
                let Some(joined) = joined else { break };
                match joined.map_err(|_| Undelivered::Refused(bug()))? {
                    (_, slots, Ok((answer, payload))) => {
                        *left = left.difference(&slots);
                        take(answer, payload);
                    }
                    (index, _, Err(error)) => failure = failure.or(as_failure(state, index, error)),
                }
            }
            failure.map_or(Ok(()), Err)?;
            if !left.is_empty() {
                let pause = start.elapsed().clamp(Duration::from_millis(1), LONGEST_PAUSE);
                let _ = timeout(pause, published.wait_for(has_new_map)).await;
            }
        }
        Ok(())
    }
}

/// `None` if the server's slots may yet answer: there, elsewhere, or after a restart.
fn as_failure(state: &State, index: usize, error: PeerError) -> Option<Undelivered> {
    let server = &state.servers[index];
    let name = format!("server {index} at {}", server.address);
    match error {
        PeerError::Refused(error) if error.kind == ErrorKind::Moved => None,
        PeerError::Refused(error) => Some(Undelivered::Refused(error.within(name))),
        PeerError::Stream(error) if server.health() == Health::Dead && !server.is_durable() => {
            let loss = state.describe_loss(server.node_id)?;
            let why = format!("{name}: it cannot be reached ({error}); {loss}");
            Some(Undelivered::Stranded(Error::unavailable(why)))
        }
        PeerError::Stream(_) => None,
    }
}
