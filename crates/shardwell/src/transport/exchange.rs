//! Carries calls to several nodes at once, and resends them in order when a connection breaks.

use std::time::{Duration, Instant};

use shardwell_model::ErrorKind as Reason;
use shardwell_model::limits::RESEND_WINDOW;
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::transport::local::InProcess;

use super::call::{Call, Response};
use super::connection::{Connection, Progress};
use super::credentials::Credentials;
use super::deadline::{Deadline, poll};
use super::dial::{Backoff, Endpoint, Failure, dial, share_memory};
use super::session::Session;
use super::{direct, writes};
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
    /// Each node goes as far as it can. Failures are left in the pipelines, for the caller.
    BestEffort,
}

impl Session {
    /// Sends each pipeline's calls to its node, and returns when all are answered or have failed.
    pub(crate) fn exchange(
        &mut self,
        pipelines: &mut [Pipeline<'_>],
        purpose: Purpose,
        deadline: &Deadline,
    ) -> Result<()> {
        for pipeline in &mut *pipelines {
            let idle = pipeline.endpoint.node_id.and_then(|node| self.connections.remove(&node));
            // A write into a connection that is known to be closed would have an unknown outcome.
            pipeline.connection = idle.filter(|idle| purpose != Purpose::Write || idle.is_open());
        }
        let result = drive(pipelines, purpose, &self.credentials, deadline);
        if !pipelines.iter().flat_map(|pipeline| &pipeline.calls).all(|call| call.class().is_inert)
        {
            writes::count();
        }
        let has_dialled = pipelines.iter().any(|pipeline| pipeline.reached.is_some());
        for pipeline in pipelines {
            let connection = pipeline.take_idle_connection();
            self.has_strays |= pipeline.resent || connection.is_none();
            self.connections.extend(pipeline.peer().node_id.zip(connection));
        }
        if has_dialled {
            // Connections to servers that have left would otherwise pile up.
            self.connections.retain(|_, connection| connection.is_open());
        }
        result
    }

    /// One call to one node.
    pub(crate) fn call(
        &mut self,
        node: &Endpoint,
        call: Call<'_>,
        purpose: Purpose,
        deadline: &Deadline,
    ) -> Result<Response> {
        let mut pipeline = Pipeline::new(node, vec![call]);
        self.exchange(std::slice::from_mut(&mut pipeline), purpose, deadline)?;
        pipeline.into_response()
    }
}

/// The calls for one node, which are sent without waiting for answers and answered in order.
pub(crate) struct Pipeline<'a> {
    endpoint: &'a Endpoint,
    connection: Option<Connection>,
    calls: Vec<Call<'a>>,
    /// The node that a new connection led to.
    reached: Option<Endpoint>,
    failure: Option<Error>,
    /// Whether a broken connection may still deliver a copy of some call.
    resent: bool,
    /// A call was for another node. Later ones must wait until that node has it.
    has_moved: bool,
    progress: Progress,
    backoff: Backoff,
    last_progress: Instant,
}

impl<'a> Pipeline<'a> {
    pub(crate) fn new(endpoint: &'a Endpoint, calls: Vec<Call<'a>>) -> Self {
        Self {
            endpoint,
            connection: None,
            calls,
            reached: None,
            failure: None,
            resent: false,
            has_moved: false,
            progress: Progress::default(),
            backoff: Backoff::default(),
            last_progress: Instant::now(),
        }
    }

    /// The node at the other end, which an endpoint with several addresses leaves open.
    pub(crate) fn peer(&self) -> &Endpoint {
        self.reached.as_ref().unwrap_or(self.endpoint)
    }

    /// The reply to the last call, once an exchange has ended without an error of its own.
    pub(crate) fn into_response(self) -> Result<Response> {
        match self.error() {
            Some(error) => Err(error),
            None => Ok(self.into_responses().next_back().flatten().expect("it was answered")),
        }
    }

    /// For each call, its reply if the node carried it out.
    pub(crate) fn into_responses(self) -> impl DoubleEndedIterator<Item = Option<Response>> {
        self.calls.into_iter().map(Call::into_response)
    }

