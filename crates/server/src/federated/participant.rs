//! The connections of a federation's clients. Nothing here leads to the rest of the node.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use serde_json::{Map, Value};
use shardwell_federated::{Admission, Instruction, Rounds};
use shardwell_model::limits::{MAX_CLIENT_CONNECTIONS, MAX_REPORT_BYTES, UPLOAD_BLOCK_BYTES};
use shardwell_model::{Error, ErrorKind};
use shardwell_wire::federated::ask::Aim;
use shardwell_wire::federated::participant_call::Action;
use shardwell_wire::federated::response::Body;
use shardwell_wire::federated::{
    Ask, Enrolment, ParticipantCall, Response, Settings, Task, Upload,
};
use shardwell_wire::messages::Request;
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::request::Call;
use shardwell_wire::transport::frame::Lengths;
use tokio::sync::{Mutex, watch};
use tokio::time::{Instant, timeout, timeout_at};

use super::federation::{Federation, Snapshot};
use super::spool::{Spool, discard};
use super::{Federations, Host};
use crate::sync::{Counted, blocking};
use crate::transport::framed::Framed;
use crate::transport::reply::{DONE, Disconnect, send};

const MOST: Lengths =
    Lengths { header_bytes: 8 * MAX_REPORT_BYTES, payload_bytes: UPLOAD_BLOCK_BYTES };

/// An update that has not all come. It outlives the connection that began it.
pub(super) struct Partial {
    id: u64,
    ticket: u64,
    received: usize,
    pub(super) spool: Spool,
}

/// One enrolled client.
pub(super) struct Enrolled {
    name: String,
    pub(super) verifiers: Vec<Vec<u8>>,
    /// Counts its connections.
    connections: watch::Sender<u64>,
    open: Arc<AtomicUsize>,
    /// Signalled at each block, so that a connection which a NAT has dropped lets go of the update.
    uploading: watch::Sender<()>,
    partial: Arc<Mutex<Option<Partial>>>,
}

impl Enrolled {
    pub(super) fn new(name: &str, enrolment: &Enrolment) -> Arc<Self> {
        let (connections, open, uploading, partial) = Default::default();
        Self {
            name: name.into(),
            verifiers: enrolment.verifiers.clone(),
            connections,
            open,
            uploading,
            partial,
        }
        .into()
    }

    /// Ends its connections.
    pub(super) fn disconnect(&self) {
        self.connections.send_replace(u64::MAX);
    }

    pub(super) fn sweep(&self, machine: &Rounds) {
        if let Ok(mut partial) = self.partial.try_lock() {
            partial.take_if(|it| !machine.has_task(&self.name, it.ticket));
        }
    }
}

/// Keeps a task's model while it is sent, but not beyond the deadline, however slow the reader.
struct Pin {
    snapshot: Arc<Snapshot>,
    until: Instant,
}

pub(crate) struct Participant {
    pub(super) federation: Arc<Federation>,
    pub(super) enrolled: Arc<Enrolled>,
}

impl Participant {
    pub(crate) async fn serve(
        &self,
        stream: &mut Framed,
        all: &Federations,
    ) -> Result<(), Disconnect> {
        let host = &all.host;
        let mut connections = self.enrolled.connections.subscribe();
        let mut is_gone = self.federation.is_gone.subscribe();
        let mut number = 0;
        self.enrolled.connections.send_modify(|connections| {
            (number, *connections) = (*connections, connections.saturating_add(1))
        });
        let serve = async {
            let mut pinned = None::<Pin>;
            let _open = Counted::new(&self.enrolled.open);
            while !host.lifecycle.closing.load(Relaxed) {
                let until =
                    pinned.as_ref().map_or(Instant::now() + host.idle_timeout, |it| it.until);
                if !timeout_at(until, stream.has_more()).await.unwrap_or(Ok(false))? {
                    break;
                }
                self.serve_one(stream, host, &mut pinned).await?;
            }
            Ok(())
        };
        let ended = tokio::select! {
            biased;
            _ = connections.wait_for(|&connections| connections >= number.saturating_add(MAX_CLIENT_CONNECTIONS + 1)) => Ok(()),
            _ = is_gone.wait_for(|&is_gone| is_gone) => Ok(()),
            ended = serve => ended,
        };
        self.federation.with(|live, now| {
            if self.enrolled.open.load(Relaxed) == 0 {
                live.machine.handle_disconnect(&self.enrolled.name, now);
            }
        });
        ended
    }

