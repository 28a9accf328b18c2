//! The handle to a cluster, and what its calls share within one process.
//!
//! Each feature adds its methods to [`Cluster`] in its own folder.

mod catalog;
mod closer;
mod leases;
mod offers;
mod push_queue;
mod row_cache;

use std::fmt;
use std::sync::{Arc, Mutex, Weak};

use self::closer::Closer;
use self::leases::Leases;
use self::offers::Offers;
use self::push_queue::PushQueue;
pub(crate) use self::push_queue::QueuedPush;
pub(crate) use self::row_cache::RowCache;
use crate::cores::Cores;
use crate::per_process::PerProcess;
use crate::routing::Client;
use crate::transport::Deadline;
use crate::{Options, Result, exit};

/// A connection to a cluster. Clones share it.
///
/// When the last handle to it or to one of its tables is dropped, or the process exits, queued
/// pushes are sent. If one fails then, its error is printed and an exit status of 0 becomes 1. Call
/// [`close`](Self::close) or [`flush`](Self::flush) to handle the error yourself.
#[derive(Clone)]
pub struct Cluster {
    pub(crate) id: u64,
    shared: Arc<PerProcess<Shared>>,
}

/// What a process's handles share. Background threads hold its parts and never the whole, whose
/// drop waits for them.
pub(crate) struct Shared {
    pub(crate) client: Arc<Client>,
    pub(crate) pushes: Arc<PushQueue>,
    /// The batches whose rows lookups may take, and those whose turn comes after the next step.
    pub(crate) offers: Offers,
    pub(crate) next_batches: Offers,
    pub(crate) cores: Cores,
    leases: Arc<Leases>,
    closer: Arc<Closer>,
    row_cache: Mutex<Option<Weak<dyn RowCache>>>,
}

impl Shared {
    fn new(client: Client) -> Self {
        let client = Arc::new(client);
        let pushes = Arc::new(PushQueue::new(client.clone()));
        let leases = Arc::new(Leases::new(client.clone()));
        Self {
            closer: Closer::new(client.clone(), pushes.clone(), leases.clone()).into(),
            pushes,
            leases,
            row_cache: Mutex::default(),
            offers: Offers::default(),
            next_batches: Offers::default(),
            cores: Cores::default(),
            client,
        }
    }

    /// Begins a call: waits for the queued pushes, and returns their first error.
    pub(crate) fn begin(&self) -> Result<Deadline> {
        self.client.check_open()?;
        let deadline = self.client.deadline();
        self.pushes.flush(&deadline)?;
        // Closing may have dropped the pushes that it waited for.
        self.client.check_open()?;
        Ok(deadline)
    }

    /// For a connection that has come to hold queued pushes or a lease.
    pub(crate) fn close_at_exit(&self) {
        self.closer.close_at_exit();
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        exit::report(self.closer.close());
    }
}

impl Cluster {
    /// Connects through any node at `address`, which is `HOST:PORT` or several with commas, and
    /// waits until the cluster has all its servers. It need not have started yet.
    pub fn connect(address: &str, options: Options) -> Result<Self> {
        let client = Client::new(address, options, None)?;
        let topology = client.first_topology(&Deadline::for_start(&client.options))?;
        Ok(Self::new(topology.state.cluster_id, client))
    }

    /// The same, but an address where nothing listens is soon given up.
    pub(crate) fn connect_if_running(address: &str, options: Options) -> Result<Self> {
        let client = Client::new(address, options, None)?;
        Ok(Self::new(client.topology()?.state.cluster_id, client))
    }

    /// A handle to the cluster with this id, which connects when it is first used.
    pub(crate) fn lazy(address: &str, options: Options, id: u64) -> Result<Self> {
        Ok(Self::new(id, Client::new(address, options, Some(id))?))
    }

    fn new(id: u64, client: Client) -> Self {
        Self { id, shared: Arc::new(PerProcess::new(Shared::new(client))) }
    }

    /// Waits until the pushes made without waiting have been applied.
    pub fn flush(&self) -> Result<()> {
        self.begin().map(drop)
    }

    /// Flushes, and closes the connection for all its handles in this process.
    pub fn close(&self) -> Result<()> {
        self.shared().closer.close()
    }

    /// See [`Shared::begin`].
    pub(crate) fn begin(&self) -> Result<Deadline> {
        self.shared().begin()
    }

    pub(crate) fn client(&self) -> &Arc<Client> {
        &self.shared().client
    }

    pub(crate) fn leases(&self) -> &Arc<Leases> {
        &self.shared().leases
    }

    /// It takes a system call to notice a `fork`, so pulls and pushes ask once.
    pub(crate) fn shared(&self) -> &Shared {
        self.shared.get(|parent| Shared::new(parent.client.after_fork()))
    }
}

impl fmt::Debug for Cluster {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Cluster").field(&self.client().router.bootstrap.addresses).finish()
    }
}
