//! Requests from a client in the server's own process, answered on the client's thread.

use std::io;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, PoisonError, RwLock};
use std::time::Duration;

use shardwell_memory::Buffer;
use shardwell_wire::messages::Request;
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::transport::local::InProcess;
use tokio::runtime::Handle;
use tokio::time::timeout;

use super::dispatch::Payload;
use super::request::{Caller, Header, Shared, Transport};
use crate::transport::reply::Disconnect;

/// How long a call waits before it asks its caller whether to go on.
const PATIENT_FOR: Duration = Duration::from_millis(50);
/// Accepted connections are numbered from 1.
const NUMBER_IN_PROFILES: u64 = 0;

pub(crate) struct Direct {
    node_id: u64,
    pid: u32,
    /// A call holds the lock for reading, since it must not outlive the runtime's timers.
    running: RwLock<Option<(Handle, Arc<Shared>)>>,
}

impl Direct {
    pub(crate) fn new(node_id: u64, shared: Arc<Shared>) -> Self {
        Self { node_id, pid: std::process::id(), running: Some((Handle::current(), shared)).into() }
    }

    /// Ends the calls that are under way at their next wait, and takes no more.
    pub(crate) fn close(&self) {
        self.running.write().unwrap_or_else(PoisonError::into_inner).take();
    }
}

impl InProcess for Direct {
    fn is_node(&self, node_id: u64) -> bool {
        self.node_id == node_id && self.pid == std::process::id()
    }

    fn call(
        &self,
        request: Request,
        payload: &[&[u8]],
        gives_up: &mut dyn FnMut() -> bool,
    ) -> Option<(Answer, Buffer<u8>)> {
        let lock = || self.running.read().ok().filter(|running| running.is_some());
        let (runtime, shared) = lock()?.clone()?;
        let payload_bytes = payload.iter().map(|array| array.len()).sum();
        let header =
            Header { call: request.call?, state_version: request.state_version, payload_bytes };
        let mut slices = Slices { payload, reply: None };
        let mut caller = Caller::new(&shared, NUMBER_IN_PROFILES);
        let served = {
            let mut serving = std::pin::pin!(caller.serve(header, &mut slices));
            loop {
                let running = lock()?;
                let waited = runtime.block_on(async { timeout(PATIENT_FOR, &mut serving).await });
                // `gives_up` runs signal handlers, which may call this server or stop it.
                drop(running);
                match waited {
                    Ok(served) => break served,
                    Err(_) if gives_up() => return None,
                    Err(_) => {}
                }
            }
        };
        match served {
            Err(Disconnect::Refused(error)) => {
                Some((Answer::Refusal(error.into()), Buffer::default()))
            }
            Ok(()) | Err(Disconnect::Lost(_)) => slices.reply,
        }
    }
}

/// The caller's own arrays.
struct Slices<'a> {
    payload: &'a [&'a [u8]],
    reply: Option<(Answer, Buffer<u8>)>,
}

impl Transport for Slices<'_> {
    /// No peer can be slow.
    fn set_waiters(&mut self, _: Option<Arc<AtomicUsize>>) {}

    async fn read(&mut self, mut payload: &mut [u8]) -> io::Result<()> {
        for array in self.payload {
            payload.split_off_mut(..array.len()).expect("it was sized so").copy_from_slice(array);
        }
        Ok(())
    }

    async fn reply(&mut self, answer: Answer, arrays: &mut Payload) -> io::Result<()> {
        let arrays = match arrays {
            Payload::Own(buffer) => std::mem::take(buffer),
            Payload::Shared(bytes) => {
                Buffer::concat(&[bytes]).map_err(|_| io::ErrorKind::OutOfMemory)?
            }
        };
        self.reply = Some((answer, arrays));
        Ok(())
    }
}
