//! Keeps the temporary tables that this process uses, by renewing a lease on them.

use std::collections::BTreeMap;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex};

use shardwell_model::limits::LEASE_RENEWAL;
use shardwell_wire::messages::{Lease, request};

use crate::routing::Client;
use crate::threads::{lock, spawn};
use crate::transport::{Call, Deadline, Purpose};
use crate::{ErrorKind, Result};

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
    /// The last serial that the coordinator has confirmed, or 0 if it needs the whole lease.
    confirmed: u64,
    /// The tables that have been taken or let go since, each with the first serial that says so.
    unconfirmed: BTreeMap<String, u64>,
    /// Wakes the thread that renews the lease, which ends when this is dropped.
    wake: Option<Sender<()>>,
}

impl Held {
    fn next_lease(&mut self) -> Lease {
        self.serial += 1;
        let (tables, released) = if self.confirmed == 0 {
            (self.tables.keys().cloned().collect(), Vec::new())
        } else {
            self.unconfirmed.keys().cloned().partition(|name| self.tables.contains_key(name))
        };
        Lease { client: self.client, serial: self.serial, tables, since: self.confirmed, released }
    }

    fn note_change(&mut self, name: &str) {
        self.unconfirmed.insert(name.into(), self.serial + 1);
        self.wake();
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
        let count = held.tables.entry(name.into()).or_default();
        *count += 1;
        if *count == 1 {
            held.note_change(name);
        }
        Ok(())
    }

    /// Undoes one `hold`. It never waits, since a garbage collector may be calling.
    pub(crate) fn release(&self, name: &str) {
        let mut held = lock(&self.held);
        let Some(count) = held.tables.get_mut(name) else { return };
        *count -= 1;
        if *count == 0 {
            held.tables.remove(name);
            held.note_change(name);
        }
    }

    /// Returns once the coordinator knows of every hold and release so far.
    pub(crate) fn flush(&self, deadline: &Deadline) -> Result<()> {
        if lock(&self.held).unconfirmed.is_empty() {
            return Ok(());
        }
        self.send(|lease| self.client.coordinate(lease, Purpose::Read, deadline))?;
        // The coordinator watches the connection of the latest lease, which should be the thread's.
        lock(&self.held).wake();
        Ok(())
    }

    /// Sends what has changed, or the whole lease to a coordinator that does not know it.
    fn send<T>(&self, mut call: impl FnMut(request::Call) -> Result<T>) -> Result<()> {
        let mut lease = lock(&self.held).next_lease();
        loop {
            let Lease { serial, since, .. } = lease;
            let answered = call(request::Call::Lease(lease));
            let mut held = lock(&self.held);
            match answered {
                Ok(_) => {
                    held.confirmed = held.confirmed.max(serial);
                    held.unconfirmed.retain(|_, first| *first > serial);
                    return Ok(());
                }
                Err(error) if error.kind() == ErrorKind::NotFound && since > 0 => {
                    held.confirmed = 0;
                    lease = held.next_lease();
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Releases every table. If that does not arrive, the lease runs out.
    pub(super) fn end(&self) {
        let mut held = lock(&self.held);
        if held.wake.take().is_some() {
            for name in std::mem::take(&mut held.tables).into_keys() {
                held.note_change(&name);
            }
            // Whole, since there is no second try.
            held.confirmed = 0;
            let lease = request::Call::Lease(held.next_lease());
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
            // After a failure, the next renewal tries again.
            let _ = self.send(|lease| {
                self.client.retry(&deadline, |topology, deadline| {
                    let call = Call::new(lease.clone());
                    session.call(&topology.coordinator, call, Purpose::Read, deadline)
                })
            });
        }
    }
}
