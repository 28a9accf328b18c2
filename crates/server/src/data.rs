//! Finds and opens a node's data folder, and names what is in it beside the log.

use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::sync::Arc;

use shardwell_wal::DataFolder;

use crate::config::{Config, DataConfig, StartError};
use crate::stored_state::{StateCopy, StateFile};
use crate::transport::address;

const MOST_PORTS_TRIED: usize = 64;

fn path(data: &DataConfig, address: SocketAddr) -> PathBuf {
    if data.is_by_port { data.folder.join(address.port().to_string()) } else { data.folder.clone() }
}

/// Empty unless the folder is that of a server in a cluster without etcd.
pub(crate) fn state_copy(folder: &DataFolder) -> Result<StateCopy, StartError> {
    let copy = StateCopy::open(folder.path().join("state.copy"));
    if folder.cluster_id() == 0 && copy.get().is_some() {
        // The server was cut short as it left its cluster.
        copy.remove().map_err(StartError::Data)?;
    }
    Ok(copy)
}

/// The file in which a fixed coordinator keeps the cluster's state. One that is damaged or missing
/// is left for the servers' copies to mend, unless this node's own rows could then not be placed.
pub(crate) fn state_file(folder: &DataFolder, copy: &StateCopy) -> Result<StateFile, StartError> {
    let path = folder.path().join("state");
    let coordinator = copy.get().and_then(|state| state.coordinator);
    let can_mend =
        folder.cluster_id() == 0 || coordinator.is_some_and(|it| it.node_id == folder.node_id());
    match StateFile::open(path.clone()) {
        Ok(file) if file.state().is_some() || can_mend => Ok(file),
        Ok(_) => Err(StartError::Data(format!(
            "{:?} holds a server's rows and no file `state`. If it was the coordinator, put that back. \
             Otherwise start it with the --join or --etcd that it had, or with another --data",
            folder.path()
        ))),
        Err(why) if can_mend => {
            tracing::error!("{why}; it is kept as `state.damaged`, and mended from the servers");
            std::fs::rename(&path, path.with_extension("damaged")).map_err(|error| {
                StartError::Data(format!("{why}, and cannot be moved: {error}"))
            })?;
            Ok(StateFile::empty(path))
        }
        Err(why) => Err(StartError::Data(format!(
            "{why}. Put a sound folder back, or start with an empty one, which gets the state and the \
             replicas that other servers have"
        ))),
    }
}

pub(crate) fn cold_file(folder: &DataFolder) -> PathBuf {
    folder.path().join("cold")
}

pub(crate) fn federations(folder: &DataFolder) -> PathBuf {
    folder.path().join("federations")
}

/// A port that the system picks is never one that some earlier server's folder is named after.
pub(crate) fn bind(config: &Config) -> Result<(TcpListener, SocketAddr), StartError> {
    let is_picked = config.listen.rsplit(':').next().is_some_and(|port| port.parse() == Ok(0u16));
    let by_port = config.data.as_ref().filter(|data| data.is_by_port && is_picked);
    let mut passed_over = Vec::new();
    while passed_over.len() < MOST_PORTS_TRIED {
        let (listener, address) = address::bind(&config.listen, config.token.is_some())?;
        if by_port.is_none_or(|data| !path(data, address).exists()) {
            return Ok((listener, address));
        }
        passed_over.push(listener);
    }
    let folder = &by_port.expect("it passed ports over").folder;
    Err(StartError::Invalid(format!("most free ports have a folder in {folder:?}; give --data")))
}

pub(crate) fn open(
    config: &Config,
    address: SocketAddr,
) -> Result<Option<Arc<DataFolder>>, StartError> {
    let Some(data) = &config.data else { return Ok(None) };
    let advice = if data.is_by_port { "; give another folder with --data" } else { "" };
    let folder = DataFolder::open(&path(data, address))
        .map_err(|why| StartError::Data(format!("{why}{advice}")))?;
    Ok(Some(folder.into()))
}