    async fn serve_one(
        &self,
        stream: &mut Framed,
        host: &Host,
        pinned: &mut Option<Pin>,
    ) -> Result<(), Disconnect> {
        let (request, bytes) = stream.read_header::<Request>(MOST).await?;
        let held = pinned.take().filter(|it| Instant::now() < it.until);
        let body = match request.call {
            Some(Call::ParticipantCall(ParticipantCall {
                action: Some(Action::Upload(upload)),
            })) => {
                let _busy = Counted::new(&host.in_flight);
                let mut others = {
                    self.enrolled.uploading.send_replace(());
                    self.enrolled.uploading.subscribe()
                };
                tokio::select! {
                    received = self.receive(stream, upload, bytes) => received?.map(Some),
                    _ = others.changed() => return Err(std::io::Error::other("it went on elsewhere").into()),
                }
            }
            Some(Call::ParticipantCall(ParticipantCall { action: Some(Action::Ask(ask)) }))
                if bytes == 0 =>
            {
                self.ask(ask, pinned).await
            }
            Some(Call::ParticipantCall(ParticipantCall { action: Some(Action::Fetch(fetch)) }))
                if bytes == 0 =>
            {
                let settings = self.federation.settings();
                let Pin { snapshot, until } = held.unwrap_or_else(|| Pin {
                    snapshot: self.federation.with(|live, _| live.snapshot.clone()),
                    until: Instant::now() + settings.round_deadline(),
                });
                match snapshot.read(&fetch) {
                    Ok(block) => {
                        let is_last =
                            fetch.offset as usize + block.len() == 4 * settings.layout().words();
                        *pinned = (!is_last).then(|| Pin { snapshot: snapshot.clone(), until });
                        let sent = timeout_at(until, send(stream, DONE, block)).await;
                        return Ok(sent.map_err(std::io::Error::from)??);
                    }
                    Err(error) => Err(error),
                }
            }
            _ => {
                let why =
                    "a client's token only fetches its federation's model and submits updates";
                return Err(Error::new(ErrorKind::Unauthorized, why).into());
            }
        };
        let answer = body.map_or_else(
            |error| Answer::Refusal(error.into()),
            |body| Answer::Response(Response { body }),
        );
        Ok(send(stream, answer, &[]).await?)
    }

    async fn ask(&self, ask: Ask, pinned: &mut Option<Pin>) -> Result<Option<Body>, Error> {
        let name = &self.enrolled.name;
        let settings = self.federation.settings();
        if ![name, &settings.name].contains(&&ask.name) {
            let why = format!(
                "the token is for {name:?} in federation {:?}, not for {:?}",
                settings.name, ask.name
            );
            return Err(Error::new(ErrorKind::Unauthorized, why));
        }
        let values = serde_json::from_str::<Map<String, Value>>(&ask.report);
        if ask.report.len() > MAX_REPORT_BYTES
            || !values.is_ok_and(|it| it.values().all(|it| it.is_number() || it.is_string()))
        {
            return Err(Error::invalid(format!(
                "a report is at most {MAX_REPORT_BYTES} bytes of numbers and strings"
            )));
        }
        self.federation.with(|live, now| live.machine.handle_ask(name, &ask, now));
        if ask.aim() != Aim::Work {
            return Ok(None);
        }
        let told = self.federation.wait(ask.wait_millis, |live, _| {
            Some((
                live.machine.poll_instruction(name)?,
                live.snapshot.clone(),
                live.machine.settings().clone(),
            ))
        });
        Ok(match told.await {
            Some((Instruction::Join { ticket, round, config }, snapshot, settings)) => {
                *pinned = Some(Pin { snapshot, until: Instant::now() + settings.round_deadline() });
                let settings = Some(Settings { checkpoint: None, ..(*settings).clone() });
                Some(Body::Task(Task { ticket, round, settings, config }))
            }
            Some((Instruction::Finish, ..)) => Some(Body::Finish(true)),
            _ => None,
        })
    }

