//! Values that ranks hand one another through the coordinator.

use shardwell_model::limits::BLOCK_BYTES;
use shardwell_wire::messages::act::{Fetch, Op, Publish};
use shardwell_wire::messages::verdict::Kind;

use super::Job;
use crate::{Result, memory};

impl Job {
    /// Offers a value, which is freed once every other live rank has fetched it. `wait` waits for
    /// that. A name that is used again is a queue.
    pub fn publish(&self, name: &str, value: &[u8], wait: bool) -> Result<()> {
        let count = value.len().div_ceil(BLOCK_BYTES).max(1);
        (0..count).try_for_each(|part| {
            let publish =
                Publish { name: name.into(), part: part as u32, last: part + 1 == count, wait };
            let rest = &value[part * BLOCK_BYTES..];
            self.act(Op::Publish(publish), &rest[..rest.len().min(BLOCK_BYTES)]).map(drop)
        })
    }

    /// Waits for another rank's next value of this name.
    pub fn fetch(&self, rank: u32, name: &str) -> Result<Vec<u8>> {
        self.next_value(rank, name, false).map(Option::unwrap_or_default)
    }

    /// Publishes, and fetches from every rank, in their order. It leaves out those that have
    /// finished or been lost without publishing.
    pub fn gather(&self, name: &str, value: &[u8]) -> Result<Vec<(u32, Vec<u8>)>> {
        self.publish(name, value, false)?;
        let mut values = Vec::new();
        for rank in 0..self.size() {
            let value = if rank == self.rank() {
                Some(memory::copied(value)?)
            } else {
                self.next_value(rank, name, true)?
            };
            values.extend(value.map(|value| (rank, value)));
        }
        Ok(values)
    }

    fn next_value(&self, rank: u32, name: &str, optional: bool) -> Result<Option<Vec<u8>>> {
        let (verdict, first) =
            self.act(Op::Fetch(Fetch { rank, name: name.into(), optional }), &[])?;
        // No part is longer than the first.
        let mut value = memory::with_capacity(first.len() * verdict.parts.max(1) as usize)?;
        value.extend_from_slice(&first);
        for part in 1..verdict.parts {
            memory::append(&mut value, &self.act(Op::More(part), &[])?.1)?;
        }
        Ok((verdict.kind() == Kind::Done).then_some(value))
    }
}
