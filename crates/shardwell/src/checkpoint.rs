//! Saves, restores and copies, which the coordinator carries out while the caller watches.

use std::path::Path;
use std::time::Instant;

use shardwell_model::limits::{BLOCK_BYTES, MAX_EXTRA_BYTES, MAX_TABLES};
use shardwell_wire::messages::progress::End;
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::{
    self, CopyTables, Extra, Names, Poll, Progress, Restore, Save, Target, request,
};

use crate::client::Client;
use crate::net::{Call, Conversation, Endpoint, Patience, Purpose};
use crate::{Cluster, Error, ErrorKind, Result};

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
        Ok(Checkpoint::new(self.save_steps(url, options, Vec::new())?, options.extra.into()))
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
        let (tables, extra_bytes) = (names(tables)?, extra.len() as u64);
        let save = Save {
            task: 0,
            url,
            tables,
            incremental,
            keep,
            extra_bytes,
            needs_witness,
            exact: !steps.is_empty(),
            steps,
        };
        Task::carry_out(self.client(), "save", |task| {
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
        Task::carry_out(self.client(), "restore", |task| {
            let summary = task.run(
                request::Call::Restore(Restore { task: task.id, ..restore.clone() }),
                &[],
                progress,
            )?;
            if summary.number == 0 {
                return Ok((summary, Vec::new()));
            }
            // From here on, requests wait for a server that has yet to hear of the new tables.
            let described = task.client.describe(task.coordinator, task.patience);
            let extra = described.and_then(|_| task.fetch(summary.extra_bytes as usize));
            Ok((summary, extra.map_err(|error| task.in_doubt(error))?))
        })
    }
}

pub(crate) fn copy_tables(client: &Client, copies: Vec<messages::copy_tables::Copy>) -> Result<()> {
    Task::carry_out(client, "copy", |task| {
        let call = CopyTables { task: task.id, copies: copies.clone() };
        task.run(request::Call::CopyTables(call), &[], None)?;
        // From here on, requests wait for a server that has yet to hear of the new tables.
        let described = client.describe(task.coordinator, task.patience);
        described.map(drop).map_err(|error| task.in_doubt(error))
    })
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

struct Task<'a> {
    client: &'a Client,
    what: &'static str,
    id: u64,
    coordinator: &'a Endpoint,
    patience: &'a Patience,
}

