//! `shardwell status`.

use shardwell::internal::Internal;
use shardwell::{Cluster, Options, Status};

use crate::failure::Failure;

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
        [index, it.address.clone(), pid, state.into(), slots, rows, size(it.bytes)]
    });
    paragraphs
        .push(columns(["SERVER", "ADDRESS", "PID", "STATE", "SLOTS", "ROWS", "MEMORY"], servers));
    if !status.tables.is_empty() {
        let tables = status.tables.iter().map(|it| {
            let optimizer = it.optimizer.as_deref().unwrap_or("none").into();
            [it.name.clone(), it.dim.to_string(), optimizer, it.rows.to_string(), size(it.bytes)]
        });
        paragraphs.push(columns(["TABLE", "DIM", "OPTIMIZER", "ROWS", "MEMORY"], tables));
    }
    paragraphs.extend(status.servers.iter().filter_map(|server| server.error.clone()));
    paragraphs.join("\n\n")
}

fn columns<const N: usize>(titles: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let rows: Vec<_> = std::iter::once(titles.map(String::from)).chain(rows).collect();
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: [usize; N] = std::array::from_fn(width);
    let line = |row: &[String; N]| {
        let cells: Vec<_> =
            row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        cells.join("  ").trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

fn size(bytes: u64) -> String {
    match (bytes.max(1).ilog2() / 10).min(4) as usize {
        0 => format!("{bytes} B"),
        power => {
            let amount = bytes as f64 / (1u64 << (10 * power)) as f64;
            format!("{amount:.1} {}", ["KiB", "MiB", "GiB", "TiB"][power - 1])
        }
    }
}
