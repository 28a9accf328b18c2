//! The folder of a launched cluster, in which each node has a data folder of its own.

use std::path::{Path, PathBuf};

use shardwell_server::{DataConfig, DataFolder};

use crate::error::LaunchError;

pub(crate) fn of_coordinator(root: &Path) -> Result<DataConfig, LaunchError> {
    if DataFolder::exists(root) {
        let why =
            format!("{root:?} is the data folder of a single server, not of a launched cluster");
        return Err(LaunchError::Invalid(why));
    }
    Ok(DataConfig::launched(root.join("coordinator")))
}

pub(crate) fn of_server(root: &Path, number: usize) -> PathBuf {
    root.join(format!("server-{number}"))
}

/// The folders of the servers that had not left when the cluster last ran.
pub(crate) fn in_use(root: &Path) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(root).into_iter().flatten().flatten();
    let servers = entries.filter(|it| it.file_name().as_encoded_bytes().starts_with(b"server-"));
    servers.map(|it| it.path()).filter(|folder| DataFolder::is_in_use(folder)).collect()
}
