//! A client's messages in secure aggregation, before it trains and after it has sent its update.

use std::sync::{Arc, Mutex};

use shardwell_federated::{Encoded, Member};
use shardwell_memory::OutOfMemory;
use shardwell_model::random_bytes;
use shardwell_wire::federated::exchange::Step;
use shardwell_wire::federated::participant_call::Action;
use shardwell_wire::federated::response::Body;
use shardwell_wire::federated::{Exchange, Shares, Turn, turn};

use super::channel::{Attempt, Channel, participant_call};
use crate::threads::lock;
use crate::transport::Call;
use crate::{Error, Result};

enum Progress {
    New,
    Dealt(Shares),
    Ready,
    Masked,
    Counted,
}

struct Session {
    ticket: u64,
    threshold: u32,
    member: Member,
    progress: Progress,
}

pub(super) enum Agreement {
    Reached,
    /// The client is to ask for work again.
    Pending,
    Refused(String),
}

/// The secrets of the latest attempt.
#[derive(Clone, Default)]
pub(super) struct Masking(Arc<Mutex<Option<Session>>>);

/// Repeats a step until it is answered.
fn exchange(attempt: &mut Attempt<'_>, ticket: u64, step: &Step) -> Result<turn::Step> {
    loop {
        let exchange =
            Exchange { ticket, wait_millis: attempt.wait_millis(), step: Some(step.clone()) };
        match attempt.send(vec![Call::new(participant_call(Action::Exchange(exchange)))])?.0 {
            Some(Body::Turn(Turn { step: Some(step) })) => return Ok(step),
            Some(Body::Turn(_)) => {}
            _ => return Err(Error::unexpected("a turn of secure aggregation")),
        }
    }
}

impl Masking {
    /// Exchanges keys and shares with the other clients, if it `may_wait` for them.
    pub(super) fn agree(
        &self,
        attempt: &mut Attempt<'_>,
        ticket: u64,
        threshold: u32,
        may_wait: bool,
    ) -> Result<Agreement> {
        let mut known = lock(&self.0);
        known.take_if(|session| (session.ticket, session.threshold) != (ticket, threshold));
        let Session { member, progress, .. } = known.get_or_insert_with(|| Session {
            ticket,
            threshold,
            member: Member::new(ticket, threshold, random_bytes()),
            progress: Progress::New,
        });
        loop {
            let step = match progress {
                Progress::Ready => return Ok(Agreement::Reached),
                Progress::Masked | Progress::Counted => {
                    return Ok(Agreement::Refused("it has sent its update".into()));
                }
                _ if !may_wait => return Ok(Agreement::Pending),
                Progress::New => Step::Keys(member.keys()),
                Progress::Dealt(sealed) => Step::Sealed(sealed.clone()),
            };
            let next = match (exchange(attempt, ticket, &step)?, step) {
                (turn::Step::Roster(roster), Step::Keys(_)) => {
                    member.deal(&roster).map(Progress::Dealt)
                }
                (turn::Step::Sealed(sealed), Step::Sealed(_)) => {
                    member.receive(sealed).map(|()| Progress::Ready)
                }
                (turn::Step::Over(_), _) => return Ok(Agreement::Pending),
                _ => return Err(Error::unexpected("the next turn of secure aggregation")),
            };
            match next {
                Ok(next) => *progress = next,
                Err(why) => {
                    *known = None;
                    return Ok(Agreement::Refused(why));
                }
            }
        }
    }

    /// Two updates under the same masks would show their difference.
    pub(super) fn once(
        &self,
        ticket: u64,
        mask: impl FnOnce(&Member) -> Result<Encoded, OutOfMemory>,
    ) -> Result<Encoded> {
        let mut known = lock(&self.0);
        let session = known
            .as_mut()
            .filter(|it| it.ticket == ticket && matches!(it.progress, Progress::Ready));
        let Some(session) = session else {
            return Ok(Err("a masked update is sent only once, and only in its own round".into()));
        };
        Ok(mask(&session.member)?.inspect(|_| session.progress = Progress::Masked))
    }

    /// Returns whether the update was a masked one.
    pub(super) fn note_counted(&self, ticket: u64) -> bool {
        let mut known = lock(&self.0);
        let session = known.as_mut().filter(|session| session.ticket == ticket);
        session.map(|session| session.progress = Progress::Counted).is_some()
    }

    /// If its update has counted, waits for the others' and helps to unmask their sum. Returns
    /// whether the update still counts.
    pub(super) fn reveal(&self, channel: &Channel) -> Result<bool> {
        let session =
            lock(&self.0).take_if(|session| matches!(session.progress, Progress::Counted));
        let Some(Session { ticket, member, .. }) = session else { return Ok(false) };
        let send = |step| channel.retry(true, |attempt| exchange(attempt, ticket, &step));
        let mut answer = send(Step::IsReady(true))?;
        if let turn::Step::Survivors(survivors) = &answer {
            let refuse = |why| Error::invalid(format!("this client refuses to unmask: {why}"));
            answer = send(Step::Revealed(member.reveal(survivors).map_err(refuse)?))?;
        }
        Ok(answer == turn::Step::Over(true))
    }
}
