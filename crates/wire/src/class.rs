//! The one place that says how a server treats each kind of request.

use shardwell_model::limits::{
    BLOCK_BYTES, MAX_BLOB_BYTES, MAX_PAYLOAD_BYTES, MAX_REPLICATION_BYTES,
};

use crate::federated::command;
use crate::graph::gather::{Input, REPLY_BYTES};
use crate::messages::graph_read::{Op, Sample};
use crate::messages::request::Call;
use crate::messages::write::Action;
use crate::messages::{GraphRead, Part, Precision, Work};
use crate::serving::LISTED_BYTES;

/// The share of a server's memory that a request's arrays are admitted to.
///
/// A request that holds memory in one pool may wait for requests in the pools after it, and never
/// for those before it. So two servers cannot each wait for memory that the other holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pool {
    /// Samples that a server gathers from the others.
    Relay,
    /// Pulls, pushes and graph reads.
    Rows,
    /// Loads, scans and other transfers that no training step waits for.
    Bulk,
    JobSnapshot,
    Replication,
}

#[derive(Clone, Copy, Debug)]
pub struct Class {
    pub pool: Pool,
    /// The most bytes of arrays that the request may carry.
    pub payload_limit: usize,
    /// The most bytes of arrays that answering it takes.
    pub reply_bytes: usize,
    /// How the metrics count it, and its number of ids.
    pub work: Option<(Work, u64)>,
    /// It is one of a session's writes, which must be applied in order.
    pub is_sequenced: bool,
    /// Only another node sends it, which must find its connection open however long it was idle.
    pub is_from_node: bool,
    /// It changes no rows, and does not wait for anyone else to.
    pub is_inert: bool,
}

impl Class {
    pub fn of(call: &Call, payload_bytes: usize) -> Self {
        let plain = Self {
            pool: Pool::Bulk,
            payload_limit: MAX_PAYLOAD_BYTES,
            reply_bytes: 0,
            work: None,
            is_sequenced: false,
            is_from_node: false,
            is_inert: false,
        };
        let inert = Self { is_inert: true, ..plain };
        let of_rows = |work: Work, parts: &[Part], reply_bytes: usize| {
            let ids = parts.iter().map(|part| u64::from(part.count)).sum();
            Self { pool: Pool::Rows, reply_bytes, work: Some((work, ids)), ..inert }
        };
        match call {
            Call::Pull(pull) => {
                let flag = usize::from(pull.since.is_some());
                of_rows(
                    Work::Pull,
                    &pull.parts,
                    Part::total(&pull.parts, |it| it.row_bytes() + flag),
                )
            }
            Call::Contains(contains) => {
                of_rows(Work::Pull, &contains.parts, Part::total(&contains.parts, |_| 1))
            }
            Call::Scan(scan) => {
                let parts = scan.part.as_slice();
                let reply_bytes = Part::total(parts, |part| size_of::<i64>() + part.row_bytes());
                Self { pool: Pool::Bulk, ..of_rows(Work::Pull, parts, reply_bytes) }
            }
            Call::Search(search) => {
                let parts = search.part.as_slice();
                let hit_bytes = size_of::<i64>() + size_of::<f32>();
                let reply_bytes = Part::total(parts, |_| search.k as usize * hit_bytes);
                Self { pool: Pool::Bulk, ..of_rows(Work::Search, parts, reply_bytes) }
            }
            Call::Write(write) => {
                let work = if write.action() == Action::Push { Work::Push } else { Work::Write };
                let is_narrow = write.precision() != Precision::Float32;
                let widened = if is_narrow { 2 * payload_bytes } else { 0 };
                Self { is_sequenced: true, is_inert: false, ..of_rows(work, &write.parts, widened) }
            }
            Call::GraphRead(read) => {
                let reply_bytes = graph_reply_bytes(read, payload_bytes);
                if read.relay {
                    // It holds the other servers' answers beside its own.
                    Self { pool: Pool::Relay, ..of_rows(Work::GraphRead, &[], 2 * reply_bytes) }
                } else {
                    of_rows(Work::GraphRead, &[], reply_bytes)
                }
            }
            Call::GraphWrite(write) => {
                let records = write.edit.as_ref().map_or(0, |edit| edit.count.into());
                Self { work: Some((Work::GraphWrite, records)), is_sequenced: true, ..plain }
            }
            Call::Decision(_) => Self { work: Some((Work::Apply, 0)), ..plain },
            Call::Replicate(_) => Self {
                pool: Pool::Replication,
                payload_limit: MAX_REPLICATION_BYTES,
                work: Some((Work::Feed, 0)),
                is_from_node: true,
                ..plain
            },
            Call::MendRows(_) => Self { is_from_node: true, reply_bytes: BLOCK_BYTES, ..inert },
            Call::FetchRows(fetch) => {
                let ids = payload_bytes / size_of::<i64>();
                let reply_bytes = ids.saturating_mul(fetch.words as usize * size_of::<f32>() + 1);
                Self { reply_bytes, work: Some((Work::Feed, ids as u64)), ..inert }
            }
            Call::ListRows(_) => Self { reply_bytes: LISTED_BYTES, ..inert },
            Call::ListChanges(_) => inert,
            Call::Grant(_) | Call::Revoke(_) => plain,
            Call::Compare(_) => Self { is_from_node: true, ..inert },
            Call::JobSnapshot(_) => Self { pool: Pool::JobSnapshot, ..plain },
            Call::Blob(blob) => {
                let reply_bytes = if blob.reads { MAX_BLOB_BYTES } else { 0 };
                Self {
                    pool: Pool::JobSnapshot,
                    payload_limit: MAX_BLOB_BYTES,
                    reply_bytes,
                    ..plain
                }
            }
            Call::Heartbeat(_) => Self { is_from_node: true, ..plain },
            Call::Extra(extra) => Self { reply_bytes: extra.bytes as usize, ..plain },
            Call::Command(command) => match &command.action {
                Some(command::Action::Fetch(fetch)) => {
                    Self { reply_bytes: fetch.bytes as usize, ..plain }
                }
                _ => plain,
            },
            Call::Describe(_) | Call::Measure(_) | Call::Lease(_) | Call::RankHeartbeat(_) => inert,
            Call::Hello(_)
            | Call::Proof(_)
            | Call::Stop(_)
            | Call::Poll(_)
            | Call::Profile(_)
            | Call::ShareMemory(_)
            | Call::Join(_)
            | Call::Testimony(_)
            | Call::Open(_)
            | Call::DropTable(_)
            | Call::Save(_)
            | Call::Restore(_)
            | Call::Drain(_)
            | Call::CopyTables(_)
            | Call::Enter(_)
            | Call::Act(_)
            | Call::ListJobs(_)
            | Call::Commit(_)
            | Call::ParticipantCall(_)
            | Call::EndSession(_)
            | Call::SaveShare(_)
            | Call::LoadShare(_)
            | Call::CopyShare(_) => plain,
        }
    }
}

/// An upper bound, since only reading the graph tells the exact size.
fn graph_reply_bytes(read: &GraphRead, payload_bytes: usize) -> usize {
    REPLY_BYTES.min(match read.op {
        Some(Op::Sample(Sample { k: Some(k), labelled, .. })) => {
            payload_bytes.saturating_mul(k as usize * (1 + usize::from(labelled)))
        }
        Some(Op::RowBytes(bytes)) => {
            (payload_bytes / size_of::<Input>()).saturating_mul(bytes as usize + 1)
        }
        _ if read.has_items() => usize::MAX,
        _ => payload_bytes,
    })
}
