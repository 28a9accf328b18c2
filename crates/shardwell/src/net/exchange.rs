//! Carries calls to several nodes at once, and resends them in order when a link breaks.

use std::time::{Duration, Instant};

use shardwell_model::ErrorKind as Reason;
use shardwell_model::limits::RESEND_WINDOW;
use shardwell_wire::messages::reply::Answer;

use super::credentials::Credentials;
use super::dial::{Endpoint, Failure, Retry, dial};
use super::link::{Call, Link, Progress};
use super::patience::{Patience, poll};
use crate::{Error, ErrorKind, Result};

/// A write is left to finish in spite of an interrupt, unless it has been stuck for this long.
const STUCK: Duration = Duration::from_millis(250);

/// Decides what one node's failure means for the others.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// The first failure ends the exchange.
    Read,
    /// Nothing is sent unless every node can be reached. After that, each goes as far as it can.
    Write,
    /// Failures are left in the conversations, for the caller to report.
    Survey,
}

/// The calls for one node.
pub(crate) struct Conversation<'a> {
    pub(crate) endpoint: &'a Endpoint,
    pub(super) link: Option<Link>,
    pub(crate) calls: Vec<Call<'a>>,
    /// The node that a new link led to.
    pub(crate) reached: Option<Endpoint>,
    pub(super) failure: Option<Error>,
    /// Whether a broken link may still deliver a copy of some call.
    pub(super) resent: bool,
    /// A call was for another node. Later ones must wait until that has it.
    has_moved: bool,
    progress: Progress,
    retry: Retry,
    last_progress: Instant,
}

impl<'a> Conversation<'a> {
    pub(crate) fn new(endpoint: &'a Endpoint, calls: Vec<Call<'a>>) -> Self {
        Self {
            endpoint,
            link: None,
            calls,
            reached: None,
            failure: None,
            resent: false,
            has_moved: false,
            progress: Progress::default(),
            retry: Retry::default(),
            last_progress: Instant::now(),
        }
    }

    /// The answer to the first call.
    pub(crate) fn take_answer(&mut self) -> Result<Answer> {
        match self.error() {
            Some(error) => Err(error),
            None => Ok(self.calls[0].answer.take().expect("the exchange has ended")),
        }
    }

    /// Whether every call was either carried out, or refused because a table has changed.
    pub(crate) fn is_done_or_stale(&self) -> bool {
        self.calls.iter().all(|call| match &call.answer {
            Some(Answer::Refusal(refusal)) => refusal.kind() == Reason::Stale,
            answer => answer.is_some(),
        })
    }

    /// The link, if it is fit for other calls.
    pub(super) fn take_idle_link(&mut self) -> Option<Link> {
        let answered = self.progress.answered == self.calls.len() && !self.has_moved;
        self.link.take().filter(|link| answered && link.is_drained(&self.calls, &self.progress))
    }

    fn is_active(&self) -> bool {
        self.failure.is_none() && !self.has_moved && self.progress.answered < self.calls.len()
    }

    pub(crate) fn error(&self) -> Option<Error> {
        let refusal = self.calls.iter().find_map(|call| match &call.answer {
            Some(Answer::Refusal(refusal)) => Some(Error::from(refusal.clone())),
            _ => None,
        });
        // Every server would say the same of bad input, so only their own troubles name them.
        let named = refusal.map(|error| match error.kind() {
            ErrorKind::InvalidInput | ErrorKind::NotFound | ErrorKind::WorkerLost => error,
            _ => error.within(&self.endpoint.name),
        });
        self.failure.clone().or(named)
    }

    /// Whether the node may have applied any of the calls.
    pub(crate) fn may_have_written(&self) -> bool {
        self.calls.iter().any(|call| match &call.answer {
            Some(Answer::Refusal(refusal)) => match refusal.kind() {
                Reason::InvalidInput | Reason::NotFound | Reason::Unauthorized => false,
                Reason::Internal | Reason::OutcomeUnknown | Reason::Moved => true,
                _ => self.resent,
            },
            _ => call.age().is_some(),
        })
    }

    fn connect(&mut self, credentials: &Credentials, patience: &Patience) -> Result<()> {
        if self.link.is_none() {
            let (link, reached) = dial(self.endpoint, credentials, patience, &mut self.retry)?;
            (self.link, self.reached, self.last_progress) =
                (Some(link), Some(reached), Instant::now());
        }
        Ok(())
    }

