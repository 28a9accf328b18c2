//! `shardwell status`.

use shardwell::internal::Internal;
use shardwell::{Cluster, Options, Status};

use crate::failure::Failure;
use crate::layout::{columns, size};

pub(crate) fn status(address: &str, json: bool) -> Result<(), Failure> {
    let status = Cluster::status_at(address, Options::from_env())?;
    crate::print(&match json {
        true => serde_json::to_string_pretty(&status).map_err(Failure::new)?,
        false => describe(&status),
    })
}

fn describe(status: &Status) -> String {
    let up = status.servers.iter().filter(|server| server.error.is_none()).count();
    let mut paragraphs = vec![format!(
        "{}: {up} of {} servers are up, with the coordinator at {}",
        if status.ready { "ready" } else { "not ready" },
        status.expected_servers,
        status.coordinator,
    )];
    let servers = status.servers.iter().enumerate().map(|(index, it)| {
        let state = if it.error.is_none() { "up" } else { "down" };
        let numbers = [index as u64, it.pid.into(), it.slots as u64, it.rows];
        let [index, pid, slots, rows] = numbers.map(|number| number.to_string());
        [
            index,
            it.address.clone(),
            pid,
            state.into(),
            slots,
            rows,
            size(it.bytes),
            size(it.max_memory),
        ]
    });
    paragraphs.push(columns(
        ["SERVER", "ADDRESS", "PID", "STATE", "SLOTS", "ROWS", "MEMORY", "LIMIT"],
        servers,
    ));
    if !status.tables.is_empty() {
        let tables = status.tables.iter().map(|it| {
            let optimizer = it.optimizer.as_deref().unwrap_or("none").into();
            [it.name.clone(), it.dim.to_string(), optimizer, it.rows.to_string(), size(it.bytes)]
        });
        paragraphs.push(columns(["TABLE", "DIM", "OPTIMIZER", "ROWS", "MEMORY"], tables));
    }
    let short = status.tables.iter().filter(|table| table.dropped > 0);
    paragraphs.extend(short.map(|it| {
        format!("table {:?} has found no memory for a row {} times", it.name, it.dropped)
    }));
    paragraphs.extend(status.servers.iter().filter_map(|server| server.error.clone()));
    paragraphs.join("\n\n")
}
