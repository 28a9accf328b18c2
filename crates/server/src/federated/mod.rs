//! A coordinator's federations, and what their drivers ask of them.

mod arrays;
mod driving;
mod enrolment;
mod federation;
mod opening;
mod participant;
mod register;
mod spool;
mod store;

use std::collections::{HashMap, VecDeque};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use prost::Message;
use shardwell_checkpoint::Access;
use shardwell_memory::{Budget, Buffer};
use shardwell_model::limits::MAX_FEDERATIONS;
use shardwell_model::{Error, ErrorKind};
use shardwell_wire::federated::command::Action;
use shardwell_wire::federated::response::Body;
use shardwell_wire::federated::{self as messages, Command, Response, RoundEvent, Settings, Usage};
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::request::Call;
use shardwell_wire::transport::handshake::Listener;
use shardwell_wire::transport::participant::tag_of;

use self::arrays::Staged;
use self::federation::Federation;
pub(crate) use self::participant::Participant;
use self::register::Register;
use crate::coordinator::{Coordinator, Leadership};
use crate::lifecycle::Lifecycle;
use crate::sync::{blocking, lock};
use crate::transport::reply::{DONE, Outcome, copy};

/// What federations use of their node.
pub(crate) struct Host {
    pub(crate) leadership: Arc<Leadership>,
    pub(crate) lifecycle: Arc<Lifecycle>,
    /// The memory budget, shared by tables and federations.
    pub(crate) budget: Budget,
    pub(crate) access: Access,
    /// Where a fixed coordinator with a data folder keeps the federations that slot 0 does not.
    pub(crate) folder: Option<PathBuf>,
    /// The cluster's, from which the participants' are derived.
    pub(crate) token: Option<String>,
    pub(crate) idle_timeout: Duration,
    /// Counts the uploads that are under way, among the node's requests.
    pub(crate) in_flight: Arc<AtomicUsize>,
}

pub(crate) struct Federations {
    host: Host,
    /// By the tags of their names.
    open: Mutex<HashMap<u64, Arc<Federation>>>,
    /// The latest that were closed, which no handle may resume by itself.
    closed: Mutex<VecDeque<u64>>,
    /// Those that were open before this term, and are not yet again.
    stalled: Mutex<HashMap<u64, Settings>>,
    /// First models that are on their way, by their ids. It is held while a federation opens.
    first_models: Mutex<HashMap<u64, Staged>>,
    /// The last term in which those that were open have been opened again.
    resumed_term: AtomicU64,
}

impl Federations {
    pub(crate) fn new(host: Host) -> Self {
        Self {
            host,
            open: Mutex::default(),
            closed: Mutex::default(),
            stalled: Mutex::default(),
            first_models: Mutex::default(),
            resumed_term: AtomicU64::default(),
        }
    }

    /// One with a checkpoint must not depend on a lone copy of slot 0: a driver can resume it without.
    fn register(&self, coordinator: &Coordinator, settings: &Settings) -> Option<Register> {
        let has_replicas = coordinator.cluster.published().state.replicas > 1;
        let may_move =
            self.host.leadership.store.is_shared() || self.host.folder.is_some() && has_replicas;
        if may_move && (has_replicas || settings.checkpoint.is_none()) {
            return Some(Register::Replicated(coordinator.files.clone()));
        }
        self.host.folder.clone().map(Register::Folder)
    }

    fn find(&self, name: &str) -> Option<Arc<Federation>> {
        lock(&self.open).get(&tag_of(name)).filter(|it| it.settings().name == name).cloned()
    }

    pub(crate) fn list(&self) -> Vec<Usage> {
        let mut all = Vec::from_iter(
            lock(&self.open).values().map(|it| it.with(|live, _| live.machine.usage())),
        );
        all.sort_by(|left, right| left.name.cmp(&right.name));
        all
    }

    /// A driver or a client tries its other addresses after this error.
    fn coordinator(&self) -> Result<Arc<Coordinator>, Error> {
        let coordinator =
            self.host.leadership.coordinator().map_err(|error| Error::moved(error.message))?;
        if coordinator.cluster.published().state.term > self.resumed_term.load(Ordering::SeqCst) {
            return Err(Error::moved("the coordinator has yet to read its federations back"));
        }
        Ok(coordinator)
    }

