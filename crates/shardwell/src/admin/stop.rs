//! Stops every node of a cluster.

use std::time::Instant;

use shardwell_wire::messages::{Empty, request};

use super::short_deadline;
use super::status::first_state;
use crate::routing::{Client, endpoints};
use crate::transport::{Purpose, TICK};
use crate::{Error, Options, Result};

/// Returns once the nodes that were told to stop no longer answer, with an error for each node
/// that could not be told.
pub(crate) fn stop_at(address: &str, options: Options) -> Result<Vec<Error>> {
    let client = Client::new(address, options, None)?;
    let (state, via) = first_state(&client, [&client.router.bootstrap])?;
    let (coordinator, mut nodes) = endpoints(&state, &via);
    if nodes.iter().all(|server| server.node_id != coordinator.node_id) {
        nodes.push(coordinator);
    }
    let deadline = short_deadline(&client);
    let start = Instant::now();
    let stop = request::Call::Stop(Empty {});
    let responses = client.ask_all(&nodes, &stop, Purpose::BestEffort, &deadline)?;
    let mut errors = Vec::new();
    for (node, response) in nodes.iter().zip(responses) {
        if let Err(error) = response {
            errors.push(error);
            continue;
        }
        while client.describe(node, &deadline).is_ok() {
            if start.elapsed() >= client.options.timeout {
                return Err(Error::unavailable(format!("{} has not stopped", node.name)));
            }
            deadline.pause(TICK / 5)?;
        }
    }
    Ok(errors)
}
