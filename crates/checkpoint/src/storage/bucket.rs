//! A prefix in S3, Google Cloud Storage or Azure. Credentials come from this process's environment.

use std::sync::Arc;
use std::time::Duration;

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::azure::MicrosoftAzureBuilder;
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::path::Path as Key;
use object_store::{
    BackoffConfig, Error, ObjectStore, ObjectStoreExt, PutMode, RetryConfig, WriteMultipart,
};
use shardwell_model::ErrorKind;
use shardwell_model::limits::STORAGE_RETRY_TIMEOUT;
use tokio::runtime::Runtime;

use super::{Attempt, Backend, Fault, Listing, Upload};
use crate::location::Cloud;

/// Just above the smallest part that S3 takes in a multipart upload.
const PART_BYTES: usize = 6 << 20;
const PARTS_IN_FLIGHT: usize = 3;
const NO_BUCKET: [&str; 2] = ["NoSuchBucket", "ContainerNotFound"];

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        let reason = match error {
            Error::NotFound { .. } => return Self::Missing,
            Error::AlreadyExists { .. } | Error::Precondition { .. } => return Self::Exists,
            Error::PermissionDenied { .. } | Error::Unauthenticated { .. } => {
                ErrorKind::Unauthorized
            }
            // A listing's errors come without their kind. A bare 404 may be a proxy's.
            _ if NO_BUCKET.iter().any(|it| error.to_string().contains(it)) => return Self::Missing,
            _ if error.to_string().contains("403 Forbidden") => ErrorKind::Unauthorized,
            _ => ErrorKind::Unavailable,
        };
        Self::Other(reason, error.to_string())
    }
}

/// Unlike a bare runtime, it may be dropped on another runtime's thread.
struct Threads(Option<Runtime>);

