//! Pushes made with `wait=false`: a bounded queue, and a thread that sends it in order.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use shardwell_model::limits::CLIENT_BYTES_IN_FLIGHT;

use crate::routing::Client;
use crate::threads::{lock, spawn};
use crate::transport::{Deadline, TICK};
use crate::{Error, ErrorKind, Result};

/// Charged for each push, so that tiny ones cannot queue up minutes of round trips.
const PUSH_OVERHEAD_BYTES: usize = 64 << 10;
/// The thread ends after this long without work.
const LINGER: Duration = Duration::from_secs(1);

/// A push that owns its arrays.
pub(crate) trait QueuedPush: Send {
    /// The memory that it holds.
    fn bytes(&self) -> usize;
    fn send(&self, client: &Client, deadline: &Deadline) -> Result<()>;
}

pub(crate) struct PushQueue {
    client: Arc<Client>,
    queue: Mutex<Queue>,
    changed: Condvar,
}

#[derive(Default)]
struct Queue {
    waiting: VecDeque<Box<dyn QueuedPush>>,
    /// Of the pushes that wait or are being sent.
    bytes: usize,
    submitted: u64,
    finished: u64,
    /// How many had been submitted when `finish` last dropped some. It waits for none of those again.
    given_up: u64,
    has_thread: bool,
    /// The first error that no call has reported, and how many pushes have failed since one did.
    error: Option<Error>,
    failures: usize,
}

impl Queue {
    fn fail(&mut self, error: Error) {
        self.failures += 1;
        match &mut self.error {
            Some(old) if severity(&error) <= severity(old) => {
                error.refused().iter().for_each(|(table, ids)| old.add_refused(table, ids));
            }
            old => *old = Some(error),
        }
    }

    fn has_lost_server(&self) -> bool {
        let kind = self.error.as_ref().map(Error::kind);
        matches!(kind, Some(ErrorKind::Unavailable | ErrorKind::OutcomeUnknown))
    }

    fn report(&mut self) -> Result<()> {
        let Some(error) = self.error.take() else { return Ok(()) };
        let error = error.of_earlier_write();
        Err(match std::mem::take(&mut self.failures) {
            1 => error.within("an earlier push failed"),
            count => error.within(format_args!("{count} earlier pushes failed, among them")),
        })
    }
}

/// Doubt about a write matters more than a clean refusal, and that more than a few missing rows.
fn severity(error: &Error) -> u8 {
    match error.kind() {
        ErrorKind::OutcomeUnknown => 2,
        ErrorKind::MemoryFull => 0,
        _ => 1,
    }
}

impl PushQueue {
    pub(super) fn new(client: Arc<Client>) -> Self {
        Self { client, queue: Mutex::default(), changed: Condvar::new() }
    }

    /// Queues a push once there is room, unless an earlier one has failed. If this one is already
    /// known to be bad, the next call hears of it.
    pub(crate) fn submit(self: &Arc<Self>, push: Result<impl QueuedPush + 'static>) -> Result<()> {
        let bytes = push.as_ref().map_or(0, |push| cost(push));
        let has_room =
            |queue: &Queue| queue.bytes == 0 || queue.bytes + bytes <= CLIENT_BYTES_IN_FLIGHT;
        let deadline = self.client.deadline();
        let mut queue = self.wait(&deadline, |queue| queue.error.is_some() || has_room(queue))?;
        queue.report()?;
        self.client.check_open()?;
        let push = match push {
            Ok(push) => push,
            Err(error) => {
                queue.fail(error);
                return Ok(());
            }
        };
        if !queue.has_thread {
            let pushes = self.clone();
            spawn("shardwell-push", move || pushes.drain())?;
            queue.has_thread = true;
        }
        queue.waiting.push_back(Box::new(push));
        queue.bytes += bytes;
        queue.submitted += 1;
        self.changed.notify_all();
        Ok(())
    }

    /// Waits for the pushes submitted so far, or for the first to fail.
    pub(super) fn flush(&self, deadline: &Deadline) -> Result<()> {
        let submitted = lock(&self.queue).submitted;
        self.wait(deadline, |queue| queue.error.is_some() || queue.finished >= submitted)?.report()
    }

    /// Waits for the pushes submitted so far, unless a server is lost: each push that remains would
    /// then take a timeout of its own. Their error stays for the next call.
    pub(super) fn wait_for_all(&self, deadline: &Deadline) -> Result<()> {
        let submitted = lock(&self.queue).submitted;
        let ended = |queue: &Queue| {
            queue.finished >= submitted || queue.given_up >= submitted || queue.has_lost_server()
        };
        self.wait(deadline, ended).map(drop)
    }

    /// Waits for all and returns their error. After a lost server or an interrupt, the rest are dropped.
    pub(super) fn finish(&self, deadline: &Deadline) -> Result<()> {
        let waited = self.wait_for_all(deadline);
        let mut queue = lock(&self.queue);
        if waited.is_err() || queue.has_lost_server() {
            let dropped = std::mem::take(&mut queue.waiting);
            queue.failures += dropped.len();
            // Other threads may be waiting for them.
            queue.finished += dropped.len() as u64;
            queue.bytes -= dropped.iter().map(|push| cost(&**push)).sum::<usize>();
            queue.given_up = queue.submitted;
        }
        waited.map_err(|error| error.within("sending the queued pushes").of_earlier_write())?;
        queue.report()
    }

    /// Ends, since each push either finishes or fails within the timeout.
    fn wait(
        &self,
        deadline: &Deadline,
        done: impl Fn(&Queue) -> bool,
    ) -> Result<MutexGuard<'_, Queue>> {
        loop {
            let waited =
                self.changed.wait_timeout_while(lock(&self.queue), TICK, |queue| !done(queue));
            let (queue, _) = waited.unwrap_or_else(PoisonError::into_inner);
            if done(&queue) {
                return Ok(queue);
            }
            // Python runs its signal handlers in here, and they may use this client.
            drop(queue);
            deadline.check_interrupt()?;
        }
    }

    fn drain(&self) {
        while let Some(push) = self.next() {
            let result = push.send(&self.client, &Deadline::uninterrupted(&self.client.options));
            let mut queue = lock(&self.queue);
            queue.bytes -= cost(&*push);
            queue.finished += 1;
            if let Err(error) = result {
                queue.fail(error);
            }
            self.changed.notify_all();
        }
    }

    fn next(&self) -> Option<Box<dyn QueuedPush>> {
        let waited = self
            .changed
            .wait_timeout_while(lock(&self.queue), LINGER, |queue| queue.waiting.is_empty());
        let (mut queue, _) = waited.unwrap_or_else(PoisonError::into_inner);
        let push = queue.waiting.pop_front();
        queue.has_thread = push.is_some();
        push
    }
}

fn cost(push: &dyn QueuedPush) -> usize {
    push.bytes() + PUSH_OVERHEAD_BYTES
}
