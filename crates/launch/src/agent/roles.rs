//! Decides which tasks are servers, and numbers the others.

use crate::error::LaunchError;
use crate::pmix;
use crate::protocol::{Assignment, Registration};

/// Returns each task's assignment, with its addresses still to be filled in.
pub(super) fn assign(registrations: &[Registration]) -> Result<Vec<Assignment>, LaunchError> {
    let mut hosts = Vec::new();
    let mut node_of = |registration: &Registration| {
        let host = (registration.host.clone(), registration.loopback_id.clone());
        hosts.iter().position(|known| *known == host).unwrap_or_else(|| {
            hosts.push(host);
            hosts.len() - 1
        })
    };
    let nodes: Vec<_> = registrations.iter().map(&mut node_of).collect();
    tracing::debug!("the tasks' process mapping is {}", pmix::process_mapping(&nodes));
    let replicas =
        agreed(registrations, "--replicas", |registration| registration.replicas)?.unwrap_or(1);
    let serves = choose_servers(registrations, &nodes, replicas as usize)?;

    // For each node, its workers and its servers.
    let mut counts = vec![[0; 2]; hosts.len()];
    let mut workers = 0;
    let mut servers = 0;
    let mut assignments = vec![Assignment::default(); registrations.len()];
    for ((assignment, &node), &serves) in assignments.iter_mut().zip(&nodes).zip(&serves) {
        assignment.rank = (!serves).then_some(workers);
        assignment.local_rank = counts[node][0];
        assignment.server_number = servers;
        workers += u32::from(!serves);
        servers += u32::from(serves);
        counts[node][usize::from(serves)] += 1;
    }
    for (assignment, &node) in assignments.iter_mut().zip(&nodes) {
        [assignment.env.local_workers, assignment.local_servers] = counts[node];
        assignment.env.workers = workers;
        assignment.replicas = replicas;
    }
    match agreed(registrations, "--workers", |registration| registration.workers)? {
        Some(wanted) if wanted != workers => Err(LaunchError::Invalid(format!(
            "--workers is {wanted}, but the servers leave {workers} of the {} tasks; leave it out",
            registrations.len()
        ))),
        _ => Ok(assignments),
    }
}

fn agreed(
    registrations: &[Registration],
    flag: &str,
    of: fn(&Registration) -> Option<u32>,
) -> Result<Option<u32>, LaunchError> {
    let mut given = registrations
        .iter()
        .filter_map(|registration| Some((registration.rank, of(registration)?)));
    let Some((first, value)) = given.next() else { return Ok(None) };
    match given.find(|&(_, other)| other != value) {
        Some((task, other)) => Err(LaunchError::Invalid(format!(
            "{flag} is {value} for task {first}, and {other} for task {task}"
        ))),
        None => Ok(Some(value)),
    }
}

/// The servers are the tasks without a command, if there are any. Otherwise they are each node's
/// first task, then each node's second, and so on.
fn choose_servers(
    registrations: &[Registration],
    nodes: &[usize],
    replicas: usize,
) -> Result<Vec<bool>, LaunchError> {
    let tasks = registrations.len();
    let idle = registrations.iter().filter(|registration| !registration.has_command).count();
    let servers = agreed(registrations, "--servers", |registration| registration.servers)?
        .map_or(if idle > 0 { idle } else { replicas }, |it| it as usize);
    let why = if idle == tasks {
        "there is nothing to run".into()
    } else if servers >= tasks {
        format!(
            "--servers {servers} leaves none of the {tasks} tasks to be a worker; start more tasks"
        )
    } else if idle > 0 && idle != servers {
        format!(
            "--servers is {servers}, but the tasks without a command are the servers, and they are {idle}"
        )
    } else {
        let mut before = vec![0; tasks];
        let turn = |(registration, &node): (&Registration, &usize)| {
            before[node] += 1;
            (registration.has_command, before[node], registration.rank as usize)
        };
        let mut turns: Vec<_> = registrations.iter().zip(nodes).map(turn).collect();
        let mut serves = vec![false; tasks];
        turns.sort_unstable();
        turns[..servers].iter().for_each(|&(.., task)| serves[task] = true);
        return Ok(serves);
    };
    Err(LaunchError::Invalid(why))
}
