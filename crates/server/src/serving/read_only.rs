//! What a follower, or the holder of a read-only token, gets for calls that may write.

use shardwell_model::{Error, wall_micros};
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::request::Call;
use shardwell_wire::messages::{Changed, JobList, Open, Table};
use shardwell_wire::table::settings::{self, SparseSettings};

use crate::transport::reply::DONE;

/// Opens a table, unless that would change anything. A script may name the settings that it trained
/// with. Its optimizer does not count, since no push will follow.
pub(crate) fn open(
    table: Option<&Table>,
    open: &Open,
    refuse: impl Fn(String) -> Error,
) -> Result<Answer, Error> {
    let name = &open.name;
    let table = match table {
        Some(_) if open.replace => return Err(refuse(format!("replacing table {name:?}"))),
        Some(table) => table,
        None if open.settings.is_none() && open.schema.is_none() => {
            return Err(Error::no_table(name));
        }
        None => return Err(refuse(format!("there is no table {name:?}, and creating it"))),
    };
    let exists = |how: String| Error::invalid(format!("table {name:?} exists {how}"));
    match (&open.schema, &table.schema, open.settings) {
        (None, _, None) => {}
        (Some(more), Some(schema), _) => {
            if more.in_edges && !schema.in_edges || schema.extended(more).as_ref() != Ok(schema) {
                return Err(refuse(format!("changing graph {name:?}")));
            }
        }
        (None, None, Some(asked)) if open.shape.is_none() && table.shape.is_none() => {
            let old = table.settings.unwrap_or_default();
            let mut new: SparseSettings = settings::keeping(&old, &asked, &open.kept);
            new.optimizer = old.optimizer;
            settings::check_change(&old, &new).map_err(|why| exists(format!("with {why}")))?;
            if new != old {
                return Err(refuse(format!("changing the limits of table {name:?}")));
            }
        }
        (None, None, Some(_)) if open.shape == table.shape => {}
        _ => {
            return Err(exists(match open.shape.as_ref().zip(table.shape.as_ref()) {
                Some((new, old)) => format!("with shape {:?}, not {:?}", old.sizes, new.sizes),
                None => format!("as {}", table.kind()),
            }));
        }
    }
    Ok(Answer::Changed(Changed {
        state_version: 0,
        table: Some(table.clone()),
        now_micros: wall_micros(),
    }))
}

/// Answers the calls that a client which only reads makes in passing. For any other it returns the
/// name by which to refuse it.
pub(crate) fn answer_other(call: &Call) -> Result<Answer, String> {
    Err(match call {
        Call::EndSession(_) => return Ok(DONE),
        Call::ListJobs(_) => return Ok(Answer::JobList(JobList::default())),
        // It comes before a temporary table is created, which is what to refuse.
        Call::Lease(_) => return Ok(Answer::Changed(Changed::default())),
        Call::Write(write) => {
            let action = write.action().as_str_name().to_lowercase();
            let part = write.parts.iter().max_by_key(|part| part.count);
            format!("{action} on table {:?}", part.map_or("", |part| &part.table))
        }
        Call::GraphWrite(_) | Call::Commit(_) => "a write".into(),
        Call::DropTable(_) => "dropping a table".into(),
        Call::CopyTables(_) => "copying a table, or giving it another optimizer,".into(),
        Call::Save(_) => "save".into(),
        Call::Restore(_) => "restore".into(),
        Call::Enter(_) | Call::Act(_) | Call::RankHeartbeat(_) => "joining a job".into(),
        Call::Command(_) => "a federation".into(),
        Call::Grant(_) => "creating a token".into(),
        Call::Revoke(_) => "revoking a token".into(),
        Call::Join(_) => "joining as a server".into(),
        Call::Drain(_) => "drain".into(),
        Call::Stop(_) => "stop".into(),
        Call::Profile(_) => "profile".into(),
        _ => "that request".into(),
    })
}
