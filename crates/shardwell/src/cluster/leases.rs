//! Keeps the temporary tables that this process uses, by renewing a lease on them.

use std::collections::BTreeMap;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex};

use shardwell_model::limits::LEASE_RENEWAL;
use shardwell_wire::messages::{Lease, request};

use crate::Result;
use crate::routing::Client;
use crate::threads::{lock, spawn};
use crate::transport::{Call, Deadline, Purpose};

pub(crate) struct Leases {
    client: Arc<Client>,
    held: Mutex<Held>,
}

#[derive(Default)]
struct Held {
    /// Random, and 0 until a table is held.
    client: u64,
    serial: u64,
    /// How often each table is held.
    tables: BTreeMap<String, usize>,
    /// The coordinator may not have heard of the last change.
    is_unsent: bool,
    /// Wakes the thread that renews the lease, which ends when this is dropped.
    wake: Option<Sender<()>>,
}

impl Held {
    fn next_lease(&mut self) -> request::Call {
        self.serial += 1;
        let tables = self.tables.keys().cloned().collect();
        request::Call::Lease(Lease { client: self.client, serial: self.serial, tables })
    }

    fn wake(&self) {
        if let Some(wake) = &self.wake {
            let _ = wake.send(());
        }
    }
}

impl Leases {
    pub(super) fn new(client: Arc<Client>) -> Self {
        Self { client, held: Mutex::default() }
    }

    /// Adds a table to the lease, which goes out in the background. It need not exist yet.
    pub(crate) fn hold(self: &Arc<Self>, name: &str) -> Result<()> {
        self.client.check_open()?;
        let mut held = lock(&self.held);
        if held.wake.is_none() {
            let (wake, woken) = channel();
            let leases = self.clone();
            spawn("shardwell-lease", move || leases.renew(&woken))?;
            held.client = shardwell_model::random_u64().max(1);
            held.wake = Some(wake);
        }
        *held.tables.entry(name.into()).or_default() += 1;
        held.is_unsent = true;
        held.wake();
        Ok(())
    }

    /// Undoes one `hold`. It never waits, since a garbage collector may be calling.
    pub(crate) fn release(&self, name: &str) {
        let mut held = lock(&self.held);
        let Some(count) = held.tables.get_mut(name) else { return };
        *count -= 1;
        if *count == 0 {
            held.tables.remove(name);
            held.is_unsent = true;
            held.wake();
        }
    }

    /// Returns once the coordinator knows of every hold and release so far.
    pub(crate) fn flush(&self, deadline: &Deadline) -> Result<()> {
        let mut held = lock(&self.held);
        if !held.is_unsent {
            return Ok(());
        }
        let lease = held.next_lease();
        let tables = held.tables.clone();
        drop(held);
        self.client.coordinate(lease, Purpose::Read, deadline)?;
        let mut held = lock(&self.held);
        held.is_unsent &= held.tables != tables;
        // The coordinator watches the connection of the latest lease, which should be the thread's.
        held.wake();
        Ok(())
    }

    /// Releases every table. If that does not arrive, the lease runs out.
    pub(super) fn end(&self) {
        let mut held = lock(&self.held);
        if held.wake.take().is_some() {
            held.tables.clear();
            let lease = held.next_lease();
            drop(held);
            let deadline = Deadline::brief(&self.client.options);
            let _ = self.client.coordinate(lease, Purpose::Read, &deadline);
        }
    }

    /// Renews on a connection of its own, whose end tells the coordinator that this process died.
    fn renew(&self, woken: &Receiver<()>) {
        let mut session = self.client.new_session();
        let mut deadline = Deadline::uninterrupted(&self.client.options);
        deadline.timeout = 2 * LEASE_RENEWAL;
        while woken.recv_timeout(LEASE_RENEWAL) != Err(RecvTimeoutError::Disconnected) {
            woken.try_iter().for_each(drop);
            let lease = lock(&self.held).next_lease();
            // After a failure, the next renewal tries again.
            let _ = self.client.retry(&deadline, |topology, deadline| {
                let call = Call::new(lease.clone());
                session.call(&topology.coordinator, call, Purpose::Read, deadline)
            });
        }
    }
}
