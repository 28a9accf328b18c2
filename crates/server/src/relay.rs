//! Samples for a client that talks to this server alone, by asking the others.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use shardwell_memory::Buffer;
use shardwell_wire::SLOTS;
use shardwell_wire::gather::{Gather, Input, REPLY_BYTES};
use shardwell_wire::messages::graph_read::Op;
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::request::Call;
use shardwell_wire::messages::{Found, GraphRead, Member, Refusal};
use tokio::task::JoinSet;

use crate::node::{Node, Outcome, bug, copy};
use crate::peer::{Peer, Trouble};
use crate::shard::found;

const MOST_IDLE_PEERS: usize = 8;

/// By node id.
#[derive(Default)]
pub(crate) struct IdlePeers(Mutex<HashMap<u64, Vec<Peer>>>);

impl IdlePeers {
    fn of<T>(&self, server: &Member, work: impl FnOnce(&mut Vec<Peer>) -> T) -> T {
        work(
            self.0
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .entry(server.node_id)
                .or_default(),
        )
    }
}

impl Node {
    pub(crate) async fn relay(
        self: &Arc<Self>,
        mut read: GraphRead,
        version: u64,
        payload: Buffer<u8>,
    ) -> Outcome {
        let (shard, inputs) = (self.shard()?, bytemuck::try_cast_slice::<_, Input>(&payload));
        let (view, Some(Op::Sample(_)), Ok(inputs)) =
            (shard.view_at(version).await?, read.op, inputs)
        else {
            return Err(Refusal::invalid("only samples are relayed"));
        };
        view.check_map(read.map_version)?;
        read.relay = false;
        if inputs.is_empty() {
            return shard.answer(Call::GraphRead(read), version, payload).await;
        }
        let (servers, owners) = (
            &view.state.servers,
            view.state.map.as_ref().map_or(&[0; SLOTS][..], |map| &map.owners),
        );
        let mut gather =
            Gather::<i64>::new(read, inputs.into(), |slot| owners[slot] as usize, servers.len());
        loop {
            let mut asked = JoinSet::new();
            for (index, server) in servers.iter().enumerate() {
                let Some((read, inputs)) = gather.request(index) else { continue };
                let (node, server, inputs) = (self.clone(), server.clone(), copy(inputs)?);
                asked.spawn(async move {
                    node.forward(index, &server, Call::GraphRead(read), version, inputs)
                        .await
                        .map(|it| (index, it))
                });
            }
            if asked.is_empty() {
                return found(Found::default(), vec![gather.finish()]);
            }
            while let Some(answered) = asked.join_next().await {
                let (index, (Answer::Found(header), payload)) = answered.map_err(|_| bug())??
                else {
                    return Err(bug());
                };
                gather.accept(index, header, &payload)?;
                if gather.items() > REPLY_BYTES / 8 {
                    return Err(Refusal::invalid(format!(
                        "over {} neighbours are too many to come via one server",
                        REPLY_BYTES / 8
                    )));
                }
            }
        }
    }

    async fn forward(
        &self,
        index: usize,
        server: &Member,
        call: Call,
        version: u64,
        payload: Buffer<u8>,
    ) -> Outcome {
        if server.node_id == self.member.node_id {
            return self.shard()?.answer(call, version, payload).await;
        }
        loop {
            let idle = self.peers.of(server, Vec::pop);
            let fresh = idle.is_none();
            let asked = async {
                let mut peer = match idle {
                    Some(peer) => peer,
                    None => Peer::dial_member(server, self.token()).await?,
                };
                let answered = peer.ask_with(call.clone(), version, &payload).await?;
                self.peers
                    .of(server, |idle| idle.extend((idle.len() < MOST_IDLE_PEERS).then_some(peer)));
                Ok(answered)
            };
            match asked.await {
                Ok((answer, payload)) => return Ok((answer, copy(&payload)?)),
                Err(Trouble::Refused(refusal)) => return Err(refusal),
                Err(trouble) if fresh => {
                    return Err(Refusal::unavailable(format!(
                        "server {index} at {} is unavailable: {trouble}",
                        server.address
                    )));
                }
                // It may have been closed while it was idle.
                Err(_) => {}
            }
        }
    }
}
