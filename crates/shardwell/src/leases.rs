//! Keeps the temporary tables that this process uses, by renewing a lease on them.

use std::collections::BTreeMap;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex};

use shardwell_model::limits::LEASE_RENEWAL;
use shardwell_wire::messages::{Lease, request};

use crate::client::{Client, lock};
use crate::net::{Call, Conversation, Lane, Patience, Purpose};
use crate::{Error, Result};

#[derive(Default)]
pub(crate) struct Leases(Mutex<Held>);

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
    /// Adds a table to the lease, which goes out in the background. It need not exist yet.
    pub(crate) fn hold(client: &Arc<Client>, name: &str) -> Result<()> {
        client.check_open()?;
        let mut held = lock(&client.leases.0);
        if held.wake.is_none() {
            let (wake, woken) = channel();
            let theirs = client.clone();
            std::thread::Builder::new()
                .name("shardwell-lease".into())
                .spawn(move || renew(&theirs, &woken))
                .map_err(|error| Error::unavailable(format!("cannot start a thread: {error}")))?;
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
        let mut held = lock(&self.0);
        let Some(count) = held.tables.get_mut(name) else { return };
        *count -= 1;
        if *count == 0 {
            held.tables.remove(name);
            held.is_unsent = true;
            held.wake();
        }
    }

    /// Returns once the coordinator knows of every hold and release so far.
    pub(crate) fn settle(&self, client: &Client, patience: &Patience) -> Result<()> {
        let mut held = lock(&self.0);
        if !held.is_unsent {
            return Ok(());
        }
        let lease = held.next_lease();
        let tables = held.tables.clone();
        drop(held);
        client.coordinate(lease, Purpose::Read, patience)?;
        let mut held = lock(&self.0);
        held.is_unsent &= held.tables != tables;
        // The coordinator watches the connection of the latest lease, which should be the thread's.
        held.wake();
        Ok(())
    }

    /// Releases every table. If that does not arrive, the lease runs out.
    pub(crate) fn end(&self, client: &Client) {
        let mut held = lock(&self.0);
        if held.wake.take().is_some() {
            held.tables.clear();
            let lease = held.next_lease();
            drop(held);
            let _ = client.coordinate(lease, Purpose::Read, &Patience::brief(&client.options));
        }
    }
}

/// On a connection of its own, whose end tells the coordinator that this process has died.
fn renew(client: &Client, woken: &Receiver<()>) {
    let mut lane = Lane::new();
    let mut patience = Patience::uninterrupted(&client.options);
    patience.timeout = 2 * LEASE_RENEWAL;
    while woken.recv_timeout(LEASE_RENEWAL) != Err(RecvTimeoutError::Disconnected) {
        woken.try_iter().for_each(drop);
        let lease = lock(&client.leases.0).next_lease();
        // After a failure, the next renewal tries again.
        let _ = client.routed(&patience, |topology, patience| {
            let call = Call::new(lease.clone(), 0);
            let mut asked = [Conversation::new(&topology.coordinator, vec![call])];
            lane.exchange(&mut asked, Purpose::Read, &client.atlas.credentials, patience)?;
            asked[0].take_answer()
        });
    }
}
