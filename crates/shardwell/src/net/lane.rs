//! A session with its own link to each node. One call at a time uses a lane, so its writes are
//! in order without any further lock, and threads with a lane each never wait for one another.

use std::collections::HashMap;

use shardwell_wire::messages::EndSession;
use shardwell_wire::messages::request;

use super::credentials::Credentials;
use super::exchange::{self, Conversation, Purpose};
use super::link::{Call, Link, Progress};
use super::patience::Patience;
use crate::Result;

pub(crate) struct Lane {
    session: u64,
    /// Of the last write.
    sequence: u64,
    /// By node id.
    links: HashMap<u64, Link>,
    /// Whether a copy of some write may still be on its way to a server.
    strays: bool,
}

impl Lane {
    pub(crate) fn new() -> Self {
        Self {
            session: shardwell_model::random_u64(),
            sequence: 0,
            links: HashMap::new(),
            strays: false,
        }
    }

    /// The session, and the first sequence for this many more writes.
    pub(crate) fn reserve(&mut self, writes: usize) -> (u64, u64) {
        let first = self.sequence + 1;
        self.sequence += writes as u64;
        (self.session, first)
    }

    /// Carries out the conversations, on this lane's links where it has them.
    pub(crate) fn exchange(
        &mut self,
        conversations: &mut [Conversation<'_>],
        purpose: Purpose,
        credentials: &Credentials,
        patience: &Patience,
    ) -> Result<()> {
        for conversation in &mut *conversations {
            let link =
                conversation.endpoint.node_id.and_then(|node_id| self.links.remove(&node_id));
            // A write into a link that is known to be closed would make its outcome unknown.
            conversation.link = link.filter(|link| purpose != Purpose::Write || link.is_sound());
        }
        let result = exchange::run(conversations, purpose, credentials, patience);
        let opened = conversations.iter().any(|it| it.reached.is_some());
        for conversation in conversations {
            let link = conversation.take_idle_link();
            self.strays |= conversation.resent || link.is_none();
            let node_id = conversation.reached.as_ref().unwrap_or(conversation.endpoint).node_id;
            self.links.extend(node_id.zip(link));
        }
        if opened {
            // Links to servers that have left would otherwise pile up.
            self.links.retain(|_, link| link.is_sound());
        }
        result
    }

    /// Lets the servers forget the session now, not when it expires. Waits for nothing.
    pub(crate) fn end(self) {
        if self.sequence == 0 || self.strays {
            return;
        }
        for mut link in self.links.into_values() {
            let call =
                Call::new(request::Call::EndSession(EndSession { session: self.session }), 0);
            let _ = link.send(&mut [call], &mut Progress::default());
        }
    }
}
