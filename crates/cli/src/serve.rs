//! `shardwell serve`.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use shardwell_checkpoint::{Access, Location};
use shardwell_server::{Config, EtcdConfig, Phase, Role, Server};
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
    let [stopping, leaving] = [(); 2].map(|()| Arc::new(AtomicBool::new(false)));
    signal_hook::flag::register(SIGINT, stopping.clone()).map_err(Failure::new)?;
    signal_hook::flag::register(SIGTERM, leaving.clone()).map_err(Failure::new)?;
    let (role, token) = (role(&serve)?, variable("SHARDWELL_TOKEN")?);
    let storage = match serve.storage {
        Some(root) => Access::Under(Location::parse(&root)?),
        None if serve.parent.is_some() => Access::Anywhere,
        None => Access::Nowhere,
    };
    let Serve { listen, advertise, max_memory, replicas, machine, .. } = serve;
    let server = Server::start(Config {
        role,
        listen,
        advertise,
        token,
        storage,
        max_memory,
        replicas,
        machine,
    })?;

    let mut known = Phase::Joining;
    while !stopping.load(Ordering::Relaxed)
        && !serve.parent.is_some_and(shardwell_launch::is_orphaned)
    {
        if leaving.swap(false, Ordering::Relaxed) && !serve.stay {
            server.leave();
        }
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

fn role(serve: &Serve) -> Result<Role, Failure> {
    let servers = serve.servers.map_or(serve.replicas.unwrap_or(1) as usize, usize::from);
    let Some(url) = serve.etcd.clone() else {
        return Ok(serve
            .join
            .clone()
            .map_or(Role::First { servers }, |coordinator| Role::Join { coordinator }));
    };
    let login = match (serve.etcd_user.clone(), variable("SHARDWELL_ETCD_PASSWORD")?) {
        (Some(_), None) | (None, Some(_)) => {
            return Err(Failure::wrong_call("--etcd-user and SHARDWELL_ETCD_PASSWORD go together"));
        }
        (user, password) => user.zip(password),
    };
    let (ca, identity) =
        (serve.etcd_ca.clone(), serve.etcd_cert.clone().zip(serve.etcd_key.clone()));
    Ok(Role::Elected { etcd: EtcdConfig { url, ca, identity, login }, servers })
}

/// An empty variable counts as unset.
pub(crate) fn variable(name: &str) -> Result<Option<String>, Failure> {
    let value = std::env::var_os(name).filter(|value| !value.is_empty()).map(|it| it.into_string());
    value.transpose().map_err(|_| Failure::wrong_call(format!("{name} is not UTF-8")))
}
