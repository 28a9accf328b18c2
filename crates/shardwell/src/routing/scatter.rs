//! Split, send, retry: every call that goes to the servers by slot goes through here.
//!
//! A feature says how its work is [`Split`]. [`Scatter`] sends the pieces, hands back the replies,
//! and has what is left split again whenever a newer map could help.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use shardwell_model::SlotSet;
use shardwell_model::limits::RESEND_WINDOW;
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::request;

use super::client::Client;
use super::topology::Topology;
use crate::error::{Reroute, Role};
use crate::transport::{Call, Deadline, Pipeline, Purpose, Response, Session, Stopwatch};
use crate::{Error, ErrorKind, Result};

/// The longest pause before a call that found its slots on the move is tried again.
const LONGEST_PAUSE: Duration = Duration::from_millis(20);

/// A call for one server, by its position in the topology.
pub(crate) struct Request<'a, Tag> {
    pub(crate) server: usize,
    pub(crate) tag: Tag,
    pub(crate) call: Call<'a>,
}

/// Work that can be divided among the servers under any map, and that knows what is left of it.
pub(crate) trait Split {
    /// Tells `accept` which request a reply is for.
    type Tag;

    /// The requests for what is left. Each server gets its own in this order.
    fn split(&mut self, topology: &Topology) -> Result<Vec<Request<'_, Self::Tag>>>;

    /// Takes the reply to a request that was carried out, even if others of its round failed.
    fn accept(
        &mut self,
        topology: &Topology,
        server: usize,
        tag: Self::Tag,
        response: Response,
    ) -> Result<()>;

    /// Whether another round is needed after one that succeeded, as it is for paged replies.
    fn has_more(&self) -> bool {
        false
    }
}

/// Carries out work on one session.
pub(crate) struct Scatter<'a> {
    client: &'a Client,
    session: &'a mut Session,
    purpose: Purpose,
    /// Some server may have applied some of the work.
    pub(crate) may_have_written: bool,
    /// The last round failed only because a table has changed.
    pub(crate) is_stale: bool,
}

impl<'a> Scatter<'a> {
    pub(crate) fn new(client: &'a Client, session: &'a mut Session, purpose: Purpose) -> Self {
        Self { client, session, purpose, may_have_written: false, is_stale: false }
    }

    /// Returns once all of `work` is done, or no newer map can help.
    pub(crate) fn run(&mut self, work: &mut impl Split, deadline: &Deadline) -> Result<()> {
        let result = self.client.attempt(Retry::Resumes, deadline, |topology, deadline| {
            self.round(work, topology, deadline)?;
            while work.has_more() {
                self.round(work, topology, deadline)?;
            }
            Ok(())
        });
        result.map_err(|error| self.qualify(error))
    }

    /// Marks the error of a write that may have been applied in part.
    pub(crate) fn qualify(&self, error: Error) -> Error {
        if self.purpose == Purpose::Write && self.may_have_written {
            error.in_doubt()
        } else {
            error
        }
    }

    fn round(
        &mut self,
        work: &mut impl Split,
        topology: &Topology,
        deadline: &Deadline,
    ) -> Result<()> {
        let version = self.client.state_version();
        let mut by_server = BTreeMap::<usize, (Vec<_>, Vec<_>)>::new();
        for Request { server, tag, call } in work.split(topology)? {
            let (tags, calls) = by_server.entry(server).or_default();
            tags.push((server, tag));
            calls.push(call.at_version(version));
        }
        let mut all_tags = Vec::new();
        let mut pipelines = Vec::new();
        for (server, (tags, calls)) in by_server {
            all_tags.extend(tags);
            pipelines.push(Pipeline::new(&topology.servers[server], calls));
        }

        let result = self.session.exchange(&mut pipelines, self.purpose, deadline);
        let error = result.err().or_else(|| pipelines.iter().find_map(Pipeline::error));
        self.may_have_written |= pipelines.iter().any(Pipeline::may_have_written);
        self.is_stale = error.is_some() && pipelines.iter().all(Pipeline::is_done_or_stale);

        // Collecting ends the calls' borrow of `work`.
        let responses: Vec<_> = pipelines.into_iter().flat_map(Pipeline::into_responses).collect();
        for ((server, tag), response) in all_tags.into_iter().zip(responses) {
            if let Some(response) = response {
                work.accept(topology, server, tag, response)?;
            }
        }
        error.map_or(Ok(()), Err)
    }
}

/// What the next attempt does with the requests that the last one got done.
#[derive(Clone, Copy, PartialEq)]
enum Retry {
    /// It leaves them out, so each was progress.
    Resumes,
    /// It makes them again, so that they succeed again shows nothing.
    StartsOver,
}

impl Client {
    /// Carries out `work` on an idle session.
    pub(crate) fn scatter(
        &self,
        work: &mut impl Split,
        purpose: Purpose,
        deadline: &Deadline,
    ) -> Result<()> {
        self.with_session(|session| Scatter::new(self, session, purpose).run(work, deadline))
    }

