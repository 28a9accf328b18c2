//! Has a server hand over its slots, and watches it do so.

use std::time::Instant;

use shardwell_model::limits::MOVE_TIMEOUT;
use shardwell_wire::messages::{Drain, request};

use crate::transport::{Purpose, TICK};
use crate::{Cluster, Error, ErrorKind, Result};

/// Returns once the server with this number or address has handed over its slots and left.
pub(crate) fn drain(cluster: &Cluster, server: &str) -> Result<()> {
    let client = cluster.client();
    let deadline = cluster.begin()?;
    let servers = client.state(&deadline)?.servers;
    let named =
        server.parse().ok().or_else(|| servers.iter().position(|member| member.address == server));
    let Some(member) = named.and_then(|at| servers.get(at)) else {
        let why = format!(
            "there is no server {server:?}; name one by its address, or by its number below {}",
            servers.len()
        );
        return Err(Error::new(ErrorKind::NotFound, why));
    };
    let node_id = member.node_id;
    client.coordinate(
        request::Call::Drain(Drain { node_id, must_fit: true }),
        Purpose::Write,
        &deadline,
    )?;
    let mut version = 0;
    let mut last_move = Instant::now();
    loop {
        let state = client.state(&deadline)?;
        let Some(now) = state.member(node_id) else { return Ok(()) };
        if member.is_up()
            && !now.is_up()
            && let Some(loss) = state.describe_loss(node_id)
        {
            return Err(Error::unavailable(format!(
                "the server at {} went down as it drained; {loss}",
                now.address
            )));
        }
        if state.map_version() != version {
            version = state.map_version();
            last_move = Instant::now();
        } else if last_move.elapsed() > MOVE_TIMEOUT {
            return Err(Error::unavailable(format!(
                "no slot has moved in {MOVE_TIMEOUT:?}, and the drain goes on; see the servers' logs for one that lacks memory"
            )));
        }
        deadline.pause(TICK / 5)?;
    }
}
