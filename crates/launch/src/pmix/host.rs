//! The PMIx server, for MPI programs that run as workers on this machine.
#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::{null, null_mut};
use std::sync::mpsc::Sender;
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::process::{getgid, getuid};
use tempfile::TempDir;

use super::library::{
    Info, Library, OPERATION_SUCCEEDED, Proc, SUCCESS, Status, Value, c_string, call, padded,
    text_at,
};
use super::process_mapping;
use crate::error::{Ending, LaunchError, cannot};
use crate::events::{Event, Events};
use crate::worker::Variables;

/// The library has one server, and calls back from a thread of its own.
static SEEN: Mutex<Seen> = Mutex::new(Seen {
    connected: BTreeSet::new(),
    finalized: BTreeSet::new(),
    abort: None,
    wake: None,
});

struct Seen {
    connected: BTreeSet<usize>,
    finalized: BTreeSet<usize>,
    abort: Option<Ending>,
    wake: Option<Sender<Event>>,
}

fn seen() -> MutexGuard<'static, Seen> {
    SEEN.lock().unwrap_or_else(PoisonError::into_inner)
}

type Opaque = *mut c_void;
type Done = Option<unsafe extern "C" fn(Status, Opaque)>;
type Release = unsafe extern "C" fn(Opaque);
type Fenced = unsafe extern "C" fn(Status, *const u8, usize, Opaque, Release, Opaque);

#[repr(C)]
struct Callbacks {
    connected: extern "C" fn(&Proc, Opaque, Done, Opaque) -> Status,
    finalized: extern "C" fn(&Proc, Opaque, Done, Opaque) -> Status,
    abort: unsafe extern "C" fn(
        &Proc,
        Opaque,
        c_int,
        *const c_char,
        Opaque,
        usize,
        Done,
        Opaque,
    ) -> Status,
    fence: unsafe extern "C" fn(
        Opaque,
        usize,
        Opaque,
        usize,
        *const u8,
        usize,
        Fenced,
        Opaque,
    ) -> Status,
    /// Null entries for more callbacks than any version of the library has.
    others: [usize; 60],
}

static CALLBACKS: Callbacks = Callbacks { connected, finalized, abort, fence, others: [0; 60] };

extern "C" fn connected(client: &Proc, _: Opaque, _: Done, _: Opaque) -> Status {
    seen().connected.insert(client.rank as usize);
    OPERATION_SUCCEEDED
}

extern "C" fn finalized(client: &Proc, _: Opaque, _: Done, _: Opaque) -> Status {
    seen().finalized.insert(client.rank as usize);
    OPERATION_SUCCEEDED
}

unsafe extern "C" fn abort(
    client: &Proc,
    _: Opaque,
    status: c_int,
    message: *const c_char,
    _: Opaque,
    _: usize,
    done: Done,
    context: Opaque,
) -> Status {
    // SAFETY: the library passes a C string or none.
    let message = unsafe { text_at(message) };
    let why = format!("rank {} aborted with status {status} ({message:?})", client.rank);
    let mut seen = seen();
    // A status of 256 must not pass for success.
    seen.abort
        .get_or_insert(Ending { code: u32::from(status as u8).max(u32::from(status != 0)), why });
    seen.wake.iter().for_each(|wake| _ = wake.send(Event::Wake));
    // SAFETY: the library's own callback, with its own context.
    done.inspect(|done| unsafe { done(SUCCESS, context) });
    SUCCESS
}

/// Every rank is on this machine, so what its ranks brought is all that there is.
unsafe extern "C" fn fence(
    _: Opaque,
    _: usize,
    _: Opaque,
    _: usize,
    data: *const u8,
    bytes: usize,
    fenced: Fenced,
    context: Opaque,
) -> Status {
    unsafe extern "C" fn release(copy: Opaque) {
        // SAFETY: it is the box from below, and the library releases it once.
        drop(unsafe { Box::from_raw(copy.cast::<Vec<u8>>()) });
    }
    // SAFETY: `data` has that many bytes. The library reads the copy until it releases it.
    unsafe {
        let copy = if data.is_null() {
            Vec::new()
        } else {
            std::slice::from_raw_parts(data, bytes).to_vec()
        };
        let start = if copy.is_empty() { null() } else { copy.as_ptr() };
        let bytes = copy.len();
        fenced(SUCCESS, start, bytes, context, release, Box::into_raw(Box::new(copy)).cast());
    }
    SUCCESS
}

/// It ends with the process, and is never finalized: once a rank has died while it connected,
/// `PMIx_server_finalize` can lock freed memory and never return. All its files are in the folder.
pub(crate) struct Host {
    library: Library,
    namespace: [u8; 256],
    ranks: u32,
    folder: TempDir,
}

