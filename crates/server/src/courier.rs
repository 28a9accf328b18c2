//! Takes a coordinator's call to whichever servers lead some slots, through any change of map.

use std::sync::Arc;
use std::time::{Duration, Instant};

use shardwell_memory::Buffer;
use shardwell_model::limits::SERVER_HEARTBEAT;
use shardwell_model::{Error, ErrorKind, SlotSet};
use shardwell_wire::messages::member::Health;
use shardwell_wire::messages::request::Call;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::coordinator::SharedCoordinator;
use crate::node::{Node, bug, copy};
use crate::peer::Trouble;

pub(crate) enum Undelivered {
    Refused(Error),
    /// A dead server had the only copy of some slots. It goes on if they are given up.
    Stranded(Error),
}

impl SharedCoordinator {
    /// Takes the slots that have answered out of `left`, and gives the last answer's payload.
    pub(crate) async fn deliver(
        &self,
        node: &Arc<Node>,
        left: &mut SlotSet,
        call: impl Fn(SlotSet) -> Call,
        payload: &[u8],
    ) -> Result<Buffer<u8>, Undelivered> {
        let (mut published, start, mut answer) =
            (self.published.subscribe(), Instant::now(), Buffer::default());
        while !left.is_empty() {
            let (known, mut asked) = (published.borrow_and_update().clone(), JoinSet::new());
            let (state, mut failure) = (&known.state, None);
            for (index, share) in known.shares.iter().enumerate().filter(|(_, it)| it.meets(left)) {
                let (node, server, slots) =
                    (node.clone(), state.servers[index].clone(), share.intersection(left));
                let (call, version, payload) =
                    (call(slots), state.version, copy(payload).map_err(Undelivered::Refused)?);
                asked.spawn(async move {
                    (index, slots, node.forward(&server, call, version, payload).await)
                });
            }
            let is_overtaken = |it: &Arc<crate::coordinator::Published>| {
                it.state.map_version() != state.map_version()
            };
            loop {
                let joined = tokio::select! {
                    biased;
                    joined = asked.join_next() => joined,
                    _ = published.wait_for(is_overtaken) => None,
                };
                let Some(joined) = joined else { break };
                let (index, slots, answered) = joined.map_err(|_| Undelivered::Refused(bug()))?;
                let server = &state.servers[index];
                let name = || format!("server {index} at {}", server.address);
                match answered {
                    Ok((_, payload)) => (*left, answer) = (left.difference(&slots), payload),
                    Err(Trouble::Refused(error)) if error.kind == ErrorKind::Moved => {}
                    Err(Trouble::Refused(error)) => {
                        failure = Some(Undelivered::Refused(error.within(name())))
                    }
                    Err(trouble) => {
                        let loss = state
                            .describe_loss(server.node_id)
                            .filter(|_| server.health() == Health::Dead);
                        let why = |loss| {
                            Error::unavailable(format!(
                                "{}: it cannot be reached ({trouble}); {loss}",
                                name()
                            ))
                        };
                        failure = failure.or(loss.map(why).map(Undelivered::Stranded));
                    }
                }
            }
            failure.map_or(Ok(()), Err)?;
            if !left.is_empty() {
                let pause = start.elapsed().clamp(Duration::from_millis(1), SERVER_HEARTBEAT);
                let _ = timeout(pause, published.wait_for(is_overtaken)).await;
            }
        }
        Ok(answer)
    }
}
