//! Has a server hand over its slots, and watches it do so.

use std::time::Instant;

use shardwell_model::limits::{DRAIN_PATIENCE, MOVE_TIMEOUT};
use shardwell_wire::messages::{Drain, Member, request};

use crate::transport::{Purpose, TICK};
use crate::{Cluster, Error, ErrorKind, Result};

/// Returns once the server with this number or address has handed over its slots and left. With
/// `force`, one that is down is given up, with the rows of which it has the only copy.
pub(crate) fn drain(cluster: &Cluster, server: &str, force: bool) -> Result<()> {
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
    let call = request::Call::Drain(Drain { node_id, must_fit: true, force, is_ending: false });
    let mut version = 0;
    let mut last_move = Instant::now();
    let mut stuck_since = None;
    loop {
        let state = client.state(&deadline)?;
        let Some(member) = state.member(node_id) else { return Ok(()) };
        let stays = |other: &Member| other.is_up() && other.draining == 0;
        let is_under_way = member.draining > 0 && member.is_up() && state.servers.iter().any(stays);
        // The coordinator begins the drain, or says what stands in its way.
        let asked = if is_under_way {
            Ok(())
        } else {
            client.coordinate(call.clone(), Purpose::Write, &deadline).map(drop)
        };
        match asked {
            Ok(()) => stuck_since = None,
            Err(error) if error.kind() != ErrorKind::Unavailable => return Err(error),
            Err(_) if stuck_since.get_or_insert_with(Instant::now).elapsed() < DRAIN_PATIENCE => {}
            Err(error) if member.draining == 0 => return Err(error),
            Err(error) => return Err(error.and("the drain has begun, and goes on when it can")),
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
