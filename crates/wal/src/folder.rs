//! The data folder: its format, its lock, and whose data it holds.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use rustix::fs::{FallocateFlags, FlockOperation, fallocate, fcntl_lock};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use shardwell_model::random_u64;
use xxhash_rust::xxh3::xxh3_64;

use crate::segment::Place;

const FORMAT: u32 = 1;
const IDENTITY: &str = "shardwell.json";
const LOCK: &str = "lock";
const MOST_INCARNATIONS: usize = 1024;
/// Holds room that is given back at each start, which must write a little even on a full disk.
const RESERVE: &str = "reserve";
const RESERVE_BYTES: u64 = 2 << 20;
const DRAFT_PREFIX: &str = ".draft";
/// A server that was killed holds its lock until the system has taken back its memory.
const LOCK_TIMEOUT: Duration = Duration::from_secs(3);

/// The folders that this process has locked. A lock from `fcntl` is not inherited by a fork, which
/// is why it is used, but it excludes only other processes.
static LOCKED: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());

#[derive(Deserialize)]
struct Versioned {
    format: u32,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Identity {
    format: u32,
    node_id: u64,
    /// 0 until the node has met its cluster, and after it has left.
    cluster_id: u64,
    /// The last that the cluster has let in, and those that have asked since. If the cluster knows
    /// the node by another, this folder is an old copy.
    incarnations: Vec<u64>,
    /// The last start of its fixed coordinator that it has seen: the start's number, and its stamp.
    coordinator_start: [u64; 2],
    checksum: u64,
}

impl Identity {
    fn own_checksum(&self) -> u64 {
        let numbers =
            [&[self.node_id, self.cluster_id], &self.coordinator_start, &self.incarnations[..]];
        xxh3_64(bytemuck::cast_slice(&numbers.concat()))
    }

    fn read(folder: &Path) -> io::Result<Option<Self>> {
        let bytes = match fs::read(folder.join(IDENTITY)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            read => read?,
        };
        let damaged = || io::Error::other(format!("its {IDENTITY} is damaged"));
        let Versioned { format } = serde_json::from_slice(&bytes).map_err(|_| damaged())?;
        if format != FORMAT {
            return Err(io::Error::other(format!("it has format {format}; upgrade Shardwell")));
        }
        let found: Self = serde_json::from_slice(&bytes).map_err(|_| damaged())?;
        if found.checksum != found.own_checksum() {
            return Err(damaged());
        }
        Ok(Some(found))
    }

    fn write(&self, folder: &Path) -> io::Result<()> {
        replace_file(
            &folder.join(IDENTITY),
            &serde_json::to_vec(&Self { checksum: self.own_checksum(), ..self.clone() })?,
        )
    }
}

/// A folder that this process alone uses, until it is dropped or unlocked.
pub struct DataFolder {
    path: PathBuf,
    identity: Mutex<Identity>,
    lock: Mutex<Option<Lock>>,
}

impl DataFolder {
    /// Makes the folder if need be.
    pub fn open(path: &Path) -> Result<Self, String> {
        Self::open_or_make(path).map_err(|error| format!("cannot keep data in {path:?}: {error}"))
    }

    fn open_or_make(path: &Path) -> io::Result<Self> {
        make_folder(path)?;
        let path = path.canonicalize()?;
        if Identity::read(&path)?.is_none() {
            check_unused(&path)?;
        }
        fs::set_permissions(&path, Permissions::from_mode(0o700))?;
        let lock = Lock::take(&path)?;
        let _ = fs::remove_file(path.join(RESERVE));
        let new =
            || Identity { format: FORMAT, node_id: random_u64().max(1), ..Identity::default() };
        let mut identity = Identity::read(&path)?.unwrap_or_else(new);
        let Identity { cluster_id, ref mut incarnations, .. } = identity;
        if incarnations.len() == MOST_INCARNATIONS {
            incarnations.remove(1);
        }
        incarnations.push(random_u64().max(1));
        identity.write(&path)?;
        let folder = Self { path, identity: identity.into(), lock: Some(lock).into() };
        if cluster_id == 0 {
            // A server may have been cut short as it left its cluster.
            folder.remove_log().map_err(io::Error::other)?;
        }
        Ok(folder)
    }

    /// Whether a node has ever been started with a folder.
    pub fn exists(path: &Path) -> bool {
        path.join(IDENTITY).exists()
    }

    /// Whether a folder is that of a node which has not left its cluster.
    pub fn is_in_use(path: &Path) -> bool {
        Identity::read(path).map_or(true, |found| found.is_some_and(|it| it.cluster_id != 0))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn node_id(&self) -> u64 {
        self.identity().node_id
    }

    /// 0 if it holds no cluster's data.
    pub fn cluster_id(&self) -> u64 {
        self.identity().cluster_id
    }

    /// The last is this process's.
    pub fn incarnations(&self) -> Vec<u64> {
        self.identity().incarnations.clone()
    }

    fn identity(&self) -> MutexGuard<'_, Identity> {
        self.identity.lock().expect("nothing panics under it")
    }

