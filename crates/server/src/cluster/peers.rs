//! Calls to any server of the cluster, on connections that are kept for the next time.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use shardwell_memory::Buffer;
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::request::Call;
use shardwell_wire::messages::{Member, State};

use crate::shard::Shard;
use crate::sync::lock;
use crate::transport::peer::{Connector, Peer, PeerError};

const MOST_IDLE: usize = 8;

pub(crate) struct Peers {
    pub(crate) connector: Arc<Connector>,
    /// This node's own shard, which is called without a connection.
    local: Option<Arc<Shard>>,
    /// By node id.
    idle: Mutex<HashMap<u64, Vec<Peer>>>,
}

impl Peers {
    pub(crate) fn new(connector: Arc<Connector>, local: Option<Arc<Shard>>) -> Self {
        Self { connector, local, idle: Mutex::default() }
    }

    /// Closes the connections to servers that have left.
    pub(crate) fn retain(&self, state: &State) {
        lock(&self.idle).retain(|&node_id, _| state.member(node_id).is_some());
    }

    /// The call must be one that is harmless to repeat.
    pub(crate) async fn ask(
        &self,
        server: &Member,
        call: Call,
        version: u64,
        payload: Buffer<u8>,
    ) -> Result<(Answer, Buffer<u8>), PeerError> {
        if let Some(shard) = &self.local
            && server.node_id == self.connector.node_id
        {
            return Ok(shard.answer(call, version, payload).await?);
        }
        loop {
            let idle = lock(&self.idle).get_mut(&server.node_id).and_then(Vec::pop);
            let was_idle = idle.is_some();
            let mut peer = match idle {
                Some(peer) => peer,
                None => self.connector.dial_member(server).await?,
            };
            match peer.ask_with(call.clone(), version, &[&payload]).await {
                Ok(reply) => {
                    self.keep(server.node_id, peer);
                    return Ok(reply);
                }
                // The server may have closed it while it was idle.
                Err(PeerError::Stream(_)) if was_idle => {}
                Err(error) => return Err(error),
            }
        }
    }

    fn keep(&self, node_id: u64, peer: Peer) {
        let mut idle = lock(&self.idle);
        let peers = idle.entry(node_id).or_default();
        if peers.len() < MOST_IDLE {
            peers.push(peer);
        }
    }
}
