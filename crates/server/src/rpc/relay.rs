//! Samples for a client that talks to this server alone, by asking the others.

use std::sync::Arc;

use shardwell_memory::Buffer;
use shardwell_model::Error;
use shardwell_wire::graph::gather::{Gather, REPLY_BYTES};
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

pub(super) async fn relay(
    shard: &Arc<Shard>,
    peers: &Arc<Peers>,
    mut read: GraphRead,
    version: u64,
    payload: Buffer<u8>,
) -> Outcome {
    let Some(Op::Sample(sample)) = read.op else {
        return Err(Error::invalid("only samples are relayed"));
    };
    read.relay = false;
    if payload.is_empty() {
        return shard.read_graph(read, version, payload, None).await;
    }
    if sample.temporal.is_some() {
        gather::<3>(shard, peers, read, version, &payload).await
    } else {
        gather::<2>(shard, peers, read, version, &payload).await
    }
}

/// An input has `N` words.
async fn gather<const N: usize>(
    shard: &Arc<Shard>,
    peers: &Arc<Peers>,
    read: GraphRead,
    version: u64,
    payload: &[u8],
) -> Outcome {
    let view = shard.views.at(version).await?;
    let Ok((inputs, [])) = bytemuck::try_cast_slice(payload).map(<[i64]>::as_chunks) else {
        return Err(Error::invalid("the read is malformed"));
    };
    let servers = &view.state.servers;
    let owners = view.state.owners().ok_or_else(moved)?;
    let mut gather =
        Gather::<i64, N>::new(read, inputs.into(), |slot| owners[slot] as usize, servers.len())?;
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
            let most = REPLY_BYTES / gather.item_bytes();
            if gather.items() > most {
                let why = format!("over {most} neighbours are too many to come via one server");
                return Err(Error::invalid(why));
            }
        }
    }
}