    /// Says that a cluster knows this process's incarnation, or with 0 that the node has left.
    pub fn note_admitted(&self, cluster_id: u64) -> Result<(), String> {
        self.change(|identity| {
            identity.cluster_id = cluster_id;
            identity.incarnations.drain(..identity.incarnations.len() - 1);
        })?;
        self.reserve_room();
        Ok(())
    }

    /// On a disk that is nearly full it takes less, and leaves as much again.
    fn reserve_room(&self) {
        let file =
            File::options().append(true).create(true).mode(0o600).open(self.path.join(RESERVE));
        let free = rustix::fs::statvfs(&self.path).map_or(0, |disk| disk.f_bavail * disk.f_frsize);
        if let Ok(file) = file {
            let _ = fallocate(file, FallocateFlags::KEEP_SIZE, 0, RESERVE_BYTES.min(free / 2));
        }
    }

    pub fn coordinator_start(&self) -> [u64; 2] {
        self.identity().coordinator_start
    }

    pub fn note_coordinator_start(&self, start: [u64; 2]) -> Result<(), String> {
        self.change(|identity| identity.coordinator_start = start)
    }

    fn change(&self, change: impl FnOnce(&mut Identity)) -> Result<(), String> {
        let mut identity = self.identity();
        let mut new = identity.clone();
        change(&mut new);
        if new != *identity {
            new.write(&self.path).map_err(|error| self.cannot_write(error))?;
            *identity = new;
        }
        Ok(())
    }

    fn cannot_write(&self, error: io::Error) -> String {
        format!("cannot write in {:?}: {error}", self.path)
    }

    /// Where the log is. `boot` must differ after the machine has been started again.
    pub fn log(&self, boot: &str) -> Place {
        Place {
            folder: self.path.join("log"),
            seed: self.node_id(),
            boot: xxh3_64(boot.as_bytes()),
        }
    }

    pub fn remove_log(&self) -> Result<(), String> {
        let removed = match fs::remove_dir_all(self.log("").folder) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed.and_then(|()| sync_folder(&self.path)),
        };
        removed.map_err(|error| self.cannot_write(error))
    }

    pub fn unlock(&self) {
        self.lock.lock().expect("nothing panics under it").take();
    }
}

/// Refuses to take over, and to make private, a folder that holds something else.
fn check_unused(path: &Path) -> io::Result<()> {
    for entry in fs::read_dir(path)? {
        let name = entry?.file_name();
        let is_ours = name == LOCK || name.as_encoded_bytes().starts_with(DRAFT_PREFIX.as_bytes());
        if !is_ours && name != "lost+found" {
            let why = format!("it holds {name:?} and no {IDENTITY}; give a new or empty folder");
            return Err(io::Error::other(why));
        }
    }
    Ok(())
}

struct Lock {
    folder: PathBuf,
    file: Option<File>,
}

impl Lock {
    fn take(folder: &Path) -> io::Result<Self> {
        let in_use = || io::Error::other("another server is using it");
        if !LOCKED.lock().expect("nothing panics under it").insert(folder.into()) {
            return Err(in_use());
        }
        let mut lock = Self { folder: folder.into(), file: None };
        let file = File::options().append(true).create(true).mode(0o600).open(folder.join(LOCK))?;
        let start = Instant::now();
        loop {
            match fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive) {
                Ok(()) => break,
                Err(Errno::AGAIN | Errno::ACCESS) if start.elapsed() < LOCK_TIMEOUT => {
                    std::thread::sleep(Duration::from_millis(20));
                }
                Err(Errno::AGAIN | Errno::ACCESS) => return Err(in_use()),
                Err(error) => return Err(error.into()),
            }
        }
        lock.file = Some(file);
        Ok(lock)
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // Closing any of the process's descriptors of the file would end a later lock too.
        self.file = None;
        LOCKED.lock().expect("nothing panics under it").remove(&self.folder);
    }
}

/// Makes a private folder and its missing parents, so that they outlast a power cut.
pub(crate) fn make_folder(path: &Path) -> io::Result<()> {
    let path = std::path::absolute(path)?;
    let missing = path.ancestors().take_while(|folder| !folder.exists()).count();
    DirBuilder::new().recursive(true).mode(0o700).create(&path)?;
    path.ancestors().skip(1).take(missing).try_for_each(sync_folder)
}

pub(crate) fn sync_folder(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

/// Gives a private file new contents, whole or not at all, that outlast a power cut.
pub fn replace_file(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let folder = path.parent().expect("a file is in a folder");
    make_folder(folder)?;
    let mut draft = tempfile::Builder::new().prefix(DRAFT_PREFIX).tempfile_in(folder)?;
    draft.write_all(bytes)?;
    draft.as_file().sync_all()?;
    draft.persist(path)?;
    sync_folder(folder)
}