impl Host {
    /// Starts the server, and registers a job of so many ranks.
    pub(crate) fn start(ranks: u32, events: &Events) -> Result<Self, LaunchError> {
        let library = Library::open()?;
        let make = |within: &Path| tempfile::Builder::new().prefix("shardwell-").tempdir_in(within);
        let folder = make(Path::new("/dev/shm")).or_else(|_| make(&std::env::temp_dir()));
        let folder = folder.map_err(cannot("make a folder for PMIx"))?;
        let path = c_string(folder.path().as_os_str().as_bytes());
        let settings =
            ["pmix.srvr.tmpdir", "pmix.sys.tmpdir"].map(|key| Value::text(&path).named(key));
        seen().wake = Some(events.sender.clone());
        // SAFETY: the types are those of pmix_server.h, and the library copies what it keeps.
        unsafe {
            call!(library, PMIx_server_init(
                &CALLBACKS => *const Callbacks,
                settings.as_ptr() => *const Info,
                settings.len() => usize
            ))
        }?;
        let namespace = padded(&format!("shardwell.{}", std::process::id()));
        let host = Self { library, namespace, ranks, folder };
        host.register(&path).map(|()| host)
    }

    fn register(&self, folder: &CStr) -> Result<(), LaunchError> {
        let library = self.library;
        let node = c_string(rustix::system::uname().nodename().to_bytes());
        let list = c_string((0..self.ranks).map(|it| it.to_string()).collect::<Vec<_>>().join(","));
        let mapping = c_string(process_mapping(&vec![0; self.ranks as usize]));
        let mut nodes = null::<c_char>();
        let mut ranks = null::<c_char>();
        // SAFETY: the types are those of pmix_server.h. Without a callback, registering returns
        // once the library has copied all of it.
        unsafe {
            call!(library, PMIx_generate_regex(node.as_ptr() => *const c_char, &mut nodes => *mut *const c_char))?;
            call!(library, PMIx_generate_ppn(list.as_ptr() => *const c_char, &mut ranks => *mut *const c_char))?;
            let job = [
                Value::number(self.ranks).named("pmix.univ.size"),
                Value::number(self.ranks).named("pmix.job.size"),
                Value::number(self.ranks).named("pmix.max.size"),
                Value::number(self.ranks).named("pmix.local.size"),
                Value::number(0).named("pmix.appnum"),
                Value::text(folder).named("pmix.tmpdir"),
                Value::text(folder).named("pmix.nsdir"),
                Value::text(&list).named("pmix.lpeers"),
                Value::text(CStr::from_ptr(nodes)).named("pmix.nmap"),
                Value::text(CStr::from_ptr(ranks)).named("pmix.pmap"),
                Value::text(&mapping).named("pmix.anlmap"),
            ];
            call!(library, PMIx_server_register_nspace(
                self.namespace.as_ptr() => *const u8,
                self.ranks as c_int => c_int,
                job.as_ptr() => *const Info,
                job.len() => usize,
                None => Done,
                null_mut() => Opaque
            ))
        }
    }

    /// Registers a rank, and gives what leads its process to this server.
    pub(crate) fn variables(&self, rank: usize) -> Result<Variables, LaunchError> {
        let library = self.library;
        let client = Proc { namespace: self.namespace, rank: rank as u32 };
        let mut lines = null::<*const c_char>();
        // SAFETY: the types are those of pmix_server.h, and the list ends in a null.
        let lines: Vec<_> = unsafe {
            call!(library, PMIx_server_register_client(
                &client => *const Proc,
                getuid().as_raw() => u32,
                getgid().as_raw() => u32,
                null_mut() => Opaque,
                None => Done,
                null_mut() => Opaque
            ))?;
            call!(library, PMIx_server_setup_fork(&client => *const Proc, &mut lines => *mut *const *const c_char))?;
            let all = (0..).map_while(|at| (!lines.is_null()).then(|| *lines.add(at)));
            all.take_while(|line| !line.is_null()).map(|line| text_at(line)).collect()
        };
        let mut variables: Vec<_> = lines.iter().filter_map(|line| line.split_once('=')).collect();
        // Without this, Open MPI 4 silently runs each process as rank 0 of 1.
        variables.push(("OMPI_MCA_schizo", "ompi"));
        // Or it spins while it waits, on the core that the awaited rank needs.
        if std::thread::available_parallelism().is_ok_and(|cores| cores.get() < self.ranks as usize)
        {
            variables.push(("OMPI_MCA_mpi_oversubscribe", "1"));
        }
        // A killed rank leaves its shared memory behind, so that goes where we will remove it.
        let folder = self.folder.path().to_string_lossy();
        let places = ["OMPI_MCA_btl_vader_backing_directory", "OMPI_MCA_btl_sm_backing_directory"];
        let unset = places.into_iter().filter(|name| std::env::var_os(name).is_none());
        variables.extend(unset.map(|name| (name, &*folder)));
        Ok(variables.into_iter().map(|(name, value)| (name.into(), value.into())).collect())
    }

    /// Why the job cannot go on: an abort, or a rank that has left the others waiting.
    pub(crate) fn fault(&self, mut ended: impl Iterator<Item = usize>) -> Option<Ending> {
        let seen = seen();
        let deserter =
            ended.find(|rank| !seen.connected.is_empty() && !seen.finalized.contains(rank));
        let deserted = deserter.map(|rank| {
            let call = if seen.connected.contains(&rank) { "MPI_Finalize" } else { "MPI_Init" };
            Ending::failed(format!(
                "rank {rank} ended without calling {call}, which the others wait for"
            ))
        });
        seen.abort.clone().or(deserted)
    }
}