    /// Why the node could not be reached, or else its first refusal.
    pub(crate) fn error(&self) -> Option<Error> {
        if self.failure.is_some() {
            return self.failure.clone();
        }
        let refusal = self.required().find_map(|call| match &call.answer {
            Some(Answer::Refusal(refusal)) => Some(Error::from(refusal.clone())),
            _ => None,
        })?;
        // Every server would say the same of bad input, so only their own troubles name them.
        Some(match refusal.kind() {
            ErrorKind::InvalidInput | ErrorKind::NotFound | ErrorKind::WorkerLost => refusal,
            _ => refusal.blaming(self.endpoint.role).within(&self.endpoint.name),
        })
    }

    /// Whether every call was either carried out, or refused because a table has changed.
    pub(crate) fn is_done_or_stale(&self) -> bool {
        self.required().all(|call| match call.refusal() {
            Some(reason) => reason == Reason::Stale,
            None => call.answer.is_some(),
        })
    }

    /// Whether the node may have applied any of the calls.
    pub(crate) fn may_have_written(&self) -> bool {
        self.required().any(|call| match call.refusal() {
            Some(Reason::InvalidInput | Reason::NotFound | Reason::Unauthorized) => false,
            Some(Reason::Internal | Reason::OutcomeUnknown | Reason::Moved) => true,
            Some(_) => self.resent,
            None => call.first_sent.is_some(),
        })
    }

    fn required(&self) -> impl Iterator<Item = &Call<'a>> {
        self.calls.iter().filter(|call| !call.is_optional)
    }

    /// The connection, if it is fit for other calls.
    fn take_idle_connection(&mut self) -> Option<Connection> {
        let connection = self.connection.take()?;
        let is_answered = self.progress.answered == self.calls.len() && !self.has_moved;
        (is_answered && connection.is_drained(&self.calls, &self.progress)).then_some(connection)
    }

    fn is_active(&self) -> bool {
        self.failure.is_none() && !self.has_moved && self.progress.answered < self.calls.len()
    }

    fn connect(&mut self, credentials: &Credentials, deadline: &Deadline) -> Result<()> {
        if self.connection.is_none() {
            let (connection, peer) = dial(self.endpoint, credentials, deadline, &mut self.backoff)?;
            self.connection = Some(connection);
            self.reached = Some(peer);
            self.last_progress = Instant::now();
        }
        Ok(())
    }

    /// Moves what can be moved without waiting, on a new connection if need be.
    fn advance(
        &mut self,
        mut readable: bool,
        purpose: Purpose,
        credentials: &Credentials,
        deadline: &Deadline,
    ) -> Result<()> {
        loop {
            self.connect(credentials, deadline)?;
            let sent = self.calls.get(self.progress.answered).and_then(|call| call.first_sent);
            if self.resent && sent.is_some_and(|sent| sent.elapsed() > RESEND_WINDOW) {
                return Err(self.endpoint.unavailable("the request is too old to be sent again"));
            }
            let moved = match self.in_process(credentials) {
                Some(server) => self.call_directly(server, purpose, deadline),
                None => self.transfer(readable, deadline),
            };
            let Err(failure) = moved else { return Ok(()) };
            self.connection = None;
            self.resent = true;
            self.progress.rewind();
            readable = false;
            if !self.is_active() {
                return Ok(());
            }
            self.backoff.wait_after(failure, self.endpoint, deadline)?;
        }
    }

    /// The node, if it is in this process. The connection to it has proved the token.
    fn in_process<'c>(&self, credentials: &'c Credentials) -> Option<&'c dyn InProcess> {
        let server = credentials.in_process.as_deref()?;
        let is_it = self.peer().node_id.is_some_and(|node_id| server.is_node(node_id));
        (is_it && self.calls.iter().all(direct::suits)).then_some(server)
    }

    fn call_directly(
        &mut self,
        server: &dyn InProcess,
        purpose: Purpose,
        deadline: &Deadline,
    ) -> Result<(), Failure> {
        while self.is_active() {
            if purpose != Purpose::Write {
                deadline.check_interrupt().map_err(Failure::Final)?;
            }
            let next = self.progress.answered;
            direct::carry_out(server, &mut self.calls[next], deadline)?;
            self.progress.skip();
            self.note_answers(next, deadline);
        }
        Ok(())
    }

    fn note_answers(&mut self, first: usize, deadline: &Deadline) {
        for call in &self.calls[first..self.progress.answered] {
            // Only an answer resets it, or connections that always break would never end.
            self.backoff = Backoff::default();
            self.has_moved |= !call.is_optional && call.refusal() == Some(Reason::Moved);
            if call.refusal().is_none() {
                deadline.note_progress();
            }
        }
    }

    fn transfer(&mut self, readable: bool, deadline: &Deadline) -> Result<(), Failure> {
        let connection = self.connection.as_mut().expect("connected");
        if readable {
            let before = self.progress.answered;
            let received = connection.receive(&mut self.calls, &mut self.progress);
            self.note_answers(before, deadline);
            received?;
        } else if connection.should_share(&self.calls) {
            share_memory(connection, self.endpoint, deadline)?;
        }
        let connection = self.connection.as_mut().expect("connected");
        connection.send(&mut self.calls, &mut self.progress).map_err(Failure::Cut)?;
        self.last_progress = Instant::now();
        Ok(())
    }

    /// Fails if the node has been silent for too long, or has been replaced.
    fn check_silence(&mut self, deadline: &Deadline) -> Result<()> {
        let silence = self.last_progress.elapsed();
        if silence >= deadline.time_left() {
            return self.backoff.wait_after(Failure::Silent, self.endpoint, deadline);
        }
        if silence > deadline.suspect_after && deadline.is_replaced(self.endpoint.role, false) {
            return Err(self.endpoint.replaced());
        }
        Ok(())
    }

    /// Keeps a failure to this pipeline, unless it ends them all.
    fn record(&mut self, result: Result<()>, purpose: Purpose) -> Result<()> {
        let Err(error) = result else { return Ok(()) };
        self.failure = Some(error.clone());
        if purpose == Purpose::Read || error.kind() == ErrorKind::Interrupted {
            Err(error)
        } else {
            Ok(())
        }
    }
}

