//! Who this process is to an object store, where its environment has no keys.

use std::error::Error;
use std::sync::Arc;

use async_trait::async_trait;
use http::HeaderMap;
use object_store::CredentialProvider;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Setting, AwsCredential};
use reqsign_aws_core::{Credential, DefaultCredentialProvider, SharedConfig};
use reqsign_command_execute_tokio::TokioCommandExecute;
use reqsign_core::{Context, OsEnv, ProvideCredential, SigningCredential};
use reqsign_crypto_rustcrypto::RustCryptoProvider;
use reqsign_file_read_tokio::TokioFileRead;
use reqsign_http_send_reqwest::ReqwestHttpSend;
use shardwell_model::limits::STORAGE_RETRY_TIMEOUT;
use tokio::sync::Mutex;
use tokio::time::timeout;

/// Set to `true`, it keeps this process from asking any cloud's metadata service for credentials.
const METADATA_DISABLED: &str = "AWS_EC2_METADATA_DISABLED";
/// The metadata services of AWS, Google and Azure each demand one of these headers.
const METADATA_HEADERS: [&str; 3] =
    ["x-aws-ec2-metadata-token-ttl-seconds", "metadata-flavor", "metadata"];
/// A profile that has one of these settings is a source of credentials.
const CREDENTIAL_SETTINGS: [&str; 5] =
    ["aws_access_key_id", "role_arn", "credential_process", "sso_session", "sso_start_url"];

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct NoCredentials(String);

/// Refuses a request to a metadata service if the user has turned those off, as AWS's own tools do.
pub(super) fn check_allowed(headers: &HeaderMap) -> Result<(), NoCredentials> {
    let is_for_metadata = METADATA_HEADERS.iter().any(|&name| headers.contains_key(name));
    let is_disabled =
        || std::env::var(METADATA_DISABLED).is_ok_and(|it| it.eq_ignore_ascii_case("true"));
    if is_for_metadata && is_disabled() {
        return Err(NoCredentials(format!(
            "there are no credentials; give the servers keys or a profile, or unset \
             {METADATA_DISABLED} to use their machines' cloud identity"
        )));
    }
    Ok(())
}

/// Refuses a value that no request's header could carry, or that has more than its writer meant.
fn check_value(name: &str, value: &str) -> Result<(), String> {
    if value.bytes().all(|byte| byte.is_ascii_graphic()) && !value.starts_with(['"', '\'']) {
        return Ok(());
    }
    Err(format!(
        "the AWS {name} must be plain ASCII, with no quotes, spaces or comment on its line"
    ))
}

/// Takes from the profile in `~/.aws` what the environment has not set, as AWS's own tools do.
pub(super) async fn with_profile(
    mut builder: AmazonS3Builder,
) -> Result<AmazonS3Builder, Box<dyn Error>> {
    let context = Context::new().with_env(OsEnv).with_file_read(TokioFileRead);
    let profile = SharedConfig::new().load(&context).await?;
    if let Some(region) = profile.region() {
        builder = builder.with_region(region);
    }
    for (name, setting) in [
        ("region", Setting::Region),
        ("access key id", Setting::AccessKeyId),
        ("session token", Setting::Token),
    ] {
        check_value(name, &builder.get_config_value(&setting).unwrap_or_default())?;
    }
    let has = |builder: &AmazonS3Builder, setting| builder.get_config_value(&setting).is_some();
    if let Some(endpoint) = profile.endpoint_url()
        && !has(&builder, Setting::Endpoint)
    {
        builder = builder.with_endpoint(endpoint);
    }
    let is_named = context.env_var("AWS_PROFILE").is_some();
    if has(&builder, Setting::AccessKeyId)
        || has(&builder, Setting::WebIdentityTokenFile) && !is_named
    {
        return Ok(builder);
    }
    let has_any = |settings: &[&str]| settings.iter().any(|name| profile.get(name).is_some());
    if !has_any(&CREDENTIAL_SETTINGS) {
        if has_any(&["AWS_ACCESS_KEY_ID"]) {
            let name = profile.name();
            return Err(format!("the AWS profile {name:?} must name its keys in lower case").into());
        }
        if is_named && !has_any(&["region", "endpoint_url"]) {
            return Err(format!("the AWS profile {:?} is missing or empty", profile.name()).into());
        }
        return Ok(builder);
    }
    let context = context
        .with_http_send(ReqwestHttpSend::new(reqwest::Client::builder().build()?))
        .with_command_execute(TokioCommandExecute)
        .with_crypto(RustCryptoProvider::new());
    Ok(builder.with_credentials(Arc::new(ProfileCredentials {
        name: profile.name().into(),
        provider: DefaultCredentialProvider::builder().no_env().no_ecs().no_imds().build(),
        context,
        current: Mutex::default(),
    })))
}

/// A profile's keys, or those of its role, its process or its single sign-on.
#[derive(Debug)]
struct ProfileCredentials {
    name: String,
    provider: DefaultCredentialProvider,
    context: Context,
    current: Mutex<Credential>,
}

impl ProfileCredentials {
    async fn fetch(&self) -> Result<Credential, Box<dyn Error>> {
        let fetching = self.provider.provide_credential(&self.context);
        let fetched = timeout(STORAGE_RETRY_TIMEOUT, fetching).await??;
        let fetched = fetched.filter(|keys| !keys.access_key_id.is_empty());
        let keys =
            fetched.ok_or("its keys are incomplete, or its process or web identity failed")?;
        check_value("access key id", &keys.access_key_id)?;
        check_value("session token", keys.session_token.as_deref().unwrap_or_default())?;
        Ok(keys)
    }
}

#[async_trait]
impl CredentialProvider for ProfileCredentials {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let mut current = self.current.lock().await;
        if !current.is_valid() {
            *current = self.fetch().await.map_err(|error| {
                let why = format!("the AWS profile {:?} gives no credentials: {error}", self.name);
                object_store::Error::Generic { store: "S3", source: NoCredentials(why).into() }
            })?;
        }
        Ok(Arc::new(AwsCredential {
            key_id: current.access_key_id.clone(),
            secret_key: current.secret_access_key.clone(),
            token: current.session_token.clone(),
        }))
    }
}
