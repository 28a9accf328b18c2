//! Saves, restores and copies, which the coordinator carries out while the caller watches.

mod task;

use shardwell_model::limits::{MAX_EXTRA_BYTES, MAX_TABLES};
use shardwell_wire::messages::{self, CopyTables, Names, Restore, Save, Target, request};

use self::task::Task;
use crate::{Cluster, Error, Result, memory};

/// A numbered state of some tables, in a folder or an object store.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Checkpoint {
    /// From 1, ascending within its place.
    pub number: u64,
    /// Whether all its rows are known to be from one moment.
    pub exact: bool,
    /// The sparse rows in its own files: for an incremental one, those that had changed.
    pub rows: u64,
    /// The size of its own files.
    pub bytes: u64,
    /// Its tables' names.
    pub tables: Vec<String>,
    /// The number of the checkpoint that it builds on.
    pub parent: Option<u64>,
    /// What the caller stored with it.
    pub extra: Vec<u8>,
}

/// How to save. Start from the default.
#[derive(Clone, Copy, Default)]
#[non_exhaustive]
pub struct SaveOptions<'a> {
    /// The tables to save, if not all.
    pub tables: Option<&'a [&'a str]>,
    /// Write only what has changed since the latest checkpoint, where that is known.
    pub incremental: bool,
    /// Afterwards, delete all but this many of the newest checkpoints and those that they build on.
    pub keep: Option<u64>,
    /// Anything that should come back with the tables.
    pub extra: &'a [u8],
    /// Is told the bytes done and the bytes in all, several times a second.
    pub progress: Option<&'a dyn Fn(u64, u64)>,
}

/// How to restore. Start from the default.
#[derive(Clone, Copy, Default)]
#[non_exhaustive]
pub struct RestoreOptions<'a> {
    /// The tables to restore, if not all.
    pub tables: Option<&'a [&'a str]>,
    /// The checkpoint, if not the latest.
    pub number: Option<u64>,
    /// Give `None`, not an error, if there is no such checkpoint.
    pub missing_ok: bool,
    /// Further tables, each to be checked against the live one whose place it takes.
    #[doc(hidden)]
    pub targets: &'a [Target],
    /// Is told the bytes done and the bytes in all, several times a second.
    pub progress: Option<&'a dyn Fn(u64, u64)>,
}

impl Checkpoint {
    #[doc(hidden)]
    pub fn new(summary: messages::Checkpoint, extra: Vec<u8>) -> Self {
        let messages::Checkpoint { number, exact, rows, bytes, tables, parent, .. } = summary;
        Self { number, exact, rows, bytes, tables, parent, extra }
    }
}

impl Cluster {
    /// Adds a checkpoint to a folder, or to an `s3://`, `gs://` or `az://` prefix, while training
    /// goes on. A relative folder is the caller's, and every server must see it.
    pub fn save(&self, url: &str, options: SaveOptions<'_>) -> Result<Checkpoint> {
        let extra = memory::copied(options.extra)?;
        Ok(Checkpoint::new(self.save_steps(url, options, Vec::new())?, extra))
    }

    /// A save with a job's steps is one for which that job stands still.
    pub(crate) fn save_steps(
        &self,
        url: &str,
        options: SaveOptions<'_>,
        steps: Vec<u64>,
    ) -> Result<messages::Checkpoint> {
        let SaveOptions { tables, incremental, keep, extra, progress } = options;
        if keep == Some(0) {
            return Err(Error::invalid("keep must be at least 1"));
        }
        if extra.len() > MAX_EXTRA_BYTES {
            return Err(Error::invalid(format!(
                "extra has {} bytes, over the limit of {MAX_EXTRA_BYTES}",
                extra.len()
            )));
        }
        let (url, needs_witness) = absolute(url)?;
        let save = Save {
            task: 0,
            url,
            tables: names(tables)?,
            incremental,
            keep,
            extra_bytes: extra.len() as u64,
            needs_witness,
            exact: !steps.is_empty(),
            steps,
        };
        Task::carry_out(self, "save", |task| {
            task.run(request::Call::Save(Save { task: task.id, ..save.clone() }), extra, progress)
        })
    }

    /// Creates or replaces the tables that a checkpoint holds: all of them, or after an error none.
    /// Handles to them go on working.
    pub fn restore(&self, url: &str, options: RestoreOptions<'_>) -> Result<Option<Checkpoint>> {
        let (summary, extra) = self.restore_summary(url, options)?;
        Ok((summary.number > 0).then(|| Checkpoint::new(summary, extra)))
    }

    pub(crate) fn restore_summary(
        &self,
        url: &str,
        options: RestoreOptions<'_>,
    ) -> Result<(messages::Checkpoint, Vec<u8>)> {
        let RestoreOptions { tables, number, missing_ok, targets, progress } = options;
        let restore = Restore {
            task: 0,
            url: absolute(url)?.0,
            tables: names(tables)?,
            number,
            missing_ok,
            targets: targets.into(),
        };
        Task::carry_out(self, "restore", |task| {
            let summary = task.run(
                request::Call::Restore(Restore { task: task.id, ..restore.clone() }),
                &[],
                progress,
            )?;
            if summary.number == 0 {
                return Ok((summary, Vec::new()));
            }
            task.catch_up()?;
            let extra = task.download_extra(summary.extra_bytes as usize)?;
            Ok((summary, extra))
        })
    }

    /// Copies tables on the servers.
    pub(crate) fn copy(&self, copies: Vec<messages::copy_tables::Copy>) -> Result<()> {
        if let Some(cache) = self.shared().row_cache() {
            copies.iter().try_for_each(|copy| cache.write_back(self, &copy.source, None))?;
        }
        Task::carry_out(self, "copy", |task| {
            let call = CopyTables { task: task.id, copies: copies.clone() };
            task.run(request::Call::CopyTables(call), &[], None)?;
            task.catch_up()
        })
    }
}

/// The URL as any process can use it, and whether it was a relative folder.
pub(crate) fn absolute(url: &str) -> Result<(String, bool)> {
    const MOST_BYTES: usize = 4096;
    if !(1..=MOST_BYTES).contains(&url.len()) {
        return Err(Error::invalid(format!(
            "a checkpoint's place has 1 to {MOST_BYTES} bytes, not {}",
            url.len()
        )));
    }
    if shardwell_wire::transport::split_scheme(url).is_some() || url.starts_with('/') {
        return Ok((url.into(), false));
    }
    let path =
        std::path::absolute(url).map_err(|error| Error::invalid(format!("{url:?}: {error}")))?;
    let text = path.to_str().ok_or_else(|| Error::invalid(format!("{path:?} is not UTF-8")))?;
    Ok((text.into(), true))
}

fn names(tables: Option<&[&str]>) -> Result<Option<Names>> {
    let Some(tables) = tables else { return Ok(None) };
    if tables.len() > MAX_TABLES {
        return Err(Error::invalid(format!(
            "tables names at most {MAX_TABLES}, not {}",
            tables.len()
        )));
    }
    tables
        .iter()
        .try_for_each(|name| shardwell_wire::table::settings::check_name(name))
        .map_err(Error::invalid)?;
    Ok(Some(Names { names: tables.iter().map(|&name| name.into()).collect() }))
}
