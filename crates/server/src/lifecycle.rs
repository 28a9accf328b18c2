//! Whether a node is joining, serving, leaving or over.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use shardwell_model::Error;
use tokio::sync::watch;

/// How far a node has come.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Phase {
    Joining,
    Serving,
    /// A client asked it to stop.
    Stopped,
    Failed(String),
}

pub(crate) struct Lifecycle {
    pub(crate) phase: watch::Sender<Phase>,
    /// The server is to hand its slots over, and then stop.
    pub(crate) leaving: watch::Sender<bool>,
    /// A signal asked for that, so the server leaves even if no other is there to take them.
    pub(crate) ending: watch::Sender<bool>,
    /// The coordinator answers this server's heartbeats.
    pub(crate) in_touch: watch::Sender<bool>,
    /// The node finishes the requests that have begun, and takes no more.
    pub(crate) closing: AtomicBool,
    has_failed: AtomicBool,
}

impl Lifecycle {
    pub(crate) fn new() -> Self {
        Self {
            phase: watch::Sender::new(Phase::Joining),
            leaving: watch::Sender::new(false),
            ending: watch::Sender::new(false),
            in_touch: watch::Sender::new(false),
            closing: false.into(),
            has_failed: false.into(),
        }
    }

    pub(crate) fn is_joining(&self) -> bool {
        *self.phase.borrow() == Phase::Joining
    }

    /// Moves on to `phase`, unless the node has already ended.
    pub(crate) fn enter(&self, phase: Phase) {
        self.phase.send_modify(|current| {
            if matches!(current, Phase::Joining | Phase::Serving) {
                *current = phase;
            }
        });
    }

    /// Stops the node. From this moment it acknowledges nothing.
    pub(crate) fn fail(&self, why: impl Into<String>) {
        self.has_failed.store(true, SeqCst);
        self.enter(Phase::Failed(why.into()));
    }

    pub(crate) fn fail_after_panic(&self) {
        self.fail("the server met a bug, and stops because its state may be torn; see its log");
    }

    /// After a failure, the error sends a client to look for the server that takes over.
    pub(crate) fn check(&self) -> Result<(), Error> {
        if !self.has_failed.load(SeqCst) {
            return Ok(());
        }
        Err(Error::moved(match &*self.phase.borrow() {
            Phase::Failed(why) => why.as_str(),
            _ => "the server has failed",
        }))
    }

    /// Spawns work without which the node cannot go on.
    pub(crate) fn supervise(self: &Arc<Self>, work: impl Future<Output = ()> + Send + 'static) {
        let lifecycle = self.clone();
        let running = tokio::spawn(work);
        tokio::spawn(async move {
            if running.await.is_err_and(|error| error.is_panic()) {
                lifecycle.fail_after_panic();
            }
        });
    }
}
