//! `shardwell status`.

use shardwell::internal::Internal;
use shardwell::{Cluster, FederationStatus, Status};
use shardwell_model::Error;

use crate::arguments::Target;
use crate::failure::Failure;
use crate::layout::{columns, size};

pub(crate) fn status(target: &Target, json: bool) -> Result<(), Failure> {
    let status = Cluster::status_at(&target.address, target.options()?)?;
    crate::print(&match json {
        true => serde_json::to_string_pretty(&status).map_err(Failure::new)?,
        false => describe(&status),
    })
}

fn describe(status: &Status) -> String {
    if let Some(source) = &status.follows {
        return describe_followers(status, source);
    }
    let up = status.servers.iter().filter(|server| server.error.is_none()).count();
    let mut paragraphs = vec![format!(
        "{}: {up} of {} servers are up, with the coordinator at {}",
        if status.ready { "ready" } else { "not ready" },
        if status.map_version == 0 {
            status.expected_servers as usize
        } else {
            status.servers.len()
        },
        status.coordinator,
    )];
    if status.replicas > 1 || status.moving_slots > 0 {
        paragraphs[0] += &format!(
            "\nreplicas: {}; missing copies: {}; slots on the move: {}",
            status.replicas, status.missing_copies, status.moving_slots
        );
    }
    let servers = status.servers.iter().enumerate().map(|(index, it)| {
        let state = if it.error.is_none() { "up" } else { "down" };
        let numbers = [
            index as u64,
            it.pid.into(),
            it.slots as u64,
            it.backup_slots as u64,
            it.missing_copies as u64,
            it.rows,
        ];
        let [index, pid, slots, backups, missing, rows] = numbers.map(|number| number.to_string());
        [
            index,
            it.address.clone(),
            pid,
            state.into(),
            format!("{:?}", it.role).to_lowercase(),
            slots,
            backups,
            missing,
            rows,
            size(it.bytes),
            size(it.max_memory),
        ]
    });
    paragraphs.push(columns(
        [
            "SERVER", "ADDRESS", "PID", "STATE", "ROLE", "SLOTS", "BACKUPS", "MISSING", "ROWS",
            "MEMORY", "BUDGET",
        ],
        servers,
    ));
    let disks = status.servers.iter().enumerate().filter_map(|(index, server)| {
        let disk = server.disk.as_ref()?;
        let lookups = disk.hits + disk.misses;
        let hits = if lookups > 0 { disk.hits as f64 / lookups as f64 } else { 1.0 };
        Some([
            index.to_string(),
            size(disk.bytes),
            size(disk.max_bytes),
            disk.cold_rows.to_string(),
            format!("{:.1}%", 100.0 * hits),
            format!("{:.1} s", disk.waited_seconds),
            disk.damaged_rows.to_string(),
            disk.mended_rows.to_string(),
        ])
    });
    if disks.clone().next().is_some() {
        let header = ["SERVER", "DISK", "BUDGET", "COLD", "HITS", "WAITED", "DAMAGED", "MENDED"];
        paragraphs.push(columns(header, disks));
    }
    if !status.tables.is_empty() {
        let tables = status.tables.iter().map(|it| {
            let optimizer = it.optimizer.as_deref().unwrap_or("none").into();
            let (dim, rows) = match (it.dim, &it.shape) {
                _ if it.edges.is_some() => {
                    ("graph".into(), format!("{} nodes, {} edges", it.rows, it.edges.unwrap_or(0)))
                }
                (Some(dim), _) => (dim.to_string(), it.rows.to_string()),
                (None, shape) => {
                    (format!("{:?}", shape.as_deref().unwrap_or_default()), "dense".into())
                }
            };
            let [waiting, evicted, expired, dropped] =
                [it.waiting, it.evicted, it.expired, it.dropped].map(|count| count.to_string());
            let dtype = if it.edges.is_some() { "none".into() } else { it.dtype.clone() };
            [
                it.name.clone(),
                dim,
                optimizer,
                rows,
                size(it.bytes),
                dtype,
                waiting,
                evicted,
                expired,
                dropped,
            ]
        });
        paragraphs.push(columns(
            [
                "TABLE",
                "DIM",
                "OPTIMIZER",
                "ROWS",
                "MEMORY",
                "DTYPE",
                "WAITING",
                "EVICTED",
                "EXPIRED",
                "DROPPED",
            ],
            tables,
        ));
    }
    for job in &status.jobs {
        let workers = job.workers.iter().enumerate().map(|(rank, it)| {
            let state = format!("{:?}", it.state).to_lowercase();
            [
                rank.to_string(),
                state,
                it.steps.to_string(),
                format!("{:.1} s", it.waited_seconds),
                it.why.clone().unwrap_or_default(),
            ]
        });
        let table = columns(["RANK", "STATE", "STEPS", "WAITED", ""], workers);
        paragraphs.push(format!("job {:?}, {}:\n{table}", job.name, job.mode));
    }
    paragraphs.extend(status.federations.iter().map(describe_federation));
    let short = status.tables.iter().filter(|table| table.dropped > 0);
    paragraphs.extend(
        short.map(|it| {
            format!("table {:?} has found no room for a row {} times", it.name, it.dropped)
        }),
    );
    let lost = status.tables.iter().filter(|table| table.lost_slots > 0);
    paragraphs.extend(lost.map(|it| Error::lost(&it.name, it.lost_slots).message));
    paragraphs.extend(status.servers.iter().filter_map(|server| server.error.clone()));
    paragraphs.join("\n\n")
}

