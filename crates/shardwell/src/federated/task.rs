//! What a client does in one round or evaluation, and how its update is sent.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use shardwell_federated::{Format, Parts, Rules};
use shardwell_memory::Buffer;
use shardwell_model::limits::{MAX_REPORT_BYTES, UPLOAD_BLOCK_BYTES};
use shardwell_model::random_u64;
use shardwell_wire::federated::participant_call::Action;
use shardwell_wire::federated::response::Body;
use shardwell_wire::federated::strategy::Kind;
use shardwell_wire::federated::{self as messages, Upload};

use super::channel::{Channel, participant_call};
use super::masking::Masking;
use super::model::arrange;
use super::{Model, Tensor, Values, from_text};
use crate::threads::lock;
use crate::transport::Call;
use crate::{Error, ErrorKind, Result};

/// Blocks that are sent before the answers are looked at, which may say that the rest is not wanted.
const WINDOW_BLOCKS: usize = 16;
const UNINVITED_BYTES: usize = 64 << 10;

/// What a client shares with its tasks.
#[derive(Clone)]
pub(super) struct Link {
    pub(super) channel: Channel,
    /// The last task's ticket, and why it has sent no update for that.
    pub(super) done: Arc<Mutex<(u64, String)>>,
    pub(super) masking: Masking,
}

impl Link {
    /// From its next request for work, the coordinator knows that nothing more comes of the task.
    pub(super) fn give_up(&self, ticket: u64, why: &str) {
        *lock(&self.done) = (ticket, why.chars().take(MAX_REPORT_BYTES / 4).collect());
    }
}

/// What a client is to do in one round, or in one evaluation.
pub struct Task {
    /// From 1. For an evaluation, the rounds that have ended.
    pub round: u64,
    /// The federation's config, with the round's and then this client's own on top.
    pub config: Values,
    /// The name that this client is enrolled under.
    pub client: String,
    /// Tells it from the tasks of other rounds, and of other attempts at this one.
    pub ticket: u64,
    /// That of this client's last update that is part of the model. An update that has counted is
    /// still discarded if its round is made again.
    pub last_counted: u64,
    extra: Buffer<u8>,
    link: Link,
    rules: Rules,
    /// The model as it came, if the update is to be a change to it.
    base: Buffer<f32>,
    /// Whether sending a masked update includes helping to unmask the sum.
    waits: bool,
}

impl Task {
    pub(super) fn new(
        link: Link,
        task: messages::Task,
        rules: Rules,
        model: &Model,
        extra: Buffer<u8>,
        waits: bool,
    ) -> Result<Self> {
        let strategy = rules.settings.rule();
        let mu =
            (strategy.kind() == Kind::FedProx).then(|| ("proximal_mu".into(), strategy.mu.into()));
        let mut config = Values::from_iter(mu);
        for text in [&rules.settings.config, &task.round_config, &task.config] {
            config.extend(from_text(text)?);
        }
        let kept = if Format::of(&rules).needs_base() { rules.layout.words() } else { 0 };
        let base = Buffer::concat(&[&model.words[..kept]])?;
        Ok(Self {
            round: task.round,
            config,
            client: task.client,
            last_counted: task.last_counted,
            extra,
            link,
            ticket: task.ticket,
            rules,
            base,
            waits,
        })
    }

    /// Whether it is to be answered with [`score`](Self::score), and not trained.
    pub fn is_evaluation(&self) -> bool {
        self.rules.terms.evaluates
    }

    /// What the driver has sent beside the model.
    pub fn extra(&self) -> &[u8] {
        &self.extra
    }

    /// Sends the trained model, without its fixed tensors. It gives false if the round was begun
    /// anew, and the update not needed. After a refusal, another update may be sent.
    pub fn submit(
        &self,
        model: &[Tensor<'_>],
        examples: u64,
        metrics: BTreeMap<String, f64>,
    ) -> Result<bool> {
        self.submit_with(model, examples, metrics, &[])
    }

    /// The same, with `extra` bytes for a custom strategy.
    pub fn submit_with(
        &self,
        model: &[Tensor<'_>],
        examples: u64,
        metrics: BTreeMap<String, f64>,
        extra: &[u8],
    ) -> Result<bool> {
        if self.is_evaluation() {
            return Err(self.refuse("it is an evaluation, which takes task.score and no model"));
        }
        let parts = arrange(&self.rules.settings, model, false).map_err(|why| self.refuse(&why))?;
        self.answer(parts, examples, metrics, extra)
    }

    /// Answers an evaluation.
    pub fn score(&self, examples: u64, metrics: BTreeMap<String, f64>) -> Result<bool> {
        if !self.is_evaluation() {
            return Err(self.refuse("it is no evaluation, and takes task.submit with a model"));
        }
        self.answer(Parts::new(Vec::new()), examples, metrics, &[])
    }

    /// Notes why an update is not sent, for the driver.
    #[doc(hidden)]
    pub fn refuse(&self, why: &str) -> Error {
        if lock(&self.link.done).0 == self.ticket {
            self.link.give_up(self.ticket, self.rules.disclosed_flaw(why));
        }
        Error::invalid(format!("the update for round {} was refused: {why}", self.round))
    }

    fn answer(
        &self,
        model: Parts<'_>,
        examples: u64,
        metrics: BTreeMap<String, f64>,
        extra: &[u8],
    ) -> Result<bool> {
        let Self { ticket, round, .. } = *self;
        let extra_bytes = extra.len() as u64;
        let mut upload = Upload {
            ticket,
            round,
            id: random_u64(),
            examples,
            metrics,
            extra_bytes,
            ..Upload::default()
        };
        self.rules.withhold(&mut upload);
        upload.check().and(self.rules.check_extra(extra_bytes)).map_err(|why| self.refuse(&why))?;
        let mut encode = |model| match self.rules.settings.is_secure() {
            true => self.link.masking.once(ticket, |member| {
                self.rules.encode(&self.base, model, &mut upload, Some(member))
            }),
            false => Ok(self.rules.encode(&self.base, model, &mut upload, None)?),
        };
        let unchanged = Parts::new(vec![bytemuck::cast_slice(&self.base)]);
        let mut encoded = encode(&model)?;
        // Whether a round has enough updates must not depend on a client's data.
        let flaw = encoded.as_ref().err().filter(|_| self.rules.is_private()).cloned();
        if flaw.is_some() {
            encoded = encode(&unchanged)?;
        }
        let encoded = encoded.map_err(|why| self.refuse(&why))?;
        let parts = encoded.as_ref().map_or(model, |bytes| Parts::new(vec![bytes]));
        let mut is_counted = self.send(upload, &parts.and(extra))?;
        drop(encoded);
        if is_counted && self.link.masking.note_counted(ticket) && self.waits {
            is_counted = self.link.masking.reveal(&self.link.channel)?;
        }
        flaw.map_or(Ok(is_counted), |why| {
            Err(Error::invalid(format!(
                "the update for round {round} was sent as no change: {why}"
            )))
        })
    }

    /// Goes on from where the coordinator has got to, on whatever connection.
    fn send(&self, upload: Upload, parts: &Parts<'_>) -> Result<bool> {
        let total = parts.bytes();
        let mut start = 0;
        let mut has_ended = false;
        let sent = self.link.channel.retry(true, |attempt| {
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
                    let block = parts.stretch(offset..end.min(offset + UPLOAD_BLOCK_BYTES));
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