    /// Takes a block of an update. The outer error is the connection's.
    async fn receive(
        &self,
        stream: &mut Framed,
        upload: Upload,
        bytes: usize,
    ) -> std::io::Result<Result<Body, Error>> {
        let mut partial = self.enrolled.partial.clone().lock_owned().await;
        let total = self.federation.spools.bytes;
        let place = upload.offset as usize..(upload.offset as usize).saturating_add(bytes);
        let verdict = match self.prepare(&mut partial, &upload, place.end).await {
            Ok(Admission::Now | Admission::Later) => None,
            Ok(admission) => Some(Ok(Body::Counted(admission == Admission::Counted))),
            Err(error) => Some(Err(error)),
        };
        let received = partial.as_ref().filter(|it| it.id == upload.id).map_or(0, |it| it.received);
        let Some(growing) = partial
            .as_mut()
            .filter(|it| verdict.is_none() && it.id == upload.id && received == place.start)
        else {
            discard(stream, bytes).await?;
            return Ok(verdict.unwrap_or(Ok(Body::Received(received as u64))));
        };
        if let Err(error) = growing.spool.receive(stream, place.clone()).await? {
            return Ok(Err(error));
        }
        growing.received = place.end;
        if place.end < total {
            return Ok(Ok(Body::Received(place.end as u64)));
        }
        let federation = self.federation.clone();
        let name = self.enrolled.name.clone();
        let millis = upload.wait_millis;
        let queueing = federation.accumulator.clone().lock_owned();
        let asked = upload.clone();
        let Ok(mut accumulator) = timeout(Duration::from_millis(millis.into()), queueing).await
        else {
            return Ok(Ok(Body::Received(total as u64)));
        };
        Ok(
            match blocking(move || federation.fold(&mut accumulator, &name, &upload, &mut partial))
                .await
            {
                Ok(Admission::Later) => {
                    let is_due = |machine: &mut Rounds| {
                        machine.admit(&self.enrolled.name, &asked) != Ok(Admission::Later)
                    };
                    self.federation
                        .wait(millis, |live, _| is_due(&mut live.machine).then_some(()))
                        .await;
                    Ok(Body::Received(total as u64))
                }
                folded => folded.map(|admission| Body::Counted(admission != Admission::Superseded)),
            },
        )
    }

    /// Finds room for an update at its first block.
    async fn prepare(
        &self,
        partial: &mut Option<Partial>,
        upload: &Upload,
        end: usize,
    ) -> Result<Admission, Error> {
        let name = &self.enrolled.name;
        let spools = &self.federation.spools;
        let admission = self.federation.with(|live, _| match end > spools.bytes {
            true => Err(live.machine.handle_flaw(name, upload, "it is larger than the model")),
            false => live.machine.admit(name, upload),
        })?;
        let is_new = upload.offset == 0
            && partial.as_ref().is_none_or(|it| (it.id, it.ticket) != (upload.id, upload.ticket));
        if is_new && matches!(admission, Admission::Now | Admission::Later) {
            *partial = None;
            let spool = spools.take(Duration::from_millis(upload.wait_millis.into())).await?;
            *partial = Some(Partial { id: upload.id, ticket: upload.ticket, received: 0, spool });
        }
        Ok(admission)
    }
}
