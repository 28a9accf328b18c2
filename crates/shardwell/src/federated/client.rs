//! One participant in a federation.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use bytemuck::cast_slice_mut;
use shardwell_federated::Format;
use shardwell_memory::{Buffer, first_beyond};
use shardwell_model::limits::{MAX_REPORT_BYTES, UPLOAD_BLOCK_BYTES};
use shardwell_wire::federated::ask::Aim;
use shardwell_wire::federated::participant_call::Action;
use shardwell_wire::federated::response::Body;
use shardwell_wire::federated::{Ask, Participant, ParticipantCall, Settings, Upload};
use shardwell_wire::messages::request;
use shardwell_wire::table::settings::check_name_of;

use super::channel::{Attempt, Channel};
use super::model::{Download, arrange, stretch};
use super::{Model, Tensor, Values, from_text, to_text};
use crate::threads::lock;
use crate::transport::Call;
use crate::{Cluster, Error, ErrorKind, Options, Result};

/// Blocks that are sent before the answers are looked at, which may say that the rest is not wanted.
const WINDOW_BLOCKS: usize = 16;
const UNINVITED_BYTES: usize = 64 << 10;

/// One participant. It only dials out, and finds a coordinator that was started again.
#[derive(Clone)]
pub struct Client {
    channel: Channel,
    name: String,
    memory: Arc<Mutex<Memory>>,
}

#[derive(Default)]
struct Memory {
    report: Values,
    /// The last task's ticket, and what was wrong with its update.
    done: u64,
    excuse: String,
}

/// What a client is to do in one round.
pub struct Task {
    /// From 1.
    pub round: u64,
    /// The federation's config, with what the selector gave this client on top.
    pub config: Values,
    client: Client,
    ticket: u64,
    settings: Settings,
    /// The weights as they came, if the update is to be a change to them.
    base: Option<Buffer<f32>>,
}

fn participant_call(action: Action) -> request::Call {
    request::Call::ParticipantCall(ParticipantCall { action: Some(action) })
}

impl Client {
    /// Connects to the coordinator at `address`, or to whichever of several with commas that is.
    /// `options` has the client's own token, and `name` is the federation's or the client's.
    pub fn connect(address: &str, name: &str, options: Options, report: Values) -> Result<Self> {
        check_name_of("federation", name).map_err(Error::invalid)?;
        if options.token.as_deref().and_then(Participant::of).is_none() {
            return Err(Error::new(
                ErrorKind::Unauthorized,
                "the token is none that enroll gives to a client",
            ));
        }
        let cluster = Cluster::lazy(address, Options { is_participant: true, ..options }, 0)?;
        let client =
            Self { channel: Channel::new(cluster), name: name.into(), memory: Arc::default() };
        client.report(report).map(|()| client)
    }

    /// Adds numbers or strings to what the selector sees of this client.
    pub fn report(&self, values: Values) -> Result<()> {
        if let Some((name, value)) =
            values.iter().find(|(_, it)| !it.is_number() && !it.is_string())
        {
            return Err(Error::invalid(format!(
                "a report holds numbers and strings, and {name:?} is {value}"
            )));
        }
        {
            let mut memory = lock(&self.memory);
            let report = memory.report.clone().into_iter().chain(values).collect();
            if to_text(&report).len() > MAX_REPORT_BYTES {
                return Err(Error::invalid(format!(
                    "a report is at most {MAX_REPORT_BYTES} bytes as JSON"
                )));
            }
            memory.report = report;
        }
        self.channel.retry(true, |attempt| self.ask(attempt, Aim::Report)).map(drop)
    }

    /// Gives up the last task, and waits for the next and its model. `None` means that it is finished.
    pub fn next_task(&self) -> Result<Option<(Task, Model)>> {
        let mut download = Download::default();
        let found = self.channel.retry(true, |attempt| {
            loop {
                match self.ask(attempt, Aim::Work)? {
                    Some(Body::Task(task)) => {
                        let settings = task.settings.clone().unwrap_or_default();
                        let version = [task.ticket, task.round.saturating_sub(1)];
                        let model = download.go_on(attempt, settings, version, |it| {
                            participant_call(Action::Fetch(it))
                        })?;
                        return Ok(Some((task, model)));
                    }
                    Some(Body::Finish(_)) => {
                        // The driver waits a moment for this, and may be gone before the answer.
                        return match self.ask(attempt, Aim::Leave) {
                            Err(error) if error.kind() == ErrorKind::Interrupted => Err(error),
                            _ => Ok(None),
                        };
                    }
                    _ => {}
                }
            }
        })?;
        let Some((task, model)) = found else { return Ok(None) };
        let settings = model.settings.clone();
        let mut base = None;
        if Format::of(&settings).is_change() {
            let weights = settings.layout().split(&model.words).1;
            base.insert(Buffer::dirty(weights.len())?).copy_from_slice(weights);
        }
        let config =
            from_text(&settings.config)?.into_iter().chain(from_text(&task.config)?).collect();
        let mut memory = lock(&self.memory);
        memory.done = task.ticket;
        memory.excuse = String::new();
        Ok(Some((
            Task {
                round: task.round,
                config,
                client: self.clone(),
                ticket: task.ticket,
                settings,
                base,
            },
            model,
        )))
    }

