//! Decides which tasks are servers, and numbers the others.

use super::link::{Card, Post};
use crate::{LaunchError, pmix};

/// Each task's post, but for the addresses.
pub(super) fn deal(cards: &[Card]) -> Result<Vec<Post>, LaunchError> {
    let mut hosts = Vec::new();
    let mut node_of = |card: &Card| {
        let host = (card.host.clone(), card.loopback_id.clone());
        hosts.iter().position(|known| *known == host).unwrap_or_else(|| {
            hosts.push(host);
            hosts.len() - 1
        })
    };
    let nodes: Vec<_> = cards.iter().map(&mut node_of).collect();
    tracing::debug!("the tasks' process mapping is {}", pmix::process_mapping(&nodes));
    let replicas = agreed(cards, "--replicas", |card| card.replicas)?.unwrap_or(1);
    let serves = choose_servers(cards, &nodes, replicas as usize)?;

    // For each node, its workers and its servers.
    let (mut counts, mut workers) = (vec![[0; 2]; hosts.len()], 0);
    let mut posts = vec![Post::default(); cards.len()];
    for ((post, &node), &serves) in posts.iter_mut().zip(&nodes).zip(&serves) {
        (post.rank, post.local_rank) = ((!serves).then_some(workers), counts[node][0]);
        workers += u32::from(!serves);
        counts[node][usize::from(serves)] += 1;
    }
    for (post, &node) in posts.iter_mut().zip(&nodes) {
        [post.chain.local_workers, post.local_servers] = counts[node];
        (post.chain.workers, post.replicas) = (workers, replicas);
    }
    match agreed(cards, "--workers", |card| card.workers)? {
        Some(wanted) if wanted != workers => Err(LaunchError::Invalid(format!(
            "--workers is {wanted}, but the servers leave {workers} of the {} tasks; leave it out",
            cards.len()
        ))),
        _ => Ok(posts),
    }
}

fn agreed(
    cards: &[Card],
    flag: &str,
    of: fn(&Card) -> Option<u32>,
) -> Result<Option<u32>, LaunchError> {
    let mut given = cards.iter().filter_map(|card| Some((card.rank, of(card)?)));
    let Some((first, value)) = given.next() else { return Ok(None) };
    match given.find(|&(_, other)| other != value) {
        Some((task, other)) => Err(LaunchError::Invalid(format!(
            "{flag} is {value} for task {first}, and {other} for task {task}"
        ))),
        None => Ok(Some(value)),
    }
}

/// Those without a command, if there are any. Otherwise each node's first task, then each one's
/// second, and so on.
fn choose_servers(
    cards: &[Card],
    nodes: &[usize],
    replicas: usize,
) -> Result<Vec<bool>, LaunchError> {
    let (tasks, idle) = (cards.len(), cards.iter().filter(|card| !card.has_command).count());
    let servers = agreed(cards, "--servers", |card| card.servers)?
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
        let turn = |(card, &node): (&Card, &usize)| {
            before[node] += 1;
            (card.has_command, before[node], card.rank as usize)
        };
        let (mut turns, mut serves): (Vec<_>, _) =
            (cards.iter().zip(nodes).map(turn).collect(), vec![false; tasks]);
        turns.sort_unstable();
        turns[..servers].iter().for_each(|&(.., task)| serves[task] = true);
        return Ok(serves);
    };
    Err(LaunchError::Invalid(why))
}
