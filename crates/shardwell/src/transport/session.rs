//! A numbered sequence of writes, with its own connection to each node.
//!
//! One call at a time uses a session. Its writes are so in order without any further lock, and
//! threads with a session each never wait for one another.

use std::collections::HashMap;
use std::sync::Arc;

use shardwell_wire::messages::{EndSession, request};

use super::call::Call;
use super::connection::{Connection, Progress};
use super::credentials::Credentials;

pub(crate) struct Session {
    id: u64,
    /// The sequence number of the last write.
    sequence: u64,
    pub(super) credentials: Arc<Credentials>,
    /// The idle connections, by node id.
    pub(super) connections: HashMap<u64, Connection>,
    /// Whether a copy of some write may still be on its way to a server.
    pub(super) has_strays: bool,
}

impl Session {
    pub(crate) fn new(credentials: &Arc<Credentials>) -> Self {
        Self {
            id: shardwell_model::random_u64(),
            sequence: 0,
            credentials: credentials.clone(),
            connections: HashMap::new(),
            has_strays: false,
        }
    }

    pub(crate) fn id(&self) -> u64 {
        self.id
    }

    /// Takes sequence numbers for this many writes, and returns the first.
    pub(crate) fn reserve(&mut self, writes: usize) -> u64 {
        let first = self.sequence + 1;
        self.sequence += writes as u64;
        first
    }

    /// Lets the servers forget the session now, not when it expires. Waits for nothing.
    pub(crate) fn end(self) {
        if self.sequence == 0 || self.has_strays {
            return;
        }
        for mut connection in self.connections.into_values() {
            let call = Call::new(request::Call::EndSession(EndSession { session: self.id }));
            let _ = connection.send(&mut [call], &mut Progress::default());
        }
    }
}
