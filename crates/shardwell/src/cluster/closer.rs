//! Ends a connection: when it is closed or dropped, or when its process exits.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::leases::Leases;
use super::push_queue::PushQueue;
use crate::exit::{self, Writer};
use crate::routing::Client;
use crate::{Options, Result};

pub(super) struct Closer {
    client: Arc<Client>,
    pushes: Arc<PushQueue>,
    leases: Arc<Leases>,
    is_watched: AtomicBool,
}

impl Closer {
    pub(super) fn new(client: Arc<Client>, pushes: Arc<PushQueue>, leases: Arc<Leases>) -> Self {
        Self { client, pushes, leases, is_watched: false.into() }
    }

    /// Has the connection closed when the process exits, even if no handle is ever dropped.
    pub(super) fn close_at_exit(self: &Arc<Self>) {
        if !self.is_watched.swap(true, Ordering::Relaxed) {
            exit::watch(self.clone());
        }
    }

    /// Sends what is queued, and then ends the sessions. Repeats are harmless.
    pub(super) fn close(&self) -> Result<()> {
        exit::forget(self);
        if !self.client.mark_closed() {
            return Ok(());
        }
        let result = self.pushes.finish(&self.client.deadline());
        self.leases.end();
        self.client.end_sessions();
        result
    }
}

impl Writer for Closer {
    fn options(&self) -> &Options {
        &self.client.options
    }

    fn settle(&self, _: i32) -> Result<()> {
        self.pushes.finish(&self.client.deadline())
    }

    fn hand_over(&self) -> Result<()> {
        self.pushes.wait_for_all(&self.client.deadline())
    }

    fn end(&self, _: i32) -> Result<()> {
        self.close()
    }
}
