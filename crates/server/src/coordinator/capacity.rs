//! Refuses a change of the cluster that the servers have no memory for.

use shardwell_memory::Buffer;
use shardwell_model::limits::CATCH_UP_TIMEOUT;
use shardwell_model::{Error, ErrorKind};
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::request::Call;
use shardwell_wire::messages::{Measure, Member, Open, State, Usage};
use shardwell_wire::table::settings::{SparseSettings, keeping};
use tokio::time::timeout;

use crate::cluster::peers::Peers;

/// Times and scores are columns that a server adds for all existing rows at once, and a resident
/// table's rows all come into memory. A server cannot refuse a state that has been published,
/// so each is asked beforehand.
pub(crate) async fn check_settings(peers: &Peers, state: &State, open: &Open) -> Result<(), Error> {
    let old = state.table(&open.name).and_then(|table| table.settings);
    let (Some(old), Some(new), false) = (old, open.settings, open.replace) else { return Ok(()) };
    let new = keeping(&old, &new, &open.kept);
    let is_timed = |settings: SparseSettings| settings.ttl.is_some() || settings.max_rows.is_some();
    let adds_times = is_timed(new) && !is_timed(old);
    let adds_scores = new.track_scores && !old.track_scores;
    let becomes_resident = new.resident() && !old.resident();
    if !adds_times && !adds_scores && !becomes_resident {
        return Ok(());
    }
    for server in state.servers.iter().filter(|server| server.is_up()) {
        let usage = measure(peers, server, state.version).await?;
        let Some(table) = usage.tables.iter().find(|table| table.name == open.name) else {
            continue;
        };
        let mut needed = u64::from(adds_times) * table.bytes_for_times
            + u64::from(adds_scores) * table.bytes_for_scores;
        let mut left = usage.bytes_for_settings;
        if becomes_resident && table.cold_rows > 0 {
            // Other resident tables may have yet to bring their rows in.
            let is_resident = |name| state.table(name)?.settings.map(|it| it.resident());
            let others = usage.tables.iter().filter(|it| is_resident(&it.name) == Some(true));
            left = usage.bytes_for_resident.saturating_sub(others.map(|it| it.cold_bytes).sum());
            needed += table.bytes + table.cold_bytes;
        }
        if needed > left {
            let why = format!(
                "the new settings of table {:?} need {needed} more bytes on the server at {}, \
                 which has {left} left; remove rows first, or add memory or servers",
                open.name, server.address
            );
            return Err(Error::new(ErrorKind::MemoryFull, why));
        }
    }
    Ok(())
}

/// A drain that cannot fit would fill the other servers and never end, or leave slots without backups.
pub(crate) async fn check_drain(peers: &Peers, state: &State, node_id: u64) -> Result<(), Error> {
    let stays =
        |server: &&Member| server.node_id != node_id && server.is_up() && server.draining == 0;
    let others: Vec<_> = state.servers.iter().filter(stays).collect();
    let leaving = state.member(node_id).filter(|server| server.is_up() && server.draining == 0);
    // Fewer servers than replicas hold every slot already.
    let Some(leaving) = leaving.filter(|_| others.len() >= state.replicas.max(1) as usize) else {
        return Ok(());
    };
    // A server that does not answer is for the failure detector to judge.
    let Ok(usage) = measure(peers, leaving, state.version).await else { return Ok(()) };
    let needed: u64 = usage.tables.iter().map(|table| table.bytes + table.cold_bytes).sum();
    let mut left = 0;
    for server in others {
        let Ok(usage) = measure(peers, server, state.version).await else { return Ok(()) };
        // The file takes a quarter more than its rows.
        let on_disk = usage.disk.map(|disk| disk.max_bytes.saturating_sub(disk.bytes) / 5 * 4);
        let in_memory = usage.bytes_for_settings.saturating_sub(usage.spillable_bytes);
        left = on_disk.unwrap_or(0).max(in_memory).saturating_add(left);
    }
    if needed <= left {
        return Ok(());
    }
    let why = format!(
        "the server at {} holds {needed} bytes, and the others have room for {left} in their \
         memory or on their disks; add a server or remove rows first",
        leaving.address
    );
    Err(Error::new(ErrorKind::MemoryFull, why))
}

async fn measure(peers: &Peers, server: &Member, version: u64) -> Result<Usage, Error> {
    let asked = peers.ask(server, Call::Measure(Measure::default()), version, Buffer::default());
    match timeout(CATCH_UP_TIMEOUT, asked).await {
        Ok(Ok((Answer::Usage(usage), _))) => Ok(usage),
        // The client tries again, by when the server is back or has been replaced.
        _ => Err(Error::moved(format!("the server at {} does not answer", server.address))),
    }
}
