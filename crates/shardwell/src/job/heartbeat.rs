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

use crate::client::Client;
use crate::net::{Call, Conversation, Lane, Patience, Purpose};
use crate::{Error, ErrorKind, Result};

/// What a job's handle and its heartbeat tell each other.
#[derive(Default)]
pub(super) struct Vitals {
    pub(super) steps: AtomicU64,
    pub(super) activity: AtomicU64,
    /// The coordinator has something to say, which the next step should ask for.
    pub(super) troubled: AtomicBool,
}

impl Vitals {
    pub(super) fn set_steps(&self, steps: u64) {
        self.steps.store(steps, SeqCst);
        self.activity.fetch_add(1, SeqCst);
    }

    pub(super) fn add_steps(&self, steps: u64) {
        self.steps.fetch_add(steps, SeqCst);
        self.activity.fetch_add(1, SeqCst);
    }

    pub(super) fn pace(&self) -> Pace {
        let activity = self.activity.load(SeqCst);
        Pace { activity, steps: self.steps.load(SeqCst) }
    }
}

/// It beats until the result is dropped.
pub(super) fn start(
    client: Arc<Client>,
    member: u64,
    timeout: Duration,
    vitals: Arc<Vitals>,
) -> Result<Sender<()>> {
    let (sender, receiver) = channel();
    let beat = move || {
        let (mut lane, mut patience) = (Lane::new(), Patience::uninterrupted(&client.options));
        // A connection that has gone quiet is replaced while there is still time.
        patience.timeout = (timeout / 3).max(HEARTBEAT);
        for number in 1.. {
            let call = request::Call::RankHeartbeat(RankHeartbeat {
                member,
                number,
                pace: Some(vitals.pace()),
            });
            let answer = client.routed(&patience, |topology, patience| {
                let mut asked =
                    [Conversation::new(&topology.coordinator, vec![Call::new(call.clone(), 0)])];
                lane.exchange(&mut asked, Purpose::Read, &client.atlas.credentials, patience)?;
                asked[0].take_answer()
            });
            match answer {
                Ok(Answer::Verdict(verdict)) if verdict.kind() == Kind::Done => {}
                Err(error) if error.kind() == ErrorKind::Unavailable => {}
                _ => vitals.troubled.store(true, SeqCst),
            }
            if receiver.recv_timeout((timeout / 5).min(HEARTBEAT)) != Err(RecvTimeoutError::Timeout)
            {
                return;
            }
        }
    };
    let started = std::thread::Builder::new().name("shardwell-beat".into()).spawn(beat);
    started
        .map(|_| sender)
        .map_err(|error| Error::unavailable(format!("cannot start a thread: {error}")))
}
