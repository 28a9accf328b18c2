//! The commands that tell a running cluster what to do.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use shardwell::internal::Internal;
use shardwell::{Cluster, Options};

use crate::arguments::{Federation, Target};
use crate::failure::Failure;

impl Target {
    pub(crate) fn options(&self) -> Result<Options, Failure> {
        let token = shardwell_wire::transport::find_token(self.token_file.as_deref())
            .map_err(Failure::wrong_call)?;
        let options = Options::from_env().with_token(token.unwrap_or_default());
        Ok(self.tls_ca.iter().fold(options, Options::with_tls_ca))
    }

    pub(crate) fn connect(&self) -> Result<Cluster, Failure> {
        Ok(Cluster::connect_running(&self.address, self.options()?)?)
    }
}

pub(crate) fn drain(target: &Target, server: &str, force: bool) -> Result<(), Failure> {
    Ok(target.connect()?.drain(server, force)?)
}

pub(crate) fn federation(command: Federation) -> Result<(), Failure> {
    let (Federation::Enroll(given) | Federation::Revoke(given)) = &command;
    let federation = given.target.connect()?.open_federation(&given.name)?;
    match command {
        Federation::Enroll(it) => crate::print(&federation.enroll(&it.client)?),
        Federation::Revoke(it) => Ok(federation.revoke(&it.client)?),
    }
}

pub(crate) fn stop(target: &Target) -> Result<(), Failure> {
    match &Cluster::stop_at(&target.address, target.options()?)?[..] {
        [] => Ok(()),
        errors => {
            let lines: Vec<_> = errors.iter().map(ToString::to_string).collect();
            Err(Failure::new(format!("stopped all but these:\n{}", lines.join("\n"))))
        }
    }
}

pub(crate) fn profile(target: &Target, length: Duration, out: &Path) -> Result<(), Failure> {
    let cluster = target.connect()?;
    let interrupted = Arc::new(AtomicBool::new(false));
    signal_hook::flag::register(signal_hook::consts::SIGINT, interrupted.clone())
        .map_err(Failure::new)?;
    let profile = cluster.profile(out)?;
    let start = Instant::now();
    eprintln!("recording for {length:?}");
    while start.elapsed() < length && !interrupted.load(Ordering::Relaxed) {
        std::thread::sleep(Duration::from_millis(10));
    }
    crate::print(&format!("wrote {} requests to {}", profile.finish()?, out.display()))
}
