//! The arrays that a federation holds, and gives out block by block.

use std::sync::Arc;
use std::time::Instant;

use bytemuck::{cast_slice, cast_slice_mut};
use shardwell_memory::{Budget, Buffer, Charge};
use shardwell_model::limits::{MAX_PAYLOAD_BYTES, STALL_TIMEOUT};
use shardwell_model::{Error, ErrorKind};
use shardwell_wire::federated::Fetch;

use crate::memory::no_buffer;

/// Pays for some bytes from the budget.
pub(super) fn charge_for(budget: &Budget, bytes: usize) -> Result<Charge, Error> {
    let mut charge = budget.charge();
    let why =
        format!("it needs {bytes} bytes, which the coordinator's --max-memory has no room for");
    charge.set(bytes).map(|()| charge).map_err(|_| Error::new(ErrorKind::MemoryFull, why))
}

/// The block that is asked for, of bytes that have some version.
pub(super) fn block_of<'a>(
    bytes: &'a [u8],
    version: u64,
    fetch: &Fetch,
) -> Result<&'a [u8], Error> {
    if fetch.version != version {
        return Err(Error::new(ErrorKind::Overtaken, "the model keeps changing while it is read"));
    }
    let found = bytes.get(fetch.offset as usize..).and_then(|it| it.get(..fetch.bytes as usize));
    found.filter(|it| it.len() <= MAX_PAYLOAD_BYTES).ok_or_else(no_such_block)
}

pub(super) fn no_such_block() -> Error {
    Error::invalid("the model has no such block")
}

/// Bytes whose meaning is the driver's.
#[derive(Default)]
pub(super) struct Blob {
    pub(super) id: u64,
    pub(super) bytes: Buffer<u8>,
    _charge: Option<Charge>,
}

impl Blob {
    fn dirty(id: u64, bytes: usize, budget: &Budget) -> Result<Self, Error> {
        let charge = charge_for(budget, bytes)?;
        Ok(Self { id, bytes: Buffer::dirty(bytes).map_err(no_buffer)?, _charge: Some(charge) })
    }

    pub(super) fn into_bytes(self) -> Buffer<u8> {
        self.bytes
    }

    pub(super) fn copy_of(bytes: &[u8], budget: &Budget) -> Result<Self, Error> {
        let mut blob = Self::dirty(0, bytes.len(), budget)?;
        blob.bytes.copy_from_slice(bytes);
        Ok(blob)
    }
}

/// A blob that has not all come.
pub(super) struct Staged {
    pub(super) blob: Blob,
    received: usize,
    touched: Instant,
}

impl Staged {
    pub(super) fn new(id: u64, bytes: usize, budget: &Budget) -> Result<Self, Error> {
        Ok(Self { blob: Blob::dirty(id, bytes, budget)?, received: 0, touched: Instant::now() })
    }

    /// Returns whether it is whole.
    pub(super) fn receive(&mut self, offset: usize, block: &[u8]) -> Result<bool, Error> {
        if offset > self.received {
            return Err(Error::unavailable("the start of its arrays was lost"));
        }
        let place = self.blob.bytes.get_mut(offset..offset + block.len());
        place
            .ok_or_else(|| Error::invalid("its arrays are larger than it said"))?
            .copy_from_slice(block);
        self.received = self.received.max(offset + block.len());
        self.touched = Instant::now();
        Ok(self.received == self.blob.bytes.len())
    }

    pub(super) fn is_abandoned(&self) -> bool {
        self.touched.elapsed() >= STALL_TIMEOUT
    }
}

/// The model and the strategy's state at one time. It never changes, so it is sent uncopied.
pub(super) struct Snapshot {
    pub(super) version: u64,
    pub(super) model_words: usize,
    pub(super) state: Buffer<f32>,
    /// A custom strategy's.
    pub(super) strategy_state: Arc<Blob>,
}

impl Snapshot {
    pub(super) fn model(&self) -> &[u8] {
        cast_slice(&self.state[..self.model_words])
    }

    /// As they are saved.
    pub(super) fn parts(&self) -> [&[u8]; 2] {
        [cast_slice(&self.state), &self.strategy_state.bytes]
    }

    pub(super) fn followed_by(&self, state: Buffer<f32>, version: u64) -> Self {
        Self { version, state, strategy_state: self.strategy_state.clone(), ..*self }
    }

    /// With the model and the state that a custom strategy has given.
    pub(super) fn concluded(
        &self,
        mut state: Buffer<f32>,
        given: &Blob,
        version: u64,
        budget: &Budget,
    ) -> Result<Self, Error> {
        let (model, rest) = given.bytes.split_at(self.model().len());
        cast_slice_mut(&mut state[..self.model_words]).copy_from_slice(model);
        Ok(Self { version, state, strategy_state: Blob::copy_of(rest, budget)?.into(), ..*self })
    }
}
