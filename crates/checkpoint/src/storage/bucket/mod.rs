//! A prefix in S3, Google Cloud Storage or Azure.

mod claim;
mod http;
mod identity;
mod upload;

use std::sync::Arc;

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::azure::MicrosoftAzureBuilder;
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::path::Path as Key;
use object_store::{BackoffConfig, Error, ObjectMeta, ObjectStore, ObjectStoreExt, RetryConfig};
use shardwell_model::ErrorKind;
use shardwell_model::limits::STORAGE_RETRY_TIMEOUT;
use tokio::runtime::Runtime;

use self::claim::Renewed;
use self::http::{Connector, MOST_BACKOFF};
use self::identity::NoCredentials;
use self::upload::Writing;
use super::{Attempt, Backend, Claim, Fault, Listed, Listing, Upload};
use crate::Meter;
use crate::location::Cloud;

const NO_BUCKET: [&str; 2] = ["NoSuchBucket", "ContainerNotFound"];

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        let outermost: &dyn std::error::Error = &error;
        let mut causes = std::iter::successors(Some(outermost), |&cause| cause.source());
        if let Some(refusal) = causes.find_map(|cause| cause.downcast_ref::<NoCredentials>()) {
            return Self::Other(ErrorKind::Unauthorized, refusal.to_string());
        }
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
    fn runtime(&self) -> &Runtime {
        self.0.as_ref().expect("taken only when dropped")
    }

    fn run<T>(&self, work: impl Future<Output = T>) -> T {
        self.runtime().block_on(work)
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
        meter: Arc<Meter>,
    ) -> Result<Self, Box<dyn std::error::Error>> {
        // This fails only if a TLS provider is installed already.
        #[allow(deprecated, reason = "ring builds in a fraction of the time of aws-lc")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        runtime.worker_threads(2).thread_name("shardwell-cloud").enable_all();
        let threads = Arc::new(Threads(Some(runtime.build()?)));
        let connector = Connector(meter);
        // These retries are left with one case: an error in the body of a 200.
        let backoff = BackoffConfig { max_backoff: MOST_BACKOFF, ..Default::default() };
        let retry =
            RetryConfig { backoff, max_retries: 1000, retry_timeout: STORAGE_RETRY_TIMEOUT };
        let store: Arc<dyn ObjectStore> = match cloud {
            Cloud::S3 => {
                let builder = AmazonS3Builder::from_env().with_bucket_name(name);
                let mut builder = threads.run(identity::with_profile(builder))?;
                // As with AWS's own tools, an endpoint that says http means it.
                let keys = [AmazonS3ConfigKey::S3Endpoint, AmazonS3ConfigKey::Endpoint];
                let endpoint = keys.iter().find_map(|key| builder.get_config_value(key));
                if endpoint.is_some_and(|it| it.starts_with("http://")) {
                    builder = builder.with_allow_http(true);
                }
                Arc::new(builder.with_retry(retry).with_http_connector(connector).build()?)
            }
            Cloud::Google => {
                let builder = GoogleCloudStorageBuilder::from_env().with_bucket_name(name);
                Arc::new(builder.with_retry(retry).with_http_connector(connector).build()?)
            }
            Cloud::Azure => {
                let builder = MicrosoftAzureBuilder::from_env().with_container_name(name);
                Arc::new(builder.with_retry(retry).with_http_connector(connector).build()?)
            }
        };
        Ok(Self { store, prefix, threads })
    }

    fn key(&self, path: &str) -> Key {
        self.prefix.parts().chain(Key::from(path).parts()).collect()
    }
}

impl Backend for Bucket {
    fn list(&self, folder: &str) -> Attempt<Listing> {
        let found = self.threads.run(self.store.list_with_delimiter(Some(&self.key(folder))))?;
        let name = |key: &Key| key.filename().unwrap_or_default().to_owned();
        let listed = |object: &ObjectMeta| Listed {
            name: name(&object.location),
            bytes: object.size,
            changed_micros: object.last_modified.timestamp_micros() as u64,
            version: object.e_tag.clone(),
        };
        Ok(Listing {
            files: found.objects.iter().map(listed).collect(),
            folders: found.common_prefixes.iter().map(name).collect(),
        })
    }

    fn claim(&self, draft: &str) -> Attempt<Option<Box<dyn Claim>>> {
        Ok(Some(Box::new(Renewed::new(self.clone(), self.key(draft)))))
    }

    fn break_dead_claim(&self, _: &str, listing: &Listing) -> Attempt<bool> {
        Ok(claim::has_expired(listing))
    }

    // A store has no folders: a prefix exists while an object has it.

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
        Ok(Box::new(Writing::new(self.clone(), self.key(file))))
    }

    fn delete(&self, file: &str) -> Attempt<()> {
        Ok(self.threads.run(self.store.delete(&self.key(file)))?)
    }
}