    /// Ends the handshake of one who says that it is a federation's client.
    pub(crate) fn admit(
        &self,
        listener: Listener,
        claim: messages::Participant,
        proof: Call,
        node_id: u64,
    ) -> Result<(Participant, Answer), Error> {
        self.coordinator()?;
        let federation = lock(&self.open).get(&claim.federation).cloned();
        let federation =
            federation.ok_or_else(|| Error::moved("the token's federation is not open there"))?;
        let enrolled = federation.with(|live, _| live.participants.get(&claim.client).cloned());
        let verifiers = enrolled.as_ref().map_or(&[][..], |enrolled| &enrolled.verifiers);
        let welcome = listener.handle_participant_proof(proof, verifiers, node_id)?;
        Ok((Participant { federation, enrolled: enrolled.expect("it has a verifier") }, welcome))
    }

    pub(crate) async fn answer(self: &Arc<Self>, command: Command, payload: Buffer<u8>) -> Outcome {
        let coordinator = self.coordinator()?;
        let name = command.name;
        let find = || {
            let missing =
                || Error::new(ErrorKind::NotFound, format!("there is no federation {name:?}"));
            self.find(&name).ok_or_else(missing)
        };
        let within = |error: Error| error.within(format_args!("federation {name:?}"));
        let body = match command
            .action
            .ok_or_else(|| Error::invalid("the action is of no known kind"))?
        {
            Action::Open(open) => {
                if open.settings.is_some() || self.find(&name).is_none() {
                    let (all, name) = (self.clone(), name.clone());
                    let is_whole = blocking(move || {
                        all.resume_stalled(&coordinator, &name, open.settings.as_ref())?;
                        Ok(open.settings.is_none() || all.open(&coordinator, open, &payload)?)
                    });
                    if !is_whole.await.map_err(within)? {
                        return Ok((DONE, Buffer::default()));
                    }
                }
                Some(Body::Opened(find()?.with(|live, _| messages::response::Opened {
                    settings: Some((**live.machine.settings()).clone()),
                    completed: live.machine.completed(),
                    versions: Some(live.versions()),
                    spending: live.machine.spending(),
                })))
            }
            Action::Enroll(client) => {
                let federation = find()?;
                let token = self.host.token.clone();
                Some(Body::Token(
                    blocking(move || federation.enroll(&client, token.as_deref()))
                        .await
                        .map_err(within)?,
                ))
            }
            Action::Revoke(revoke) => {
                let federation = find()?;
                blocking(move || federation.revoke(&revoke.client, revoke.id))
                    .await
                    .map(|()| None)
                    .map_err(within)?
            }
            Action::Fetch(fetch) => match find()?.fetch(fetch).await? {
                Some(block) => return Ok((DONE, block)),
                None => return Err(Error::new(ErrorKind::NotFound, "its round was begun anew")),
            },
            Action::Put(put) => find()?.put(put, payload).await.map(|()| None).map_err(within)?,
            Action::Drive(drive) => {
                let event = find()?.drive(drive, &payload).await.map_err(within)?;
                return Ok((DONE, copy(&RoundEvent { event }.encode_to_vec())?));
            }
            Action::Close(drive) => {
                let federation = find()?;
                let closed = federation.wait(drive.wait_millis, |live, now| {
                    live.machine.handle_close(now).then_some(())
                });
                let closed = closed.await;
                if closed.is_some() {
                    let register = self.register(&coordinator, &federation.settings());
                    let name = name.clone();
                    let remove = move || register.map_or(Ok(()), |it| it.remove(&name));
                    blocking(remove).await.map_err(within)?;
                }
                closed.map(|()| {
                    let mut closed = lock(&self.closed);
                    closed.push_front(tag_of(&name));
                    closed.truncate(16 * MAX_FEDERATIONS);
                    drop(closed);
                    lock(&self.open).retain(|_, it| !Arc::ptr_eq(it, &federation));
                    federation.is_gone.send_replace(true);
                    Body::Finish(true)
                })
            }
        };
        Ok((Answer::Response(Response { body }), Buffer::default()))
    }
}
