//! Values that one rank publishes and the others fetch.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use shardwell_model::limits::MAX_PUBLISHED_BYTES;
use shardwell_model::{Error, ErrorKind};
use shardwell_wire::messages::Verdict;
use shardwell_wire::messages::act::{Op, Publish};
use shardwell_wire::messages::job_usage::Standing;
use shardwell_wire::messages::verdict::Kind;

use super::state::{Job, Pending, Wait};

/// Charged for each part, so that tiny values are bounded too.
const OVERHEAD_BYTES: usize = 512;

/// In parts that each fit a frame.
pub(super) type Value = Vec<Arc<[u8]>>;

/// A publisher and a name.
type Key = (usize, String);

#[derive(Default, Serialize, Deserialize)]
struct Queue {
    /// The position of `values[0]`.
    first: u64,
    values: VecDeque<Value>,
    /// By rank, the position that it fetches next, if that is past `first`.
    cursors: HashMap<usize, u64>,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Mailbox {
    queues: HashMap<Key, Queue>,
    pub(super) bytes: usize,
}

impl Mailbox {
    pub(super) fn release(&mut self, value: Value) {
        self.bytes -= value.iter().map(|part| part.len() + OVERHEAD_BYTES).sum::<usize>();
    }
}

impl Job {
    pub(super) fn publish(
        &mut self,
        rank: usize,
        publish: Publish,
        payload: &[u8],
        now: Duration,
    ) -> Result<Option<Kind>, Error> {
        let Publish { name, part, last, wait } = publish;
        shardwell_wire::table::settings::check_name_of("value", &name)
            .map_err(|why| self.invalid(why))?;
        let mut parts = std::mem::take(&mut self.ranks[rank].upload);
        if part == 0 {
            self.mailbox.release(std::mem::take(&mut parts));
        }
        let bytes = self.mailbox.bytes + payload.len() + OVERHEAD_BYTES;
        if bytes > MAX_PUBLISHED_BYTES || part as usize != parts.len() {
            self.mailbox.release(parts);
            let why = format!(
                "{name:?} would make over {MAX_PUBLISHED_BYTES} bytes that are published and not yet fetched by every rank"
            );
            return Err(match bytes > MAX_PUBLISHED_BYTES {
                true => Error::new(ErrorKind::MemoryFull, self.invalid(why).message),
                false => self.invalid("the value's parts are out of order"),
            });
        }
        self.mailbox.bytes = bytes;
        parts.push(payload.into());
        if !last {
            self.ranks[rank].upload = parts;
            return Ok(Some(Kind::Done));
        }
        let key = (rank, name);
        let queue = self.mailbox.queues.entry(key.clone()).or_default();
        let position = queue.first + queue.values.len() as u64;
        queue.values.push_back(parts);
        if wait {
            self.ranks[rank]
                .pending
                .iter_mut()
                .for_each(|it| it.wait = Wait::Fetchers(key.1.clone(), position));
        }
        (0..self.ranks.len()).for_each(|rank| self.deliver_to(rank, now));
        self.free(&key, now);
        Ok((!wait).then_some(Kind::Done))
    }

    pub(super) fn more(&mut self, rank: usize, part: usize, now: Duration) -> Result<(), Error> {
        let part = self.ranks[rank].download.as_ref().and_then(|value| value.get(part)).cloned();
        let part = part.ok_or_else(|| self.invalid("the value has no such part"))?;
        self.reply(rank, Ok((Verdict::default(), Some(part))), now);
        Ok(())
    }

    /// Ends every wait for a value, or for its fetchers, that can end.
    pub(super) fn deliver(&mut self, now: Duration) {
        (0..self.ranks.len()).for_each(|rank| self.deliver_to(rank, now));
        let mut keys: Vec<_> = self.mailbox.queues.keys().cloned().collect();
        // A replay of the same inputs must give the same effects.
        keys.sort();
        keys.iter().for_each(|key| self.free(key, now));
    }

    pub(super) fn deliver_to(&mut self, rank: usize, now: Duration) {
        let Some(Op::Fetch(fetch)) = self.waits_for(rank) else { return };
        let key = (fetch.rank as usize, fetch.name.clone());
        let optional = fetch.optional;
        let next = self.mailbox.queues.get_mut(&key).and_then(|queue| {
            let cursor = queue.cursors.entry(rank).or_default();
            let value = queue.values.get(cursor.saturating_sub(queue.first) as usize)?;
            *cursor = queue.first.max(*cursor) + 1;
            Some(value.clone())
        });
        let reply = match next {
            Some(value) => {
                let reply = (
                    Verdict { parts: value.len() as u32, ..Verdict::default() },
                    Some(value[0].clone()),
                );
                self.ranks[rank].download = Some(value);
                Ok(reply)
            }
            None if self.counts(key.0) => return,
            None if optional => Ok((Verdict::of(Kind::Skipped), None)),
            None if self.ranks[key.0].standing == Standing::Lost => Err(self.loss(&[key.0])),
            None => {
                let why = self.invalid(format_args!(
                    "rank {} finished without publishing {:?}",
                    key.0, key.1
                ));
                Err(Error::new(ErrorKind::NotFound, why.message))
            }
        };
        self.reply(rank, reply, now);
        self.free(&key, now);
    }

    /// Drops the values that every other live rank has fetched.
    fn free(&mut self, key: &Key, now: Duration) {
        let Some(mut queue) = self.mailbox.queues.remove(key) else { return };
        let live = |&rank: &usize| {
            rank != key.0
                && matches!(self.ranks[rank].standing, Standing::Waiting | Standing::Running)
        };
        let least = (0..self.ranks.len())
            .filter(live)
            .map(|rank| queue.cursors.get(&rank).copied().unwrap_or(0))
            .min();
        while least.is_none_or(|least| least > queue.first)
            && let Some(value) = queue.values.pop_front()
        {
            self.mailbox.release(value);
            queue.first += 1;
        }
        if let Some(Pending { wait: Wait::Fetchers(name, position), .. }) =
            &self.ranks[key.0].pending
            && *name == key.1
            && *position < queue.first
        {
            self.answer(key.0, Kind::Done, now);
        }
        if !queue.values.is_empty() {
            self.mailbox.queues.insert(key.clone(), queue);
        }
    }
}
