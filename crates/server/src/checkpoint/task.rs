//! Work that outlasts a request. Its caller names it, starts it with a call that may be repeated,
//! and polls it, so a broken connection neither loses it nor does it twice.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use shardwell_checkpoint::Meter;
use shardwell_memory::Buffer;
use shardwell_model::Error;
use shardwell_model::limits::{HEARTBEAT, MAX_EXTRA_BYTES, RESEND_WINDOW, TASK_LIFETIME};
use shardwell_wire::messages::progress::End;
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::{Extra, Poll, Progress};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::memory::no_buffer;
use crate::sync::{bug, lock};
use crate::transport::reply::{DONE, Outcome, copy};

/// How long a poll waits for the end.
const POLL_WAIT: Duration = Duration::from_millis(100);

#[derive(Default)]
struct State {
    end: Option<End>,
    /// From here on it cannot be called off.
    committing: bool,
    /// Of a server's share of a save.
    graphs_saved: bool,
    /// A path that the caller has yet to see.
    witness: String,
    /// What a save has been sent, or what the caller may fetch.
    bytes: Vec<u8>,
}

pub(crate) struct Task {
    pub(crate) meter: Arc<Meter>,
    state: watch::Sender<State>,
    /// When its caller last asked about it.
    asked: Mutex<Instant>,
}

impl Task {
    fn cancel(&self) {
        self.state.send_modify(|state| {
            if !state.committing && state.end.is_none() {
                self.meter.cancel();
                state.end = Some(End::Failed(Error::cancelled().into()));
            }
        });
    }

    /// The point of no return.
    pub(crate) fn commit(&self) -> Result<(), Error> {
        self.state.send_modify(|state| state.committing = state.end.is_none());
        self.meter.advance(0)
    }

    /// Waits for the caller to send this many bytes.
    pub(crate) async fn receive(&self, bytes: u64) -> Result<Vec<u8>, Error> {
        self.wait(|state| state.bytes.len() as u64 >= bytes).await?;
        let mut taken = Vec::new();
        self.state.send_modify(|state| taken = std::mem::take(&mut state.bytes));
        Ok(taken)
    }

    pub(crate) fn offer(&self, bytes: Vec<u8>) {
        self.state.send_modify(|state| state.bytes = bytes);
    }

    pub(crate) fn note_graphs_saved(&self) {
        self.state.send_modify(|state| state.graphs_saved = true);
    }

    /// Waits for the caller to see a path.
    pub(crate) async fn show(&self, path: String) -> Result<(), Error> {
        self.state.send_modify(|state| state.witness = path);
        self.wait(|state| state.witness.is_empty()).await
    }

    /// Ends, since a task that nobody asks about is called off.
    async fn wait(&self, done: impl Fn(&State) -> bool) -> Result<(), Error> {
        let mut states = self.state.subscribe();
        while timeout(POLL_WAIT, states.wait_for(&done)).await.is_err() {
            self.meter.advance(0)?;
        }
        Ok(())
    }

    fn is_abandoned(&self) -> bool {
        lock(&self.asked).elapsed() > TASK_LIFETIME
    }
}

#[derive(Default)]
pub(crate) struct Tasks {
    tasks: Arc<Mutex<HashMap<u64, Arc<Task>>>>,
    /// One for all, since a task that waits for its turn is not stuck while another moves.
    pulse: Arc<AtomicU64>,
}

