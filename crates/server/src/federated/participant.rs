//! The connections of a federation's clients. Nothing here leads to the rest of the node.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use serde_json::{Map, Value};
use shardwell_federated::{Admission, Format, Instruction, Rounds, Rules};
use shardwell_model::limits::{MAX_CLIENT_CONNECTIONS, MAX_REPORT_BYTES, UPLOAD_BLOCK_BYTES};
use shardwell_model::{Error, ErrorKind};
use shardwell_wire::federated::ask::Aim;
use shardwell_wire::federated::fetch::Part;
use shardwell_wire::federated::participant_call::Action;
use shardwell_wire::federated::response::Body;
use shardwell_wire::federated::{
    Ask, Enrolment, Exchange, Fetch, ParticipantCall, Response, Settings, Task, Terms, Turn, Upload,
};
use shardwell_wire::messages::Request;
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::request::Call;
use shardwell_wire::transport::frame::Lengths;
use tokio::sync::{Mutex, watch};
use tokio::time::{Instant, timeout, timeout_at};

use super::arrays::{Snapshot, block_of, no_such_block};
use super::federation::Federation;
use super::spool::{Spool, discard};
use super::{Federations, Host};
use crate::sync::{Counted, blocking};
use crate::transport::framed::Framed;
use crate::transport::reply::{DONE, Disconnect, send};

/// The longest header has a client's sealed shares.
const MOST: Lengths =
    Lengths { header_bytes: 32 * MAX_REPORT_BYTES, payload_bytes: UPLOAD_BLOCK_BYTES };

/// An update that has not all come. It outlives the connection that began it.
pub(super) struct Partial {
    id: u64,
    ticket: u64,
    received: usize,
    pub(super) spool: Spool,
    pub(super) rules: Arc<Rules>,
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
                return self.fetch(stream, fetch, held, pinned).await;
            }
            Some(Call::ParticipantCall(ParticipantCall {
                action: Some(Action::Exchange(exchange)),
            })) if bytes == 0 => self.exchange(exchange).await,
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

    async fn fetch(
        &self,
        stream: &mut Framed,
        fetch: Fetch,
        held: Option<Pin>,
        pinned: &mut Option<Pin>,
    ) -> Result<(), Disconnect> {
        let (current, extra, fixed) = self.federation.with(|live, _| {
            let until = Instant::now() + live.machine.settings().round_deadline();
            (
                Pin { snapshot: live.snapshot.clone(), until },
                live.extra.clone(),
                live.versions().fixed,
            )
        });
        let Pin { snapshot, until } =
            held.filter(|it| it.snapshot.version == fetch.version).unwrap_or(current);
        let block = match fetch.part() {
            Part::Model => block_of(snapshot.model(), snapshot.version, &fetch),
            Part::Fixed => block_of(&self.federation.fixed, fixed, &fetch),
            Part::Extra => block_of(&extra.bytes, extra.id, &fetch),
            Part::State | Part::Update => Err(no_such_block()),
        };
        let block = match block {
            Ok(block) => block,
            Err(error) => return Ok(send(stream, Answer::Refusal(error.into()), &[]).await?),
        };
        if fetch.part() == Part::Model
            && fetch.offset as usize + block.len() < snapshot.model().len()
        {
            *pinned = Some(Pin { snapshot: snapshot.clone(), until });
        }
        Ok(timeout_at(until, send(stream, DONE, block)).await.map_err(std::io::Error::from)??)
    }

    async fn exchange(&self, exchange: Exchange) -> Result<Option<Body>, Error> {
        let Exchange { ticket, wait_millis, step } = exchange;
        let (name, step) = (
            &self.enrolled.name,
            step.ok_or_else(|| Error::invalid("the step is of no known kind"))?,
        );
        self.federation.with(|live, now| live.machine.handle_exchange(name, ticket, &step, now));
        let turn = self
            .federation
            .wait(wait_millis, |live, _| live.machine.poll_turn(name, ticket, &step));
        Ok(Some(Body::Turn(Turn { step: turn.await })))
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
            let last = live.machine.ledger().contributions.get(name).map_or(0, |it| it.ticket);
            Some((
                live.machine.poll_instruction(name)?,
                live.snapshot.clone(),
                live.versions(),
                last,
            ))
        });
        Ok(match told.await {
            Some((
                Instruction::Join { ticket, round, rules, configs },
                snapshot,
                versions,
                last_counted,
            )) => {
                let until = Instant::now() + rules.settings.round_deadline();
                *pinned = Some(Pin { snapshot, until });
                Some(Body::Task(Task {
                    ticket,
                    round,
                    settings: Some(Settings { checkpoint: None, ..(*rules.settings).clone() }),
                    round_config: configs.0.as_ref().into(),
                    config: configs.1,
                    // These two would tell how many clients there are.
                    terms: Some(Terms { expected: 0.0, release: None, ..rules.terms.clone() }),
                    versions: Some(versions),
                    client: name.clone(),
                    last_counted,
                }))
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
        let place = upload.offset as usize..(upload.offset as usize).saturating_add(bytes);
        let verdict = match self.prepare(&mut partial, &upload, place.end).await {
            Ok(Admission::Now | Admission::Later) => None,
            Ok(admission) => Some(Ok(Body::Counted(admission == Admission::Counted))),
            Err(error) => Some(Err(error)),
        };
        let received = partial.as_ref().filter(|it| it.id == upload.id).map_or(0, |it| it.received);
        let Some(growing) = partial.as_mut().filter(|it| {
            verdict.is_none()
                && it.id == upload.id
                && received == place.start
                && place.end <= it.spool.bytes()
        }) else {
            discard(stream, bytes).await?;
            return Ok(verdict.unwrap_or(Ok(Body::Received(received as u64))));
        };
        let total = growing.spool.bytes();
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
        let size =
            |rules: &Rules| Format::of(rules).bytes().saturating_add(upload.extra_bytes as usize);
        let (admission, rules) = self.federation.with(|live, _| {
            match live.machine.rules_of(name, upload.ticket).cloned() {
                Some(rules) if end > size(&rules) => {
                    Err(live.machine.handle_flaw(name, upload, "it is larger than the model"))
                }
                rules => Ok((live.machine.admit(name, upload)?, rules)),
            }
        })?;
        let is_new = upload.offset == 0
            && partial.as_ref().is_none_or(|it| (it.id, it.ticket) != (upload.id, upload.ticket));
        if let (Some(rules), Admission::Now | Admission::Later) = (rules, admission) {
            if is_new {
                *partial = None;
                let wait = Duration::from_millis(upload.wait_millis.into());
                let spool = self.federation.spools.take(size(&rules), wait).await?;
                *partial = Some(Partial {
                    id: upload.id,
                    ticket: upload.ticket,
                    received: 0,
                    spool,
                    rules,
                });
            } else if partial.as_ref().is_some_and(|it| {
                it.id == upload.id && (it.ticket, it.spool.bytes()) != (upload.ticket, size(&rules))
            }) {
                return Err(Error::invalid("the blocks of one update must have the same header"));
            }
        }
        Ok(admission)
    }
}
