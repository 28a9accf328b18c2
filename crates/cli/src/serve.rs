//! `shardwell serve`.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use shardwell_checkpoint::{Access, Location};
use shardwell_server::{Config, Phase, Role, Server};
use signal_hook::consts::{SIGINT, SIGTERM};
use tracing::level_filters::LevelFilter;

use crate::arguments::Serve;
use crate::failure::Failure;

const TICK: Duration = Duration::from_millis(50);

pub(crate) fn serve(serve: Serve) -> Result<(), Failure> {
    // A launched server shares its terminal with the workers, and says only what is wrong.
    crate::logging::start(if serve.parent.is_some() {
        LevelFilter::WARN
    } else {
        LevelFilter::INFO
    })?;
    let signalled = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, signalled.clone()).map_err(Failure::new)?;
    }
    let role = match serve.join {
        Some(coordinator) => Role::Join { coordinator },
        None => Role::First { servers: serve.servers.unwrap_or(1).into() },
    };
    let token = variable("SHARDWELL_TOKEN")?;
    let storage = match serve.storage {
        Some(root) => Access::Under(Location::parse(&root)?),
        None if serve.parent.is_some() => Access::Anywhere,
        None => Access::Nowhere,
    };
    let Serve { listen, advertise, max_memory, .. } = serve;
    let server = Server::start(Config { role, listen, advertise, token, storage, max_memory })?;

    let mut known = Phase::Joining;
    while !signalled.load(Ordering::Relaxed)
        && !serve.parent.is_some_and(shardwell_launch::is_orphaned)
    {
        match server.wait(&known, TICK) {
            phase if phase == known => {}
            Phase::Failed(why) => return Err(Failure::new(why)),
            Phase::Stopped => break,
            phase => {
                crate::print(&format!("listening on {}", server.address()))?;
                known = phase;
            }
        }
    }
    tracing::info!("stopping");
    Ok(())
}

/// An empty variable counts as unset.
pub(crate) fn variable(name: &str) -> Result<Option<String>, Failure> {
    let value = std::env::var_os(name).filter(|value| !value.is_empty()).map(|it| it.into_string());
    value.transpose().map_err(|_| Failure::wrong_call(format!("{name} is not UTF-8")))
}