fn describe_followers(status: &Status, source: &str) -> String {
    let state = if status.ready { "ready" } else { "not ready" };
    let followers = status.servers.iter().enumerate().map(|(index, it)| {
        let following = it.following.as_ref();
        let lag = following.and_then(|following| following.lag_seconds);
        let state = match (following, lag) {
            (None, _) => "down",
            (_, None) => "copying",
            _ => "up",
        };
        let checkpoint = following.and_then(|following| following.checkpoint);
        [
            index.to_string(),
            it.address.clone(),
            it.pid.to_string(),
            state.into(),
            lag.map(|seconds| format!("{seconds:.2} s")).unwrap_or_default(),
            it.rows.to_string(),
            size(it.bytes),
            size(it.max_memory),
            checkpoint.map(|number| format!("checkpoint {number}")).unwrap_or_default(),
        ]
    });
    let mut paragraphs = vec![
        format!("{state}: a read-only copy of {source}"),
        columns(
            ["FOLLOWER", "ADDRESS", "PID", "STATE", "LAG", "ROWS", "MEMORY", "BUDGET", ""],
            followers,
        ),
    ];
    if !status.tables.is_empty() {
        let tables = status.tables.iter().map(|it| {
            let (dim, rows) = match it.dim {
                Some(dim) => (dim.to_string(), it.rows.to_string()),
                None => (format!("{:?}", it.shape.as_deref().unwrap_or_default()), "dense".into()),
            };
            [it.name.clone(), dim, rows, size(it.bytes), it.dtype.clone()]
        });
        paragraphs.push(columns(["TABLE", "DIM", "ROWS", "MEMORY", "DTYPE"], tables));
    }
    for server in &status.servers {
        let problems = server.following.iter().flat_map(|following| &following.problems);
        paragraphs.extend(server.error.iter().chain(problems).cloned());
    }
    paragraphs.join("\n\n")
}

fn describe_federation(federation: &FederationStatus) -> String {
    const SHOWN: usize = 10;
    let FederationStatus { name, state, rounds, completed, enrolled, training, history, .. } =
        federation;
    let latest = history[history.len().saturating_sub(SHOWN)..].iter().map(|it| {
        let loss = it.loss.map(|loss| format!("{loss:.4}")).unwrap_or_default();
        [it.number.to_string(), it.counted.to_string(), it.dropped.to_string(), loss]
    });
    let mut text = format!(
        "federation {name:?}, {state}: {completed} of {rounds} rounds; {training} of {enrolled} clients train\n{}",
        columns(["ROUND", "COUNTED", "DROPPED", "LOSS"], latest)
    );
    if let Some(last) = federation.evaluations.last() {
        let means =
            Vec::from_iter(last.metrics.iter().map(|(name, it)| format!("{name:?} {it:.4}")));
        text += &format!("\nevaluated after round {}: {}", last.round, means.join(", "));
    }
    if let Some((epsilon, delta)) = federation.epsilon.zip(federation.delta) {
        let epsilon = if epsilon < f64::MAX { epsilon } else { f64::INFINITY };
        text += &format!("\nepsilon {epsilon:.3} at delta {delta:e}");
    }
    text
}