impl Tasks {
    /// Starts the work, unless it has been started before.
    pub(crate) fn start<F>(&self, id: u64, work: impl FnOnce(Arc<Task>) -> F) -> Answer
    where
        F: Future<Output = Result<End, Error>> + Send + 'static,
    {
        let started = Answer::Progress(Progress::default());
        let mut tasks = lock(&self.tasks);
        let Entry::Vacant(entry) = tasks.entry(id) else { return started };
        let meter = Arc::new(Meter::with_pulse(self.pulse.clone()));
        let task = Task { meter, state: watch::Sender::default(), asked: Instant::now().into() };
        let task = entry.insert(Arc::new(task)).clone();
        let tasks = self.tasks.clone();
        let mut working = tokio::spawn(work(task.clone()));
        tokio::spawn(async move {
            let result = loop {
                match timeout(HEARTBEAT, &mut working).await {
                    Ok(result) => break result.unwrap_or_else(|_| Err(bug())),
                    Err(_) if task.is_abandoned() => task.cancel(),
                    Err(_) => {}
                }
            };
            task.state.send_modify(|state| {
                _ = state
                    .end
                    .get_or_insert(result.unwrap_or_else(|error| End::Failed(error.into())))
            });
            while !task.is_abandoned() {
                sleep(TASK_LIFETIME).await;
            }
            task.offer(Vec::new());
            sleep(RESEND_WINDOW).await;
            lock(&tasks).remove(&id);
        });
        started
    }

    pub(crate) async fn poll(&self, poll: Poll) -> Outcome {
        let task = self.get(poll.task)?;
        if poll.cancel {
            task.cancel();
        }
        if poll.witnessed {
            task.state.send_modify(|state| state.witness.clear());
        }
        let needs_caller = |state: &State| state.end.is_some() || !state.witness.is_empty();
        let _ = timeout(POLL_WAIT, task.state.subscribe().wait_for(needs_caller)).await;
        let state = task.state.borrow();
        let (done_bytes, total_bytes) = task.meter.bytes();
        let payload = if matches!(state.end, Some(End::Share(_))) { &state.bytes[..] } else { &[] };
        let progress = Progress {
            done_bytes,
            total_bytes,
            pulse: self.pulse.load(Ordering::Relaxed),
            witness: state.witness.clone(),
            steps: task.meter.steps(),
            graphs_saved: state.graphs_saved,
            end: state.end.clone(),
        };
        Ok((Answer::Progress(progress), copy(payload)?))
    }

    /// Takes a stretch of a save's `extra`, or gives one of a restore's. An empty stretch frees it.
    pub(crate) fn extra(&self, extra: Extra, payload: &[u8]) -> Outcome {
        let task = self.get(extra.task)?;
        let start = extra.offset as usize;
        if !payload.is_empty() {
            let mut stored = Ok(());
            // A stretch that does not follow the last is a resend.
            task.state.send_modify(|State { bytes, end, .. }| {
                if start == bytes.len() && end.is_none() {
                    let fits = start + payload.len() <= MAX_EXTRA_BYTES
                        && bytes.try_reserve(payload.len()).is_ok();
                    stored = fits
                        .then(|| bytes.extend_from_slice(payload))
                        .ok_or(shardwell_memory::OutOfMemory);
                }
            });
            return stored.map(|()| (DONE, Buffer::default())).map_err(no_buffer);
        }
        if extra.bytes == 0 {
            task.offer(Vec::new());
            return Ok((DONE, Buffer::default()));
        }
        let state = task.state.borrow();
        let stretch = state.bytes.get(start..).and_then(|rest| rest.get(..extra.bytes as usize));
        Ok((DONE, copy(stretch.ok_or_else(|| Error::invalid("the task holds no such bytes"))?)?))
    }

    /// Whether any runs, or has a caller that may have more to ask.
    pub(crate) fn is_busy(&self) -> bool {
        let is_busy = |task: &Arc<Task>| {
            task.state.borrow().end.is_none() || lock(&task.asked).elapsed() < HEARTBEAT
        };
        lock(&self.tasks).values().any(is_busy)
    }

    pub(crate) fn cancel_all(&self) {
        lock(&self.tasks).values().for_each(|task| task.cancel());
    }

    fn get(&self, id: u64) -> Result<Arc<Task>, Error> {
        let task = lock(&self.tasks).get(&id).cloned();
        let task = task.ok_or_else(|| Error::unavailable("the task is not known here"))?;
        *lock(&task.asked) = Instant::now();
        Ok(task)
    }
}
