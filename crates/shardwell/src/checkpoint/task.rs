//! Starts a save, a restore or a copy on the coordinator, and polls it until it ends.

use std::path::Path;
use std::time::Instant;

use shardwell_model::limits::{BLOCK_BYTES, MAX_EXTRA_BYTES};
use shardwell_wire::messages::progress::End;
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::{self, Extra, Poll, Progress, request};

use crate::routing::Client;
use crate::transport::{Call, Deadline, Endpoint, Pipeline, Purpose};
use crate::{Cluster, Error, ErrorKind, Result, memory};

/// Work that the coordinator does under an id that the caller picks, so that a broken connection
/// neither loses nor repeats it.
pub(super) struct Task<'a> {
    client: &'a Client,
    /// What errors call it.
    what: &'static str,
    pub(super) id: u64,
    coordinator: &'a Endpoint,
    deadline: &'a Deadline,
}

impl Task<'_> {
    /// A task dies with its coordinator, so it is begun again under a new one.
    pub(super) fn carry_out<T>(
        cluster: &Cluster,
        what: &'static str,
        work: impl Fn(&Task<'_>) -> Result<T>,
    ) -> Result<T> {
        let client = cluster.client();
        client.retry(&cluster.begin_with_leases()?, |topology, deadline| {
            let coordinator = &topology.coordinator;
            work(&Task { client, what, id: shardwell_model::random_u64(), coordinator, deadline })
        })
    }

    /// Starts the task, sends it `extra`, and waits for its end. After a failure, it cancels it.
    pub(super) fn run(
        &self,
        start: request::Call,
        extra: &[u8],
        report: Option<&dyn Fn(u64, u64)>,
    ) -> Result<messages::Checkpoint> {
        let started = match self.client.ask(self.coordinator, start, Purpose::Write, self.deadline)
        {
            Err(error)
                if !matches!(error.kind(), ErrorKind::OutcomeUnknown | ErrorKind::Interrupted) =>
            {
                return Err(error);
            }
            started => started,
        };
        let end = match started
            .and_then(|_| self.upload_extra(extra))
            .and_then(|()| self.watch(report))
        {
            Ok(end) => end,
            Err(error) => {
                let deadline = Deadline::brief(&self.client.options);
                match self
                    .poll(Poll { cancel: true, ..Poll::default() }, &deadline)
                    .map(|progress| progress.end)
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

    /// Learns the state that the task has led to. From then on, this client's requests wait for a
    /// server that has yet to hear of the new tables.
    pub(super) fn catch_up(&self) -> Result<()> {
        let described = self.client.describe(self.coordinator, self.deadline);
        described.map(drop).map_err(|error| self.in_doubt(error))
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
        let mut pulse = 0;
        let mut last_progress = Instant::now();
        let mut witnessed = false;
        loop {
            let progress = self.poll(Poll { witnessed, ..Poll::default() }, self.deadline)?;
            if let Some(end) = progress.end {
                return Ok(end);
            }
            witnessed = !progress.witness.is_empty();
            // The servers wrote this file to the folder that the caller means.
            let witness = Path::new(&progress.witness);
            if let Some(folder) = witness.parent()
                && !witness.exists()
            {
                return Err(Error::invalid(format!(
                    "the servers' {folder:?} is not this machine's; use a shared file system or \
                     an object store, or an absolute path to mean the servers' own folder"
                )));
            }
            if progress.pulse != pulse {
                pulse = progress.pulse;
                last_progress = Instant::now();
            } else if last_progress.elapsed() >= self.deadline.timeout {
                let what = self.what;
                let timeout = self.deadline.timeout;
                return Err(Error::unavailable(format!(
                    "the {what} was called off after {timeout:?} without progress: a server is down, which `status` shows, or its storage is stuck"
                )));
            }
            if let Some(report) = report {
                report(progress.done_bytes, progress.total_bytes);
            }
            self.deadline.check_interrupt()?;
        }
    }

    fn poll(&self, poll: Poll, deadline: &Deadline) -> Result<Progress> {
        let call = request::Call::Poll(Poll { task: self.id, ..poll });
        match self.client.ask(self.coordinator, call, Purpose::Read, deadline)?.answer {
            Answer::Progress(progress) => Ok(progress),
            _ => Err(Error::unexpected("progress")),
        }
    }

    fn upload_extra(&self, extra: &[u8]) -> Result<()> {
        let chunks = extra.chunks(BLOCK_BYTES).enumerate();
        self.exchange(chunks.map(|(at, chunk)| self.extra(at, 0).with_arrays([chunk])).collect())
    }

    pub(super) fn download_extra(&self, bytes: usize) -> Result<Vec<u8>> {
        let mut extra = memory::zeroed(bytes.min(MAX_EXTRA_BYTES))
            .map_err(|error| error.and("the tables were restored, but the extra does not fit"))?;
        let chunks = extra.chunks_mut(BLOCK_BYTES).enumerate();
        let calls = chunks.map(|(at, chunk)| self.extra(at, chunk.len()).reading_into(vec![chunk]));
        self.exchange(calls.collect()).map_err(|error| self.in_doubt(error))?;
        // Asking for no bytes frees it sooner than the coordinator would by itself.
        let _ = self.exchange(vec![self.extra(0, 0)]);
        Ok(extra)
    }

    /// A request about one chunk of the extra, whose reply is to carry `bytes` of it.
    fn extra<'b>(&self, chunk: usize, bytes: usize) -> Call<'b> {
        let offset = (chunk * BLOCK_BYTES) as u64;
        Call::new(request::Call::Extra(Extra { task: self.id, offset, bytes: bytes as u32 }))
    }

    fn exchange(&self, calls: Vec<Call<'_>>) -> Result<()> {
        if calls.is_empty() {
            return Ok(());
        }
        let pipeline = Pipeline::new(self.coordinator, calls);
        self.client.exchange(&mut [pipeline], Purpose::Read, self.deadline)
    }
}
