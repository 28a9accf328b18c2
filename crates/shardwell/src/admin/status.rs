//! Asks every node how it is doing, and expects some not to answer.

use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::{ListJobs, Measure, State, request};
use shardwell_wire::observe::status::{Status, summarize};

use super::short_deadline;
use crate::routing::{Client, endpoints};
use crate::transport::{Deadline, Endpoint, Purpose};
use crate::{Cluster, Error, ErrorKind, Options, Result};

impl Cluster {
    /// The cluster's servers and tables. A server that does not answer is reported, not an error.
    pub fn status(&self) -> Result<Status> {
        let client = self.client();
        // A status is most needed when the coordinator does not answer.
        let _ = self.leases().flush(&Deadline::brief(&client.options));
        self.begin()?;
        let topology = client.topology()?;
        // Servers keep a copy of the state, and outlive their coordinator.
        let nodes = std::iter::once(&topology.coordinator)
            .chain(&topology.servers)
            .chain([&client.router.bootstrap]);
        status(client, nodes)
    }
}

/// The status of a cluster that need not be ready.
pub(crate) fn status_at(address: &str, options: Options) -> Result<Status> {
    let client = Client::new(address, options, None)?;
    status(&client, [&client.router.bootstrap])
}

fn status<'a>(client: &Client, nodes: impl IntoIterator<Item = &'a Endpoint>) -> Result<Status> {
    let (state, via) = first_state(client, nodes)?;
    let (coordinator, servers) = endpoints(&state, &via);
    let deadline = short_deadline(client);
    let measure = request::Call::Measure(Measure::default());
    let responses = client.ask_all(&servers, &measure, Purpose::BestEffort, &deadline)?;
    let usages = responses.into_iter().map(|response| match response?.answer {
        Answer::Usage(usage) => Ok(usage),
        _ => Err(Error::unexpected("a count")),
    });
    let usages = usages.map(|usage| usage.map_err(|error| error.to_string())).collect();
    let list = request::Call::ListJobs(ListJobs::default());
    let listed = client.ask(&coordinator, list, Purpose::Read, &deadline);
    let jobs = match listed.map(|response| response.answer) {
        Ok(Answer::JobList(jobs)) => jobs,
        Err(error) if error.kind() == ErrorKind::Interrupted => return Err(error),
        _ => Default::default(),
    };
    Ok(summarize(state, usages, jobs))
}

/// The state from the first of `nodes` that answers, and which node that was.
pub(super) fn first_state<'a>(
    client: &Client,
    nodes: impl IntoIterator<Item = &'a Endpoint>,
) -> Result<(State, Endpoint)> {
    let mut first_error = None;
    for node in nodes {
        match client.describe(node, &short_deadline(client)) {
            Ok((state, _)) if state.coordinator.is_none() => return Err(client.not_ready(&state)),
            Err(error) if error.kind() == ErrorKind::Unavailable => {
                first_error.get_or_insert(error);
            }
            described => return described,
        }
    }
    Err(first_error.expect("there is at least one node"))
}