    /// Moves what can be moved without waiting, on a new link if need be.
    fn advance(
        &mut self,
        mut readable: bool,
        credentials: &Credentials,
        patience: &Patience,
    ) -> Result<()> {
        loop {
            self.connect(credentials, patience)?;
            let unanswered = self.calls.get(self.progress.answered).and_then(Call::age);
            if self.resent && unanswered.is_some_and(|age| age > RESEND_WINDOW) {
                return Err(self.endpoint.unavailable("the request is too old to be sent again"));
            }
            let Err(failure) = self.transfer(readable) else { return Ok(()) };
            (self.link, self.resent, readable) = (None, true, false);
            self.progress.rewind();
            if !self.is_active() {
                return Ok(());
            }
            self.retry.after(failure, self.endpoint, patience)?;
        }
    }

    fn transfer(&mut self, readable: bool) -> Result<(), Failure> {
        let (link, answered) = (self.link.as_mut().expect("connected"), self.progress.answered);
        let received =
            if readable { link.receive(&mut self.calls, &mut self.progress) } else { Ok(()) };
        // Only an answer renews the hope, or links that always break midway would never end.
        if self.progress.answered > answered {
            self.retry = Retry::default();
            let moved = |it: &Call<'_>| matches!(&it.answer, Some(Answer::Refusal(it)) if it.kind() == Reason::Moved);
            self.has_moved |= self.calls[answered..self.progress.answered].iter().any(moved);
        }
        received?;
        link.send(&mut self.calls, &mut self.progress).map_err(Failure::Cut)?;
        self.last_progress = Instant::now();
        Ok(())
    }

    fn bear_silence(&mut self, patience: &Patience) -> Result<()> {
        match self.last_progress.elapsed() {
            silence if silence >= patience.timeout => {
                self.retry.after(Failure::Silent, self.endpoint, patience)
            }
            silence
                if silence > patience.quiet && patience.is_replaced(self.endpoint.duty, false) =>
            {
                Err(self.endpoint.replaced())
            }
            _ => Ok(()),
        }
    }

    /// Keeps a failure to this conversation, unless it ends them all.
    fn note(&mut self, result: Result<()>, purpose: Purpose) -> Result<()> {
        let Err(error) = result else { return Ok(()) };
        self.failure = Some(error.clone());
        if purpose == Purpose::Read || error.kind() == ErrorKind::Interrupted {
            Err(error)
        } else {
            Ok(())
        }
    }
}

/// Returns when every call is answered or has failed.
pub(super) fn run(
    conversations: &mut [Conversation<'_>],
    purpose: Purpose,
    credentials: &Credentials,
    patience: &Patience,
) -> Result<()> {
    if purpose == Purpose::Write {
        conversations.iter_mut().try_for_each(|it| it.connect(credentials, patience))?;
    }
    for conversation in &mut *conversations {
        let result = conversation.advance(false, credentials, patience);
        conversation.note(result, purpose)?;
    }
    loop {
        let mut active: Vec<_> = conversations.iter_mut().filter(|it| it.is_active()).collect();
        let Some(latest) = active.iter().map(|it| it.last_progress).max() else { break };
        if purpose != Purpose::Write || latest.elapsed() >= STUCK {
            patience.check_interrupt()?;
        }
        let ready = wait(&active, patience.tick);
        for (conversation, ready) in active.iter_mut().zip(ready) {
            let result = match ready {
                true => conversation.advance(true, credentials, patience),
                false => conversation.bear_silence(patience),
            };
            conversation.note(result, purpose)?;
        }
    }
    match purpose {
        Purpose::Read => conversations.iter().find_map(Conversation::error).map_or(Ok(()), Err),
        Purpose::Write => outcome_of_write(conversations),
        Purpose::Survey => Ok(()),
    }
}

/// Which of the conversations can go on.
fn wait(active: &[&mut Conversation<'_>], tick: Duration) -> Vec<bool> {
    let sockets =
        active.iter().map(|it| it.link.as_ref().expect("active").interest(&it.calls, &it.progress));
    let mut sockets: Vec<_> = sockets.collect();
    poll(&mut sockets, tick);
    sockets.iter().map(|socket| !socket.revents().is_empty()).collect()
}

fn outcome_of_write(conversations: &[Conversation<'_>]) -> Result<()> {
    match conversations.iter().find_map(Conversation::error) {
        None => Ok(()),
        Some(error) if conversations.iter().any(Conversation::may_have_written) => {
            Err(error.in_doubt())
        }
        Some(error) => Err(error),
    }
}
