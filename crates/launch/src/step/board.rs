//! Where the leader leaves its addresses and the token, for the other tasks.

use std::fs::{self, DirBuilder};
use std::io::{self, Write};
use std::net::SocketAddr;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use crate::{LaunchError, cannot, pmix};

#[derive(Clone)]
pub(super) struct Invitation {
    pub(super) token: Option<String>,
    /// Of the leader's machine.
    pub(super) loopback_id: String,
    /// For a task on that machine, and then those for the others.
    pub(super) addresses: Vec<SocketAddr>,
}

impl Invitation {
    fn write(&self) -> String {
        let head = [self.token.clone().unwrap_or_default(), self.loopback_id.clone()];
        head.into_iter()
            .chain(self.addresses.iter().map(|it| it.to_string()))
            .collect::<Vec<_>>()
            .join("\n")
    }

    fn read(text: &str) -> Option<Self> {
        let mut lines = text.lines();
        let (token, loopback_id) = (Some(lines.next()?.into()), lines.next()?.into());
        let addresses: Vec<_> = lines.map(str::parse).collect::<Result<_, _>>().ok()?;
        (!addresses.is_empty()).then_some(Self { token, loopback_id, addresses })
    }
}

#[derive(Clone)]
pub(super) enum Board {
    Pmix(pmix::Client),
    /// It may hold an earlier job's invitation, which leads to no leader that knows its token.
    Folder(PathBuf),
    /// Every task knows it from the start.
    Fixed(Invitation),
}

const FILE: &str = "leader";

impl Board {
    pub(super) fn post(&self, invitation: &Invitation) -> Result<(), LaunchError> {
        match self {
            Self::Pmix(client) => client.publish(&invitation.write()),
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
                    file.write_all(invitation.write().as_bytes())?;
                    file.as_file().sync_all()?;
                    file.persist(folder.join(FILE)).map(drop).map_err(io::Error::from)
                };
                write().map_err(cannot(format!("meet in {folder:?}, which --meet-in can move")))
            }
        }
    }

    /// It may wait without end.
    pub(super) fn look(&self) -> Result<Invitation, String> {
        let text = match self {
            Self::Fixed(invitation) => return Ok(invitation.clone()),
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
        Invitation::read(&text).ok_or_else(|| "its address makes no sense".into())
    }

    /// The leader does this once no task will look any more.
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
