//! The rendezvous store, where the leader publishes its addresses and the token for the other tasks.

use std::fs::{self, DirBuilder};
use std::io::{self, Write};
use std::net::SocketAddr;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use crate::error::{LaunchError, cannot};
use crate::pmix;

#[derive(Clone)]
pub(super) struct LeaderContact {
    pub(super) token: Option<String>,
    /// Tells a task whether it shares the leader's loopback interface.
    pub(super) loopback_id: String,
    /// First the address for tasks on the leader's machine, and then those for other machines.
    pub(super) addresses: Vec<SocketAddr>,
}

impl LeaderContact {
    fn write(&self) -> String {
        let head = [self.token.clone().unwrap_or_default(), self.loopback_id.clone()];
        head.into_iter()
            .chain(self.addresses.iter().map(|it| it.to_string()))
            .collect::<Vec<_>>()
            .join("\n")
    }

    fn read(text: &str) -> Option<Self> {
        let mut lines = text.lines();
        let token = Some(lines.next()?.into());
        let loopback_id = lines.next()?.into();
        let addresses: Vec<_> = lines.map(str::parse).collect::<Result<_, _>>().ok()?;
        (!addresses.is_empty()).then_some(Self { token, loopback_id, addresses })
    }
}

#[derive(Clone)]
pub(super) enum RendezvousStore {
    Pmix(pmix::Client),
    /// A shared folder. What an earlier run left there leads to no leader that knows its token.
    Folder(PathBuf),
    /// The launcher's environment tells every task where the leader is.
    Fixed(LeaderContact),
}

const FILE: &str = "leader";

impl RendezvousStore {
    pub(super) fn publish(&self, contact: &LeaderContact) -> Result<(), LaunchError> {
        match self {
            Self::Pmix(client) => client.publish(&contact.write()),
            Self::Fixed(_) => Ok(()),
            Self::Folder(folder) => {
                let write = || {
                    DirBuilder::new().mode(0o700).create(folder).or_else(|error| {
                        match error.kind() {
                            io::ErrorKind::AlreadyExists => check_private(folder),
                            _ => Err(error),
                        }
                    })?;
                    let mut file = tempfile::NamedTempFile::new_in(folder)?;
                    file.write_all(contact.write().as_bytes())?;
                    file.as_file().sync_all()?;
                    file.persist(folder.join(FILE)).map(drop).map_err(io::Error::from)
                };
                write().map_err(cannot(format!("meet in {folder:?}, which --meet-in can move")))
            }
        }
    }

    /// With PMIx, this can block for ever.
    pub(super) fn fetch(&self) -> Result<LeaderContact, String> {
        let text = match self {
            Self::Fixed(contact) => return Ok(contact.clone()),
            Self::Pmix(client) => client.fetch().map_err(|error| error.to_string())?,
            Self::Folder(folder) => {
                // Opening a folder makes NFS forget that a name in it was absent.
                let _ = [folder.parent().unwrap_or(folder), folder].map(fs::read_dir);
                let text =
                    check_private(folder).and_then(|()| fs::read_to_string(folder.join(FILE)));
                text.map_err(|error| {
                    format!(
                        "{folder:?}: {error}; every node must see the folder that --meet-in names"
                    )
                })?
            }
        };
        LeaderContact::read(&text).ok_or_else(|| "its address makes no sense".into())
    }

    /// Lets go of the store. The leader, which closes it last, also removes what it published.
    pub(super) fn close(self, leads: bool) {
        match self {
            Self::Pmix(client) => client.finish(),
            Self::Folder(folder) if leads && check_private(&folder).is_ok() => {
                let _ = fs::remove_file(folder.join(FILE)).and_then(|()| fs::remove_dir(folder));
            }
            _ => {}
        }
    }
}

fn check_private(folder: &Path) -> io::Result<()> {
    let found = fs::symlink_metadata(folder)?;
    match found.is_dir()
        && found.uid() == rustix::process::geteuid().as_raw()
        && found.mode() & 0o077 == 0
    {
        true => Ok(()),
        false => Err(io::Error::other("it is not a folder of this user's alone")),
    }
}