impl Task<'_> {
    /// A task dies with its coordinator, so it is begun again under a new one.
    fn carry_out<T>(
        client: &Client,
        what: &'static str,
        work: impl Fn(&Task<'_>) -> Result<T>,
    ) -> Result<T> {
        let patience = client.begin()?;
        client.leases.settle(client, &patience)?;
        client.routed(&patience, |topology, patience| {
            let coordinator = &topology.coordinator;
            work(&Task { client, what, id: shardwell_model::random_u64(), coordinator, patience })
        })
    }

    fn run(
        &self,
        start: request::Call,
        extra: &[u8],
        report: Option<&dyn Fn(u64, u64)>,
    ) -> Result<messages::Checkpoint> {
        let started = match self.client.ask(self.coordinator, start, Purpose::Write, self.patience)
        {
            Err(error)
                if !matches!(error.kind(), ErrorKind::OutcomeUnknown | ErrorKind::Interrupted) =>
            {
                return Err(error);
            }
            started => started,
        };
        let end = match started.and_then(|_| self.send(extra)).and_then(|()| self.watch(report)) {
            Ok(end) => end,
            Err(error) => {
                let patience = Patience::brief(&self.client.options);
                match self
                    .poll(Poll { cancel: true, ..Poll::default() }, &patience)
                    .map(|it| it.end)
                {
                    _ if error.kind() == ErrorKind::Interrupted => return Err(error),
                    Ok(Some(end @ End::Checkpoint(_))) => end,
                    Ok(Some(End::Failed(refusal)))
                        if Error::from(refusal.clone()).kind() != ErrorKind::OutcomeUnknown =>
                    {
                        return Err(error);
                    }
                    _ => return Err(self.in_doubt(error)),
                }
            }
        };
        match end {
            End::Checkpoint(summary) => Ok(summary),
            End::Failed(refusal) => Err(refusal.into()),
            End::Share(_) => Err(Error::unexpected("a checkpoint")),
        }
    }

    fn in_doubt(&self, error: Error) -> Error {
        match error.kind() {
            ErrorKind::Unavailable => error
                .and(format_args!("the {} may have succeeded", self.what))
                .of_kind(ErrorKind::OutcomeUnknown),
            _ => error,
        }
    }

    fn watch(&self, report: Option<&dyn Fn(u64, u64)>) -> Result<End> {
        let (mut pulse, mut since, mut witnessed) = (0, Instant::now(), false);
        loop {
            let progress = self.poll(Poll { witnessed, ..Poll::default() }, self.patience)?;
            if let Some(end) = progress.end {
                return Ok(end);
            }
            witnessed = !progress.witness.is_empty();
            if let Some(folder) = Path::new(&progress.witness)
                .parent()
                .filter(|_| !Path::new(&progress.witness).exists())
            {
                return Err(Error::invalid(format!(
                    "the servers' {folder:?} is not this machine's; use a shared file system or \
                     an object store, or an absolute path to mean the servers' own folder"
                )));
            }
            if progress.pulse != pulse {
                (pulse, since) = (progress.pulse, Instant::now());
            } else if since.elapsed() >= self.patience.timeout {
                let (what, timeout) = (self.what, self.patience.timeout);
                return Err(Error::unavailable(format!(
                    "the {what} was called off after {timeout:?} without progress: a server or its storage is stuck"
                )));
            }
            report.inspect(|report| report(progress.done_bytes, progress.total_bytes));
            self.patience.check_interrupt()?;
        }
    }

    fn poll(&self, poll: Poll, patience: &Patience) -> Result<Progress> {
        let call = request::Call::Poll(Poll { task: self.id, ..poll });
        match self.client.ask(self.coordinator, call, Purpose::Read, patience)?.take_answer()? {
            Answer::Progress(progress) => Ok(progress),
            _ => Err(Error::unexpected("progress")),
        }
    }

    fn extra<'b>(&self, block: usize, values: Vec<&'b [u8]>, out: Vec<&'b mut [u8]>) -> Call<'b> {
        let (offset, bytes) =
            ((block * BLOCK_BYTES) as u64, out.first().map_or(0, |it| it.len()) as u32);
        Call::with_arrays(
            request::Call::Extra(Extra { task: self.id, offset, bytes }),
            0,
            Vec::new(),
            values,
            out,
        )
    }

    fn exchange(&self, calls: Vec<Call<'_>>) -> Result<()> {
        let mut conversation =
            (!calls.is_empty()).then(|| Conversation::new(self.coordinator, calls));
        self.client.exchange(Purpose::Read, self.patience, conversation.as_mut_slice())
    }

    fn send(&self, extra: &[u8]) -> Result<()> {
        let blocks = extra.chunks(BLOCK_BYTES).enumerate();
        self.exchange(blocks.map(|(at, block)| self.extra(at, vec![block], Vec::new())).collect())
    }

    fn fetch(&self, bytes: usize) -> Result<Vec<u8>> {
        let mut extra = vec![0; bytes.min(MAX_EXTRA_BYTES)];
        let blocks = extra.chunks_mut(BLOCK_BYTES).enumerate();
        self.exchange(blocks.map(|(at, block)| self.extra(at, Vec::new(), vec![block])).collect())?;
        // This frees it sooner than the coordinator would by itself.
        let _ = self.exchange(vec![self.extra(0, Vec::new(), Vec::new())]);
        Ok(extra)
    }
}
