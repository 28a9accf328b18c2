//! Shows the coordinator that this process lives, from a thread and a connection of its own.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::time::Duration;

use shardwell_model::limits::HEARTBEAT;
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::verdict::Kind;
use shardwell_wire::messages::{Pace, RankHeartbeat, request};

use crate::routing::Client;
use crate::threads::spawn;
use crate::transport::{Call, Deadline, Purpose};
use crate::{ErrorKind, Result};

/// What a job's handle and its heartbeat tell each other.
#[derive(Default)]
pub(super) struct Liveness {
    pub(super) steps: AtomicU64,
    /// Those of a geo rank's steps that would go with its process.
    pub(super) unsent: AtomicU64,
    pub(super) activity: AtomicU64,
    /// The coordinator has something to say, which the next step should ask for.
    pub(super) troubled: AtomicBool,
}

impl Liveness {
    pub(super) fn set_steps(&self, steps: u64) {
        self.steps.store(steps, SeqCst);
        self.activity.fetch_add(1, SeqCst);
    }

    pub(super) fn add_steps(&self, steps: u64) {
        self.steps.fetch_add(steps, SeqCst);
        self.activity.fetch_add(1, SeqCst);
    }

    pub(super) fn note_sent(&self) {
        self.unsent.store(0, SeqCst);
        self.activity.fetch_add(1, SeqCst);
    }

    /// It counts only the steps that the servers have, since a successor goes on from there.
    pub(super) fn pace(&self) -> Pace {
        let activity = self.activity.load(SeqCst);
        Pace { activity, steps: self.steps.load(SeqCst).saturating_sub(self.unsent.load(SeqCst)) }
    }

    pub(super) fn pace_after_step(&self) -> Pace {
        let Pace { activity, steps } = self.pace();
        Pace { activity: activity + 1, steps: steps + 1 }
    }
}

/// Sends heartbeats until the returned sender is dropped.
pub(super) fn start(
    client: Arc<Client>,
    member: u64,
    timeout: Duration,
    liveness: Arc<Liveness>,
) -> Result<Sender<()>> {
    let (sender, receiver) = channel();
    let beat = move || {
        let mut session = client.new_session();
        let mut deadline = Deadline::uninterrupted(&client.options);
        // A connection that has gone quiet is replaced while there is still time.
        deadline.timeout = (timeout / 3).max(HEARTBEAT);
        for number in 1.. {
            let call = request::Call::RankHeartbeat(RankHeartbeat {
                member,
                number,
                pace: Some(liveness.pace()),
            });
            let response = client.retry(&deadline, |topology, deadline| {
                session.call(
                    &topology.coordinator,
                    Call::new(call.clone()),
                    Purpose::Read,
                    deadline,
                )
            });
            match response.map(|response| response.answer) {
                Ok(Answer::Verdict(verdict)) if verdict.kind() == Kind::Done => {}
                Err(error) if error.kind() == ErrorKind::Unavailable => {}
                _ => liveness.troubled.store(true, SeqCst),
            }
            if receiver.recv_timeout((timeout / 5).min(HEARTBEAT)) != Err(RecvTimeoutError::Timeout)
            {
                return;
            }
        }
    };
    spawn("shardwell-beat", beat)?;
    Ok(sender)
}