    /// Closes its connections.
    pub fn close(&self) -> Result<()> {
        self.channel.cluster.close()
    }

    fn ask(&self, attempt: &mut Attempt<'_>, aim: Aim) -> Result<Option<Body>> {
        let ask = {
            let Memory { report, done, excuse } = &*lock(&self.memory);
            let name = self.name.clone();
            let report = to_text(report);
            let wait_millis = attempt.wait_millis();
            Ask { aim: aim.into(), name, report, done: *done, excuse: excuse.clone(), wait_millis }
        };
        Ok(attempt.send(vec![Call::new(participant_call(Action::Ask(ask)))])?.0)
    }
}

impl Task {
    /// Sends the trained model. It gives false if the round was begun anew, and the update not
    /// needed. After a refusal, another update may be sent.
    pub fn submit(
        &self,
        model: &[Tensor<'_>],
        examples: u64,
        metrics: BTreeMap<String, f64>,
    ) -> Result<bool> {
        let ticket = self.ticket;
        let round = self.round;
        let id = shardwell_model::random_u64();
        let upload = Upload { ticket, round, id, examples, metrics, ..Upload::default() };
        let refuse = |why: String| {
            lock(&self.client.memory).excuse = why.chars().take(MAX_REPORT_BYTES / 4).collect();
            Error::invalid(format!("the update for round {round} was refused: {why}"))
        };
        let parts = upload.check().and_then(|()| arrange(&self.settings, model)).map_err(refuse)?;
        match &self.base {
            Some(base) => self.send(upload, &[&self.encode(base, &parts)?.map_err(refuse)?]),
            None => self.send(upload, &parts),
        }
    }

    /// Rounding would hide a NaN from the coordinator, so it is looked for here.
    fn encode(&self, base: &[f32], parts: &[&[u8]]) -> Result<Result<Buffer<u8>, String>> {
        let format = Format::of(&self.settings);
        let buffers = self.settings.tensors.iter().filter(|it| it.is_buffer).count();
        let mut changes = Buffer::<f32>::dirty(base.len())?;
        let mut update = Buffer::<u8>::dirty(format.bytes())?;
        for ((tensor, place), part) in
            self.settings.places().filter(|it| !it.0.is_buffer).zip(&parts[buffers..])
        {
            let changes = &mut changes[place.clone()];
            cast_slice_mut(changes).copy_from_slice(part);
            changes.iter_mut().zip(&base[place]).for_each(|(change, base)| *change -= base);
            if let Err(why) =
                tensor.check_values(first_beyond(changes, f32::MAX).map(|at| changes[at].into()))
            {
                return Ok(Err(why));
            }
        }
        let buffers = Buffer::concat(&parts[..buffers])?;
        update[..buffers.len()].copy_from_slice(&buffers);
        format.encode(&changes, &mut update);
        Ok(Ok(update))
    }

    /// Goes on from where the coordinator has got to, on whatever connection.
    fn send(&self, upload: Upload, parts: &[&[u8]]) -> Result<bool> {
        let total = Format::of(&self.settings).bytes();
        let mut start = 0;
        let mut has_ended = false;
        let sent = self.client.channel.retry(true, |attempt| {
            let mut is_invited = total <= UNINVITED_BYTES;
            loop {
                // An empty block learns where to go on. It also waits for its turn, so that no
                // queue of updates fills the kernel's memory.
                let end = if is_invited {
                    total.min(start + WINDOW_BLOCKS * UPLOAD_BLOCK_BYTES)
                } else {
                    start
                };
                let calls = (start..end.max(start + 1)).step_by(UPLOAD_BLOCK_BYTES).map(|offset| {
                    let header = Upload {
                        offset: offset as u64,
                        wait_millis: attempt.wait_millis(),
                        ..upload.clone()
                    };
                    let block = stretch(parts, offset..end.min(offset + UPLOAD_BLOCK_BYTES));
                    Call::new(participant_call(Action::Upload(header))).with_arrays(block)
                });
                has_ended |= end == total;
                let calls = calls.collect();
                match attempt.send(calls)?.0 {
                    Some(Body::Received(bytes)) => {
                        (start, is_invited) = (total.min(bytes as usize), true)
                    }
                    Some(Body::Counted(counted)) => return Ok(counted),
                    _ => return Err(Error::unexpected("a receipt")),
                }
            }
        });
        sent.map_err(|error| {
            if has_ended && error.kind() == ErrorKind::Unavailable {
                error.in_doubt()
            } else {
                error
            }
        })
    }
}