    /// Asks about each of `slots` once, wherever it is. Returns the answers with their nodes' ids.
    pub(crate) fn ask_slots(
        &self,
        slots: SlotSet,
        call: impl Fn(Vec<u8>) -> request::Call,
        purpose: Purpose,
        deadline: &Deadline,
    ) -> Result<Vec<(Option<u64>, Answer)>> {
        let mut work = BySlots { left: slots, call, answers: Vec::new() };
        self.scatter(&mut work, purpose, deadline)?;
        Ok(work.answers)
    }

    /// Makes an `attempt` under the newest map, and again for as long as a newer one could help.
    pub(crate) fn retry<T>(
        &self,
        deadline: &Deadline,
        attempt: impl FnMut(&Topology, &Deadline) -> Result<T>,
    ) -> Result<T> {
        self.attempt(Retry::StartsOver, deadline, attempt)
    }

    /// All attempts share one timeout, which begins again only when the call gets further, or
    /// another node has taken over from the one that failed it.
    fn attempt<T>(
        &self,
        retry: Retry,
        deadline: &Deadline,
        mut attempt: impl FnMut(&Topology, &Deadline) -> Result<T>,
    ) -> Result<T> {
        let mut topology = self.topology()?;
        let began = Stopwatch::start();
        let mut stalled_since: Option<Instant> = None;
        let mut is_in_doubt = false;
        loop {
            let start = Instant::now();
            let spent = stalled_since.map_or(Duration::ZERO, |since| start - since);
            let watched = deadline.for_attempt(self.router.detector(&topology), spent);
            let mut error = match attempt(&topology, &watched) {
                Ok(done) => return Ok(done),
                Err(error) => error,
            };
            deadline.resume_after(&watched);
            is_in_doubt |= error.kind() == ErrorKind::OutcomeUnknown;
            if retry == Retry::Resumes || stalled_since.is_none() {
                stalled_since = watched.last_progress().or(stalled_since);
            }
            let stalled = stalled_since.get_or_insert(start).elapsed();
            let reroute = error.reroute.take();
            let (may_recover, suspect) = match reroute {
                None => (false, None),
                Some(Reroute::Silent(role)) => (false, Some(role)),
                Some(Reroute::Absent(role)) => (self.router.probe(Some(role), true), Some(role)),
                Some(Reroute::Moved(_)) => {
                    self.router.probe(None, false);
                    (true, None)
                }
            };
            let newer = self.topology()?;
            let has_changed = newer.state.map_version() != topology.state.map_version()
                || newer.state.term != topology.state.term;
            let role = reroute.and_then(Reroute::role);
            let has_passed = role.is_some_and(|role| topology.has_passed(role, &newer));
            let may_return =
                matches!(reroute, Some(Reroute::Absent(role)) if newer.may_return(role));
            let is_irreplaceable =
                !has_passed && suspect.is_some_and(|role| !newer.has_successor(role));
            let is_hopeless = !may_return && (!may_recover || is_irreplaceable);
            let is_late = !has_passed && stalled >= deadline.timeout;
            // The servers may have forgotten the session, and would apply a resend again.
            let is_too_old = is_in_doubt && began.elapsed() > RESEND_WINDOW;
            if is_hopeless || is_late || is_too_old {
                if let Some(Role::Server { node_id }) = suspect
                    && let Some(loss) = newer.state.describe_loss(node_id)
                {
                    error = error.and(loss);
                }
                if is_in_doubt && error.kind() == ErrorKind::Unavailable {
                    error = error.in_doubt();
                }
                return Err(error);
            }
            if has_passed {
                stalled_since = None;
            }
            if has_changed {
                deadline.check_interrupt()?;
            } else {
                deadline.pause((stalled / 2).clamp(LONGEST_PAUSE / 20, LONGEST_PAUSE))?;
            }
            topology = newer;
        }
    }
}

/// A request that names slots, and no ids.
struct BySlots<F> {
    left: SlotSet,
    call: F,
    answers: Vec<(Option<u64>, Answer)>,
}

impl<F: Fn(Vec<u8>) -> request::Call> Split for BySlots<F> {
    type Tag = SlotSet;

    fn split(&mut self, topology: &Topology) -> Result<Vec<Request<'_, SlotSet>>> {
        let request = |(server, slots): (usize, SlotSet)| Request {
            server,
            tag: slots,
            call: Call::new((self.call)(slots.to_bytes())),
        };
        Ok(topology.split(self.left).map(request).collect())
    }

    fn accept(
        &mut self,
        topology: &Topology,
        server: usize,
        slots: SlotSet,
        response: Response,
    ) -> Result<()> {
        self.left = self.left.difference(&slots);
        self.answers.push((topology.servers[server].node_id, response.answer));
        Ok(())
    }
}