/// The event loop of one exchange.
fn drive(
    pipelines: &mut [Pipeline<'_>],
    purpose: Purpose,
    credentials: &Credentials,
    deadline: &Deadline,
) -> Result<()> {
    if purpose == Purpose::Write {
        pipelines.iter_mut().try_for_each(|pipeline| pipeline.connect(credentials, deadline))?;
    }
    for pipeline in &mut *pipelines {
        let result = pipeline.advance(false, purpose, credentials, deadline);
        pipeline.record(result, purpose)?;
    }
    loop {
        let mut active: Vec<_> =
            pipelines.iter_mut().filter(|pipeline| pipeline.is_active()).collect();
        let Some(latest) = active.iter().map(|pipeline| pipeline.last_progress).max() else {
            break;
        };
        if purpose != Purpose::Write || latest.elapsed() >= STUCK {
            deadline.check_interrupt()?;
        }
        let ready = wait(&active, deadline.tick);
        for (pipeline, is_ready) in active.iter_mut().zip(ready) {
            let result = if is_ready {
                pipeline.advance(true, purpose, credentials, deadline)
            } else {
                pipeline.check_silence(deadline)
            };
            pipeline.record(result, purpose)?;
        }
    }
    let Some(error) = pipelines.iter().find_map(Pipeline::error) else { return Ok(()) };
    match purpose {
        Purpose::BestEffort => Ok(()),
        Purpose::Write if pipelines.iter().any(Pipeline::may_have_written) => Err(error.in_doubt()),
        Purpose::Read | Purpose::Write => Err(error),
    }
}

/// Waits for at most `tick`, and returns which of the pipelines can go on.
fn wait(active: &[&mut Pipeline<'_>], tick: Duration) -> Vec<bool> {
    let sockets = active.iter().map(|pipeline| {
        let connection = pipeline.connection.as_ref().expect("an active pipeline is connected");
        connection.interest(&pipeline.calls, &pipeline.progress)
    });
    let mut sockets: Vec<_> = sockets.collect();
    poll(&mut sockets, tick);
    sockets.iter().map(|socket| !socket.revents().is_empty()).collect()
}
