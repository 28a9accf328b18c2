//! A save's hold on its prefix. A store has no locks, so a long save keeps writing its draft.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use object_store::path::Path as Key;
use object_store::{ObjectStoreExt, PutMode, PutPayload};
use shardwell_model::ErrorKind;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use super::Bucket;
use super::http::Retries;
use crate::storage::{Attempt, Claim, Fault, Listing};

const RENEWAL: Duration = Duration::from_secs(60);
/// It allows for the 15 minutes by which S3 lets a client's clock differ from its own.
const LIFETIME: Duration = Duration::from_secs(20 * 60);

/// Whether the save that wrote these files has stopped renewing its claim.
pub(super) fn has_expired(listing: &Listing) -> bool {
    let oldest_alive = shardwell_model::wall_micros().saturating_sub(LIFETIME.as_micros() as u64);
    listing.files.iter().all(|file| file.changed_micros < oldest_alive)
}

pub(super) struct Renewed {
    bucket: Bucket,
    draft: Key,
    renewing: JoinHandle<()>,
    was_written: Arc<AtomicBool>,
}

impl Renewed {
    pub(super) fn new(bucket: Bucket, draft: Key) -> Self {
        let was_written = Arc::new(AtomicBool::new(false));
        let renew = {
            let store = bucket.store.clone();
            let draft = draft.clone();
            let was_written = was_written.clone();
            async move {
                loop {
                    sleep(RENEWAL).await;
                    was_written.store(true, Relaxed);
                    let _ = store.put(&draft, PutPayload::new()).await;
                }
            }
        };
        let renewing = bucket.threads.runtime().spawn(renew);
        Self { bucket, draft, renewing, was_written }
    }

    async fn create(&self, key: &Key, bytes: &[u8]) -> Attempt<()> {
        let store = &self.bucket.store;
        let payload = PutPayload::from(bytes.to_vec());
        let mut retries = Retries::default();
        loop {
            let put = store.put_opts(key, payload.clone(), PutMode::Create.into()).await;
            let Err(error) = put else { return Ok(()) };
            let is_conflict = matches!(error, object_store::Error::AlreadyExists { .. });
            // The object may be this very one, from a try whose reply was lost.
            match async { store.get(key).await?.bytes().await }.await {
                Ok(stored) if stored == bytes => return Ok(()),
                Ok(_) => return Err(Fault::Exists),
                // S3 answers 409 while another write to the name is under way, which may yet fail.
                Err(object_store::Error::NotFound { .. })
                    if is_conflict && retries.wait().await => {}
                Err(_) => return Err(Fault::Other(ErrorKind::OutcomeUnknown, error.to_string())),
            }
        }
    }
}

impl Claim for Renewed {
    fn commit(self: Box<Self>, file: &str, bytes: &[u8]) -> Attempt<()> {
        let committed = self.bucket.threads.run(self.create(&self.bucket.key(file), bytes));
        self.renewing.abort();
        if self.was_written.load(Relaxed) {
            let delete = self.bucket.store.delete(&self.draft);
            let _ =
                self.bucket.threads.run(async { timeout(Duration::from_secs(5), delete).await });
        }
        committed
    }
}

impl Drop for Renewed {
    fn drop(&mut self) {
        self.renewing.abort();
    }
}
