//! Calls that go to every node, and expect some not to answer.

use std::time::{Duration, Instant};

use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::{Empty, ListJobs, Measure, State, request};
use shardwell_wire::observe::status::{Status, summarize};

use crate::client::Client;
use crate::net::{Endpoint, Patience, Purpose, TICK};
use crate::topology::endpoints;
use crate::{Error, ErrorKind, Result};

/// People ask for the status when something is stuck, so it does not wait long.
const SURVEY_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) fn impatience(client: &Client) -> Patience {
    let mut patience = client.patience();
    (patience.timeout, patience.grace) = (patience.timeout.min(SURVEY_TIMEOUT), Duration::ZERO);
    patience
}

/// The state, from the first of `nodes` that answers.
fn describe<'a>(
    client: &Client,
    nodes: impl IntoIterator<Item = &'a Endpoint>,
) -> Result<(State, Endpoint)> {
    let mut first_error = None;
    for node in nodes {
        match client.describe(node, &impatience(client)) {
            Ok((state, _)) if state.coordinator.is_none() => return Err(client.unformed(&state)),
            Err(error) if error.kind() == ErrorKind::Unavailable => {
                _ = first_error.get_or_insert(error)
            }
            described => return described,
        }
    }
    Err(first_error.expect("there is at least one node"))
}

pub(crate) fn survey<'a>(
    client: &Client,
    nodes: impl IntoIterator<Item = &'a Endpoint>,
) -> Result<Status> {
    let (state, via) = describe(client, nodes)?;
    let (coordinator, servers) = endpoints(&state, &via);
    let measure = request::Call::Measure(Measure::default());
    let answers = client.ask_all(&servers, &measure, Purpose::Survey, &impatience(client))?;
    let usages = answers.into_iter().map(|mut server| match server.take_answer()? {
        Answer::Usage(usage) => Ok(usage),
        _ => Err(Error::unexpected("a count")),
    });
    let list = request::Call::ListJobs(ListJobs::default());
    let jobs =
        match client.ask(&coordinator, list, Purpose::Survey, &impatience(client))?.take_answer() {
            Ok(Answer::JobList(list)) => list,
            _ => Default::default(),
        };
    Ok(summarize(state, usages.map(|it| it.map_err(|error| error.to_string())).collect(), jobs))
}

/// Returns once the nodes that were told to stop no longer answer.
pub(crate) fn stop(client: &Client) -> Result<Vec<Error>> {
    let (state, via) = describe(client, [&client.atlas.entrance])?;
    let (coordinator, mut nodes) = endpoints(&state, &via);
    if nodes.iter().all(|server| server.node_id != coordinator.node_id) {
        nodes.push(coordinator);
    }
    let (patience, start) = (impatience(client), Instant::now());
    let told =
        client.ask_all(&nodes, &request::Call::Stop(Empty {}), Purpose::Survey, &patience)?;
    let mut errors = Vec::new();
    for (node, mut told) in nodes.iter().zip(told) {
        if let Err(error) = told.take_answer() {
            errors.push(error);
            continue;
        }
        while client.describe(node, &patience).is_ok() {
            if start.elapsed() >= client.options.timeout {
                return Err(Error::unavailable(format!("{} has not stopped", node.name)));
            }
            patience.pause(TICK / 5)?;
        }
    }
    Ok(errors)
}
