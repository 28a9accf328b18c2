//! Pushes made with `wait=false`: a bounded queue, and a thread that sends it in order.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use shardwell_model::limits::CLIENT_BYTES_IN_FLIGHT;

use crate::batch::Prepared;
use crate::client::{Client, lock};
use crate::net::{Patience, TICK};
use crate::{Error, ErrorKind, Result};

/// Charged for each push, so that tiny ones cannot queue up minutes of round trips.
const PUSH_OVERHEAD_BYTES: usize = 64 << 10;
/// The thread ends after this long without work.
const LINGER: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct Backlog {
    queue: Mutex<Queue>,
    changed: Condvar,
}

#[derive(Default)]
struct Queue {
    waiting: VecDeque<Prepared>,
    /// Of the pushes that wait or are being sent.
    bytes: usize,
    submitted: u64,
    finished: u64,
    has_thread: bool,
    /// The first error that no call has reported, and how many pushes have failed since one did.
    error: Option<Error>,
    failures: usize,
}

impl Queue {
    fn fail(&mut self, error: Error) {
        self.failures += 1;
        match &mut self.error {
            Some(old) if gravity(&error) <= gravity(old) => {
                error.refused().iter().for_each(|(table, ids)| old.add_refused(table, ids));
            }
            old => *old = Some(error),
        }
    }

    fn report(&mut self) -> Result<()> {
        let Some(error) = self.error.take() else { return Ok(()) };
        Err(match std::mem::take(&mut self.failures) {
            1 => error.within("an earlier push failed"),
            count => error.within(format_args!("{count} earlier pushes failed, among them")),
        })
    }
}

/// Doubt about a write matters more than a clean refusal, and that more than a few missing rows.
fn gravity(error: &Error) -> u8 {
    match error.kind() {
        ErrorKind::OutcomeUnknown => 2,
        ErrorKind::MemoryFull => 0,
        _ => 1,
    }
}

impl Backlog {
    /// Queues a push once there is room, unless an earlier one has failed. If this one is already
    /// known to be bad, the next call hears of it.
    pub(crate) fn submit(client: &Arc<Client>, push: Result<Prepared>) -> Result<()> {
        let backlog = &client.backlog;
        let bytes = push.as_ref().map_or(0, cost);
        let has_room =
            |queue: &Queue| queue.bytes == 0 || queue.bytes + bytes <= CLIENT_BYTES_IN_FLIGHT;
        let mut queue =
            backlog.wait(&client.patience(), |queue| queue.error.is_some() || has_room(queue))?;
        queue.report()?;
        client.check_open()?;
        let push = match push {
            Ok(push) => push,
            Err(error) => {
                queue.fail(error);
                return Ok(());
            }
        };
        if !queue.has_thread {
            let client = client.clone();
            let thread = std::thread::Builder::new().name("shardwell-push".into());
            let started = thread.spawn(move || client.backlog.drain(&client));
            started
                .map_err(|error| Error::unavailable(format!("cannot start a thread: {error}")))?;
            queue.has_thread = true;
        }
        queue.waiting.push_back(push);
        queue.bytes += bytes;
        queue.submitted += 1;
        backlog.changed.notify_all();
        Ok(())
    }

    /// Waits for the pushes submitted so far, or for the first to fail.
    pub(crate) fn settle(&self, patience: &Patience) -> Result<()> {
        let submitted = lock(&self.queue).submitted;
        self.wait(patience, |queue| queue.error.is_some() || queue.finished >= submitted)?.report()
    }

    /// Sends everything, unless a server is lost or the caller is interrupted: each push that
    /// remains would then take a timeout of its own.
    pub(crate) fn finish(&self, patience: &Patience) -> Result<()> {
        use ErrorKind::{OutcomeUnknown, Unavailable};
        let lost = |error: &Error| matches!(error.kind(), Unavailable | OutcomeUnknown);
        let ended = |queue: &Queue| {
            queue.finished == queue.submitted || queue.error.as_ref().is_some_and(lost)
        };
        let waited = self.wait(patience, ended).map(drop);
        let mut queue = lock(&self.queue);
        let dropped = std::mem::take(&mut queue.waiting);
        queue.failures += dropped.len();
        // Other threads may be waiting for them.
        queue.finished += dropped.len() as u64;
        queue.bytes -= dropped.iter().map(cost).sum::<usize>();
        waited.and_then(|()| queue.report())
    }

    /// Ends, since each push either finishes or fails within the timeout.
    fn wait(
        &self,
        patience: &Patience,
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
            patience.check_interrupt()?;
        }
    }

    fn drain(&self, client: &Client) {
        while let Some(push) = self.next() {
            let result = push.send(client, &Patience::uninterrupted(&client.options)).map(drop);
            let mut queue = lock(&self.queue);
            queue.bytes -= cost(&push);
            queue.finished += 1;
            if let Err(error) = result {
                queue.fail(error);
            }
            self.changed.notify_all();
        }
    }

    fn next(&self) -> Option<Prepared> {
        let waited = self
            .changed
            .wait_timeout_while(lock(&self.queue), LINGER, |queue| queue.waiting.is_empty());
        let (mut queue, _) = waited.unwrap_or_else(PoisonError::into_inner);
        let push = queue.waiting.pop_front();
        queue.has_thread = push.is_some();
        push
    }
}

fn cost(push: &Prepared) -> usize {
    push.bytes() + PUSH_OVERHEAD_BYTES
}