impl Threads {
    fn run<T>(&self, work: impl Future<Output = T>) -> T {
        self.0.as_ref().expect("taken only when dropped").block_on(work)
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

#[derive(Clone)]
pub(super) struct Bucket {
    store: Arc<dyn ObjectStore>,
    prefix: Key,
    threads: Arc<Threads>,
}

impl Bucket {
    pub(super) fn new(
        cloud: Cloud,
        name: &str,
        prefix: Key,
    ) -> Result<Self, Box<dyn std::error::Error>> {
        // This fails only if a TLS provider is installed already.
        #[allow(deprecated, reason = "ring builds in a fraction of the time of aws-lc")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let backoff = BackoffConfig { max_backoff: Duration::from_secs(2), ..Default::default() };
        let retry =
            RetryConfig { backoff, max_retries: 1000, retry_timeout: STORAGE_RETRY_TIMEOUT };
        let store: Arc<dyn ObjectStore> = match cloud {
            Cloud::S3 => {
                let mut builder = AmazonS3Builder::from_env().with_bucket_name(name);
                // As with AWS's own tools, an endpoint that says http means it.
                let keys = [AmazonS3ConfigKey::S3Endpoint, AmazonS3ConfigKey::Endpoint];
                let endpoint = keys.iter().find_map(|key| builder.get_config_value(key));
                if endpoint.is_some_and(|it| it.starts_with("http://")) {
                    builder = builder.with_allow_http(true);
                }
                Arc::new(builder.with_retry(retry).build()?)
            }
            Cloud::Google => {
                let builder = GoogleCloudStorageBuilder::from_env().with_bucket_name(name);
                Arc::new(builder.with_retry(retry).build()?)
            }
            Cloud::Azure => {
                let builder = MicrosoftAzureBuilder::from_env().with_container_name(name);
                Arc::new(builder.with_retry(retry).build()?)
            }
        };
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        let runtime =
            runtime.worker_threads(2).thread_name("shardwell-cloud").enable_all().build()?;
        Ok(Self { store, prefix, threads: Arc::new(Threads(Some(runtime))) })
    }

    fn key(&self, path: &str) -> Key {
        self.prefix.parts().chain(Key::from(path).parts()).collect()
    }
}

impl Backend for Bucket {
    fn list(&self, folder: &str) -> Attempt<Listing> {
        let found = self.threads.run(self.store.list_with_delimiter(Some(&self.key(folder))))?;
        let name = |key: &Key| key.filename().unwrap_or_default().to_owned();
        Ok(Listing {
            files: found.objects.iter().map(|it| (name(&it.location), it.size)).collect(),
            folders: found.common_prefixes.iter().map(name).collect(),
        })
    }

    // A store has no folders: a prefix exists while an object has it.

    fn make_folder(&self, _: &str) -> Attempt<()> {
        Ok(())
    }

    fn has_folder(&self, _: &str) -> Attempt<()> {
        Ok(())
    }

    fn remove_folder(&self, _: &str) {}

    fn size(&self, file: &str) -> Attempt<u64> {
        Ok(self.threads.run(self.store.head(&self.key(file)))?.size)
    }

    fn read(&self, file: &str, offset: u64, out: &mut [u8]) -> Attempt<()> {
        let range = offset..offset + out.len() as u64;
        let bytes = self.threads.run(self.store.get_range(&self.key(file), range))?;
        if bytes.len() != out.len() {
            return Err(Fault::Other(ErrorKind::Corrupt, "it ends too soon".into()));
        }
        out.copy_from_slice(&bytes);
        Ok(())
    }

    fn create(&self, file: &str) -> Attempt<Box<dyn Upload>> {
        Ok(Box::new(Writing {
            bucket: self.clone(),
            key: self.key(file),
            start: Vec::new(),
            parts: None,
        }))
    }

    fn commit(&self, _: &str, file: &str, bytes: &[u8]) -> Attempt<()> {
        let key = self.key(file);
        let put = self.store.put_opts(&key, bytes.to_vec().into(), PutMode::Create.into());
        let doubt = |why: String| Fault::Other(ErrorKind::OutcomeUnknown, why);
        match self.threads.run(put).map_err(Fault::from) {
            // If the request was retried, the file that exists may be this very one.
            Err(Fault::Exists) => {
                match self.threads.run(async { self.store.get(&key).await?.bytes().await }) {
                    Ok(theirs) if theirs == bytes => Ok(()),
                    Ok(_) => Err(Fault::Exists),
                    Err(error) => Err(doubt(error.to_string())),
                }
            }
            Err(Fault::Other(_, why)) => Err(doubt(why)),
            put => put.map(drop),
        }
    }

    fn delete(&self, file: &str) -> Attempt<()> {
        Ok(self.threads.run(self.store.delete(&self.key(file)))?)
    }
}

/// One request for a small file, and parts in parallel for a large one.
struct Writing {
    bucket: Bucket,
    key: Key,
    /// All that was written, until there are parts.
    start: Vec<u8>,
    parts: Option<WriteMultipart>,
}

impl Upload for Writing {
    fn write(&mut self, bytes: &[u8]) -> Attempt<()> {
        self.bucket.threads.run(async {
            if self.parts.is_none() && self.start.len() + bytes.len() > PART_BYTES {
                let upload = self.bucket.store.put_multipart(&self.key).await?;
                let parts =
                    self.parts.insert(WriteMultipart::new_with_chunk_size(upload, PART_BYTES));
                parts.put(std::mem::take(&mut self.start).into());
            }
            match &mut self.parts {
                Some(parts) => {
                    parts.wait_for_capacity(PARTS_IN_FLIGHT).await.map(|()| parts.write(bytes))?
                }
                None => self.start.extend_from_slice(bytes),
            }
            Ok(())
        })
    }

    fn finish(&mut self) -> Attempt<()> {
        let Bucket { store, threads, .. } = &self.bucket;
        match self.parts.take() {
            Some(parts) => threads.run(parts.finish())?,
            None => threads.run(store.put(&self.key, std::mem::take(&mut self.start).into()))?,
        };
        Ok(())
    }
}

impl Drop for Writing {
    /// A store charges for the parts of an upload that was never ended.
    fn drop(&mut self) {
        if let Some(parts) = self.parts.take() {
            let abort = async { tokio::time::timeout(Duration::from_secs(2), parts.abort()).await };
            let _ = self.bucket.threads.run(abort);
        }
    }
}
