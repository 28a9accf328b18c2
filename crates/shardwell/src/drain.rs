//! Has a server hand over its slots, and watches it do so.

use std::time::Instant;

use shardwell_model::limits::MOVE_TIMEOUT;
use shardwell_wire::messages::{Drain, request};

use crate::client::Client;
use crate::net::{Purpose, TICK};
use crate::{Error, ErrorKind, Result};

pub(crate) fn drain(client: &Client, server: &str) -> Result<()> {
    let patience = client.begin()?;
    let servers = client.state(&patience)?.servers;
    let named = server.parse().ok().or_else(|| servers.iter().position(|it| it.address == server));
    let Some(member) = named.and_then(|at| servers.get(at)) else {
        let why = format!(
            "there is no server {server:?}; name one by its address, or by its number below {}",
            servers.len()
        );
        return Err(Error::new(ErrorKind::NotFound, why));
    };
    let node_id = member.node_id;
    client.coordinate(request::Call::Drain(Drain { node_id }), Purpose::Write, &patience)?;
    let (mut version, mut since) = (0, Instant::now());
    loop {
        let state = client.state(&patience)?;
        let Some(now) = state.member(node_id) else { return Ok(()) };
        if let Some(loss) = state.describe_loss(node_id).filter(|_| !now.is_up() && member.is_up())
        {
            return Err(Error::unavailable(format!(
                "the server at {} went down as it drained; {loss}",
                now.address
            )));
        }
        if state.map_version() != version {
            (version, since) = (state.map_version(), Instant::now());
        } else if since.elapsed() > MOVE_TIMEOUT {
            return Err(Error::unavailable(format!(
                "no slot has moved in {MOVE_TIMEOUT:?}, and the drain goes on; see the servers' logs for one that lacks memory"
            )));
        }
        patience.pause(TICK / 5)?;
    }
}
