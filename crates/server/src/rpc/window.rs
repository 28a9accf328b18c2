//! Memory that a connection from this machine shares with the node, for its frames' arrays.
//!
//! It holds no state of the node's. A request is copied out before it is checked, and a reply is
//! only written, so whatever the client puts there is no worse than a bad frame.

use std::sync::Arc;

use shardwell_memory::{Budget, Buffer, Charge, SharedMemory};
use shardwell_model::Error;
use shardwell_model::limits::{LEAST_SHARED_BYTES, SHARED_BYTES};
use shardwell_wire::messages::{self, ShareMemory};
use shardwell_wire::transport::local::deliver;

/// All the memory that a node may share. Further connections keep their arrays in their frames.
pub(crate) struct Windows {
    budget: Budget,
}

/// One connection's.
pub(super) struct Lent {
    memory: Arc<SharedMemory>,
    _charge: Charge,
}

impl Windows {
    pub(crate) fn new(most_bytes: usize) -> Self {
        Self { budget: Budget::new(most_bytes) }
    }

    pub(super) fn lend(&self, request: &ShareMemory, is_local: bool) -> Result<Lent, Error> {
        if !is_local {
            return Err(Error::invalid("only a client on this machine can share its memory"));
        }
        let mut charge = self.budget.charge();
        charge.set(SHARED_BYTES).map_err(|_| Error::unavailable("it shares all that it may"))?;
        let shared = SharedMemory::create(SHARED_BYTES)
            .and_then(|(memory, file)| deliver(request, &file).map(|()| memory));
        let memory =
            shared.map_err(|why| Error::unavailable(format!("cannot share memory: {why}")))?;
        Ok(Lent { memory: memory.into(), _charge: charge })
    }
}

/// The part that one request names, which has been checked.
pub(super) struct Window<'a> {
    memory: &'a Arc<SharedMemory>,
    place: messages::Window,
}

impl<'a> Window<'a> {
    pub(super) fn new(
        lent: Option<&'a Lent>,
        place: messages::Window,
        frame_bytes: usize,
    ) -> Result<Self, Error> {
        let messages::Window { offset, bytes, payload_bytes } = place;
        match lent {
            _ if payload_bytes > 0 && frame_bytes > 0 => {
                Err(Error::invalid("a request's arrays are in its frame or its window, not both"))
            }
            Some(Lent { memory, .. })
                if memory.holds(offset as usize, bytes as usize) && payload_bytes <= bytes =>
            {
                Ok(Self { memory, place })
            }
            _ => Err(Error::invalid("the request's window is outside the shared memory")),
        }
    }

    pub(super) fn payload_bytes(&self) -> usize {
        self.place.payload_bytes as usize
    }

    pub(super) fn read(&self, payload: &mut [u8]) {
        self.memory.read(self.place.offset as usize, [payload]);
    }

    /// Room for a reply, which takes the request's place. That must have been read.
    pub(super) fn room(&self, bytes: usize) -> Option<Buffer<u8>> {
        let fits = (LEAST_SHARED_BYTES..=self.place.bytes as usize).contains(&bytes);
        if fits { Buffer::in_shared(self.memory, self.place.offset as usize, bytes) } else { None }
    }

    /// Says whether it took the reply's arrays.
    pub(super) fn write(&self, arrays: &[u8]) -> bool {
        let takes = (LEAST_SHARED_BYTES..=self.place.bytes as usize).contains(&arrays.len());
        if takes {
            self.memory.write(self.place.offset as usize, &[arrays]);
        }
        takes
    }
}
