//! Files that the coordinator keeps in slot 0, where any successor finds them. Every call blocks.
//!
//! The blob `files/NAME` is a [`Head`] and a file's first bytes. The rest is in `parts/NAME/ID/N`. A
//! write puts its parts under a new id, and then one step replaces the head and removes older parts.

use std::sync::{Arc, Mutex, mpsc};

use bytemuck::{bytes_of, pod_read_unaligned};
use shardwell_memory::Buffer;
use shardwell_model::limits::{MAX_BLOB_BYTES, STALL_TIMEOUT};
use shardwell_model::{Error, SlotSet};
use shardwell_wire::messages::Blob;
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::request::Call;
use tokio::runtime::Handle;
use tokio::time::timeout;

use super::dispatcher::{Dispatcher, Undelivered};
use super::state::ClusterState;
use crate::cluster::peers::Peers;
use crate::memory::no_buffer;
use crate::sync::lock;
use crate::transport::reply::copy;

/// The format, the two numbers of the parts' id, and the file's length.
type Head = [u64; 4];
const FORMAT: u64 = 1;
const PART_BYTES: usize = MAX_BLOB_BYTES - size_of::<Head>();
/// It sorts after all that follows a prefix in a key.
const LAST: char = '~';

pub(crate) struct Files {
    dispatcher: Arc<Dispatcher>,
    runtime: Handle,
    /// That of the last step. It is held through a call, so that steps arrive in order.
    serial: Mutex<u64>,
}

fn parts_of(name: &str, term: u64, serial: u64) -> String {
    format!("parts/{name}/{term:016x}{serial:016x}")
}

impl Files {
    pub(super) fn new(cluster: Arc<ClusterState>, peers: Arc<Peers>) -> Self {
        let dispatcher = Arc::new(Dispatcher { cluster, peers });
        Self { dispatcher, runtime: Handle::current(), serial: Mutex::default() }
    }

    fn term(&self) -> u64 {
        self.dispatcher.cluster.published().state.term
    }

    /// After an error, the file is whole as it was or as it is given.
    pub(crate) fn write(&self, name: &str, bytes: &[u8]) -> Result<(), Error> {
        let serial = &mut *lock(&self.serial);
        let head: Head = [FORMAT, self.term(), *serial, bytes.len() as u64];
        let own_parts = parts_of(name, head[1], head[2]);
        let (first, rest) = bytes.split_at(bytes.len().min(PART_BYTES));
        for (number, part) in rest.chunks(PART_BYTES).enumerate() {
            let put = Blob { key: format!("{own_parts}/{number:08x}"), ..Blob::default() };
            if let Err(error) = self.step(serial, put, copy(part)?) {
                // They would keep the room that the next try needs.
                let _ = self.remove_prefix(serial, own_parts);
                return Err(error);
            }
        }
        let commit = Blob {
            key: format!("files/{name}"),
            remove_from: format!("parts/{name}/"),
            remove_to: own_parts,
            ..Blob::default()
        };
        let first = Buffer::concat(&[bytes_of(&head), first]).map_err(no_buffer)?;
        self.step(serial, commit, first).map(drop)
    }

    pub(crate) fn read(&self, name: &str) -> Result<Option<Vec<u8>>, Error> {
        let serial = &mut *lock(&self.serial);
        let Some(first) = self.get(serial, format!("files/{name}"))? else { return Ok(None) };
        let unreadable = || Error::corrupt(name, "it is damaged, or of a newer release");
        let (head, first) = first.split_at_checked(size_of::<Head>()).ok_or_else(unreadable)?;
        let [FORMAT, term, written, length] = pod_read_unaligned::<Head>(head) else {
            return Err(unreadable());
        };
        let mut bytes = first.to_vec();
        for number in 0..(length as usize).saturating_sub(1) / PART_BYTES {
            let key = format!("{}/{number:08x}", parts_of(name, term, written));
            bytes.extend_from_slice(&self.get(serial, key)?.ok_or_else(unreadable)?);
        }
        Ok(Some(bytes))
    }

    /// Removes the files whose names begin so.
    pub(crate) fn remove(&self, prefix: &str) -> Result<(), Error> {
        let serial = &mut *lock(&self.serial);
        self.remove_prefix(serial, format!("files/{prefix}"))?;
        self.remove_prefix(serial, format!("parts/{prefix}"))
    }

    fn remove_prefix(&self, serial: &mut u64, prefix: String) -> Result<(), Error> {
        let step =
            Blob { remove_to: format!("{prefix}{LAST}"), remove_from: prefix, ..<_>::default() };
        self.step(serial, step, Buffer::default()).map(drop)
    }

    fn get(&self, serial: &mut u64, key: String) -> Result<Option<Buffer<u8>>, Error> {
        self.step(serial, Blob { key, reads: true, ..Blob::default() }, Buffer::default())
    }

    fn step(
        &self,
        serial: &mut u64,
        step: Blob,
        bytes: Buffer<u8>,
    ) -> Result<Option<Buffer<u8>>, Error> {
        *serial += 1;
        let step = Blob { term: self.term(), serial: *serial, ..step };
        let dispatcher = self.dispatcher.clone();
        self.run(async move { deliver(&dispatcher, step, bytes).await })
    }

    /// The tags of the federations that may have files.
    pub(crate) fn federations(&self) -> Vec<u64> {
        self.dispatcher.cluster.published().state.federations.clone()
    }

    /// Must come before a federation counts as kept, and after its files are removed.
    pub(crate) fn note_federation(&self, tag: u64, has_files: bool) -> Result<(), Error> {
        let cluster = self.dispatcher.cluster.clone();
        cluster.change(|machine, _| machine.handle_federation(tag, has_files));
        self.run(async move { cluster.stored().await.map(drop) })
    }

    /// A task is dropped as its node stops, where a thread that drove the future would hang.
    fn run<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T, Error>> + Send + 'static,
    ) -> Result<T, Error> {
        let (sender, outcome) = mpsc::channel();
        self.runtime.spawn(async move { drop(sender.send(work.await)) });
        outcome.recv().unwrap_or_else(|_| Err(Error::moved("the coordinator is stopping")))
    }
}

async fn deliver(
    dispatcher: &Dispatcher,
    step: Blob,
    bytes: Buffer<u8>,
) -> Result<Option<Buffer<u8>>, Error> {
    let mut found = None;
    let take = |answer, bytes| {
        if let Answer::Blob(_) = answer {
            found = Some(bytes);
        }
    };
    let mut left = SlotSet::from_iter([0]);
    let delivered = dispatcher.deliver(&mut left, |_| Call::Blob(step.clone()), &bytes, take);
    match timeout(STALL_TIMEOUT, dispatcher.cluster.while_leading(delivered)).await {
        Ok(Ok(Ok(()))) => Ok(found),
        Ok(Err(error) | Ok(Err(Undelivered::Refused(error) | Undelivered::Stranded(error)))) => {
            Err(error)
        }
        Err(_) => Err(Error::unavailable("the servers that keep its copy do not answer")),
    }
}
