//! Samples for a client that talks to this server alone, by asking the others.

use std::sync::Arc;

use shardwell_memory::Buffer;
use shardwell_model::Error;
use shardwell_wire::graph::gather::{Gather, Input, REPLY_BYTES};
use shardwell_wire::messages::graph_read::Op;
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::request::Call;
use shardwell_wire::messages::{Found, GraphRead};
use tokio::task::JoinSet;

use crate::node::{Node, Outcome, bug, copy};
use crate::peer::Trouble;
use crate::shard::found;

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
            return Err(Error::invalid("only samples are relayed"));
        };
        read.relay = false;
        if inputs.is_empty() {
            return shard.answer(Call::GraphRead(read), version, payload, false).await;
        }
        let (servers, owners) =
            (&view.state.servers, view.state.owners().ok_or_else(crate::shard::moved)?);
        let mut gather =
            Gather::<i64>::new(read, inputs.into(), |slot| owners[slot] as usize, servers.len());
        loop {
            let mut asked = JoinSet::new();
            for (index, server) in servers.iter().enumerate() {
                let Some((read, inputs)) = gather.request(index) else { continue };
                let (node, server, inputs) = (self.clone(), server.clone(), copy(inputs)?);
                let is_replicated = view.state.replicas > 1;
                asked.spawn(async move {
                    match node.forward(&server, Call::GraphRead(read), version, inputs).await {
                        Ok(answered) => Ok((index, answered)),
                        Err(Trouble::Refused(error)) => Err(error),
                        Err(trouble) => {
                            let why = format!(
                                "server {index} at {} is unavailable: {trouble}",
                                server.address
                            );
                            Err(if is_replicated {
                                Error::moved(why)
                            } else {
                                Error::unavailable(why)
                            })
                        }
                    }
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
                    return Err(Error::invalid(format!(
                        "over {} neighbours are too many to come via one server",
                        REPLY_BYTES / 8
                    )));
                }
            }
        }
    }
}
