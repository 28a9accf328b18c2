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

use crate::cluster::peers::Peers;
use crate::shard::{Shard, found, moved};
use crate::sync::bug;
use crate::transport::peer::PeerError;
use crate::transport::reply::{Outcome, copy};

const MOST_NEIGHBOURS: usize = REPLY_BYTES / 8;

pub(super) async fn relay(
    shard: &Arc<Shard>,
    peers: &Arc<Peers>,
    mut read: GraphRead,
    version: u64,
    payload: Buffer<u8>,
) -> Outcome {
    let view = shard.views.at(version).await?;
    let (Some(Op::Sample(_)), Ok(inputs)) =
        (read.op, bytemuck::try_cast_slice::<_, Input>(&payload))
    else {
        return Err(Error::invalid("only samples are relayed"));
    };
    read.relay = false;
    if inputs.is_empty() {
        return shard.answer(Call::GraphRead(read), version, payload).await;
    }
    let servers = &view.state.servers;
    let owners = view.state.owners().ok_or_else(moved)?;
    let mut gather =
        Gather::<i64>::new(read, inputs.into(), |slot| owners[slot] as usize, servers.len())?;
    loop {
        let mut asked = JoinSet::new();
        for (index, server) in servers.iter().enumerate() {
            let Some((read, inputs)) = gather.request(index) else { continue };
            let peers = peers.clone();
            let server = server.clone();
            let inputs = copy(inputs)?;
            asked.spawn(async move {
                (index, peers.ask(&server, Call::GraphRead(read), version, inputs).await)
            });
        }
        if asked.is_empty() {
            return found(Found::default(), vec![gather.finish()?]);
        }
        while let Some(answered) = asked.join_next().await {
            match answered.map_err(|_| bug())? {
                (index, Ok((Answer::Found(header), payload))) => {
                    gather.accept(index, header, &payload)?
                }
                (_, Ok(_)) => return Err(bug()),
                (_, Err(PeerError::Refused(error))) => return Err(error),
                (index, Err(error)) => {
                    let address = &servers[index].address;
                    let why = format!("server {index} at {address} is unavailable: {error}");
                    // With replicas, the client should wait for a backup to take over.
                    return Err(if view.state.replicas > 1 {
                        Error::moved(why)
                    } else {
                        Error::unavailable(why)
                    });
                }
            }
            if gather.items() > MOST_NEIGHBOURS {
                let why = format!(
                    "over {MOST_NEIGHBOURS} neighbours are too many to come via one server"
                );
                return Err(Error::invalid(why));
            }
        }
    }
}
