//! Arrays on their way here, which a broken connection does not start again.

use std::sync::{Arc, Mutex};

use bytemuck::{Pod, cast_slice_mut};
use shardwell_memory::Buffer;
use shardwell_model::limits::UPLOAD_BLOCK_BYTES;
use shardwell_wire::federated::fetch::Part;
use shardwell_wire::federated::{Fetch, Settings};
use shardwell_wire::messages::request;

use super::channel::Attempt;
use crate::Result;
use crate::threads::lock;
use crate::transport::Call;

/// Makes the request for a block.
pub(super) type Fetcher<'a> = &'a dyn Fn(Fetch) -> request::Call;

#[derive(Default)]
pub(super) struct Download<T> {
    /// A task's ticket if it is for one, and the part's version.
    of: [u64; 2],
    items: Buffer<T>,
    blocks: usize,
}

impl<T: Pod + Default> Download<T> {
    /// Fetches what it still lacks of `len` items.
    pub(super) fn go_on(
        &mut self,
        attempt: &mut Attempt<'_>,
        part: Part,
        of: [u64; 2],
        len: usize,
        call: Fetcher<'_>,
    ) -> Result<()> {
        if (self.of, self.items.len()) != (of, len) {
            *self = Self { of, items: Buffer::dirty(len)?, blocks: 0 };
        }
        let blocks = cast_slice_mut(&mut self.items)
            .chunks_mut(UPLOAD_BLOCK_BYTES)
            .zip((0..).step_by(UPLOAD_BLOCK_BYTES));
        let calls =
            Vec::from_iter(blocks.skip(self.blocks).map(|(out, offset): (&mut [u8], u64)| {
                let fetch = Fetch {
                    version: of[1],
                    offset,
                    bytes: out.len() as u32,
                    part: part.into(),
                    client: String::new(),
                };
                Call::new(call(fetch)).reading_into(vec![out])
            }));
        if calls.is_empty() {
            return Ok(());
        }
        let sent = attempt.send(calls);
        self.blocks += attempt.answered;
        sent.map(drop)
    }

    pub(super) fn take(&mut self) -> Buffer<T> {
        std::mem::take(self).items
    }
}

/// The fixed tensors with their id, once they have been fetched.
#[derive(Clone, Default)]
pub(super) struct FixedCache(Arc<Mutex<(u64, Arc<Buffer<u8>>)>>);

impl FixedCache {
    pub(super) fn get(
        &self,
        download: &mut Download<u8>,
        attempt: &mut Attempt<'_>,
        id: u64,
        settings: &Settings,
        call: Fetcher<'_>,
    ) -> Result<Arc<Buffer<u8>>> {
        let (known, bytes) = lock(&self.0).clone();
        if (known, bytes.len()) == (id, settings.fixed_bytes()) {
            return Ok(bytes);
        }
        download.go_on(attempt, Part::Fixed, [0, id], settings.fixed_bytes(), call)?;
        let bytes = Arc::new(download.take());
        *lock(&self.0) = (id, bytes.clone());
        Ok(bytes)
    }
}
