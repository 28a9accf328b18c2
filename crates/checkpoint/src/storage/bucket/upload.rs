//! Writes an object: with one request if it is small, and else in parts.

use std::time::{Duration, Instant};

use object_store::path::Path as Key;
use object_store::{ObjectStoreExt, WriteMultipart};
use tokio::time::timeout;

use super::Bucket;
use crate::storage::{Attempt, Upload};

/// Just above the smallest part that S3 takes in a multipart upload.
const PART_BYTES: usize = 6 << 20;
const PARTS_IN_FLIGHT: usize = 3;
/// A link that takes longer for a part gets one at a time, since more would only starve each other.
const QUICK_PART: Duration = Duration::from_secs(5);
const READ_BACK_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct Writing {
    bucket: Bucket,
    key: Key,
    /// All that was written, until there are parts.
    start: Vec<u8>,
    parts: Option<WriteMultipart>,
    written: usize,
    most_in_flight: usize,
}

impl Writing {
    pub(super) fn new(bucket: Bucket, key: Key) -> Self {
        Self { bucket, key, start: Vec::new(), parts: None, written: 0, most_in_flight: 1 }
    }
}

impl Upload for Writing {
    fn write(&mut self, bytes: &[u8]) -> Attempt<()> {
        let parts_before = self.written / PART_BYTES;
        self.written += bytes.len();
        self.bucket.threads.run(async {
            if self.parts.is_none() && self.written > PART_BYTES {
                let upload = self.bucket.store.put_multipart(&self.key).await?;
                let parts =
                    self.parts.insert(WriteMultipart::new_with_chunk_size(upload, PART_BYTES));
                parts.put(std::mem::take(&mut self.start).into());
            }
            let Some(parts) = &mut self.parts else {
                self.start.extend_from_slice(bytes);
                return Ok(());
            };
            parts.write(bytes);
            if self.written / PART_BYTES > parts_before {
                let began = Instant::now();
                parts.wait_for_capacity(self.most_in_flight).await?;
                let is_quick = began.elapsed() < QUICK_PART;
                self.most_in_flight = if is_quick { PARTS_IN_FLIGHT } else { 1 };
            }
            Ok(())
        })
    }

    fn finish(&mut self) -> Attempt<()> {
        let Bucket { store, threads, .. } = &self.bucket;
        threads.run(async {
            let Some(parts) = self.parts.take() else {
                store.put(&self.key, std::mem::take(&mut self.start).into()).await?;
                return Ok(());
            };
            let Err(error) = parts.finish().await else { return Ok(()) };
            // If the reply to the completion was lost, its repeat found no such upload.
            match timeout(READ_BACK_TIMEOUT, store.head(&self.key)).await {
                Ok(Ok(object)) if object.size == self.written as u64 => Ok(()),
                _ => Err(error.into()),
            }
        })
    }
}

impl Drop for Writing {
    /// A store charges for the parts of an upload that was never ended.
    fn drop(&mut self) {
        if let Some(parts) = self.parts.take() {
            let abort = async { timeout(Duration::from_secs(2), parts.abort()).await };
            let _ = self.bucket.threads.run(abort);
        }
    }
}
