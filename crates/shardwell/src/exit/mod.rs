//! Writes that a process has yet to send when it ends, and errors that no call is left to return.
//!
//! Nothing is closed before the process exits, so handles work for as long as any code can run. A
//! write that is lost with nobody to hear of it is printed, and turns an exit status of 0 into 1.

mod hook;

use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use crate::per_process::PerProcess;
use crate::threads::lock;
use crate::{Error, Options, Result};

/// What holds writes that the servers do not have yet: a connection, or a rank of a job.
pub(crate) trait Writer: Send + Sync {
    fn options(&self) -> &Options;

    /// Sends what it holds, and stays usable. `status` is the process's, as far as it is known.
    fn settle(&self, status: i32) -> Result<()>;

    /// The same for servers that are about to stop, while a caller may still ask for the error.
    fn hand_over(&self) -> Result<()> {
        self.settle(0)
    }

    /// Whether it will end as a failure, whatever the exit status.
    fn has_failed(&self) -> bool {
        false
    }

    /// Ends it, for a process that exits with `status`.
    fn end(&self, status: i32) -> Result<()>;
}

/// A fork starts with none of its parent's.
#[derive(Default)]
struct Registry {
    writers: Mutex<Vec<Arc<dyn Writer>>>,
    has_lost_writes: AtomicBool,
}

static REGISTRY: OnceLock<PerProcess<Registry>> = OnceLock::new();

/// The first call registers the exit hook.
fn registry() -> &'static Registry {
    let registry = REGISTRY.get_or_init(|| {
        hook::register(&(conclude as fn(i32) -> i32)).expect("there is memory for one handler");
        PerProcess::new(Registry::default())
    });
    registry.get(|_| Registry::default())
}

fn writers() -> Vec<Arc<dyn Writer>> {
    REGISTRY.get().map_or_else(Vec::new, |_| lock(&registry().writers).clone())
}

/// Keeps `writer` until it is forgotten, or ends it with the process.
pub(crate) fn watch(writer: Arc<dyn Writer>) {
    lock(&registry().writers).push(writer);
}

/// Undoes `watch`. Repeats are harmless.
pub(crate) fn forget(writer: &dyn Writer) {
    if REGISTRY.get().is_some() {
        let is_it = |other: &mut Arc<dyn Writer>| std::ptr::addr_eq(Arc::as_ptr(other), writer);
        // Dropping one may come back here, so that waits until the lock is free.
        let forgotten: Vec<_> = lock(&registry().writers).extract_if(.., is_it).collect();
        drop(forgotten);
    }
}

/// Prints the error of a write that no call can return it for, and fails the process's exit.
pub fn report_loss(error: &Error) {
    registry().has_lost_writes.store(true, Ordering::SeqCst);
    let _ = writeln!(std::io::stderr(), "shardwell: the exit status will not be 0, since {error}");
}

pub(crate) fn report(result: Result<()>) {
    if let Err(error) = result {
        report_loss(&error);
    }
}

/// Sends all that this process has yet to send. Its handles stay usable.
pub fn settle() {
    writers().iter().for_each(|writer| report(writer.settle(0)));
}

/// Ends the writers that need not wait for the exit status.
pub fn end_failed() {
    let failed = writers().into_iter().filter(|writer| writer.has_failed());
    failed.for_each(|writer| report(writer.end(1)));
}

/// Sends what this process has yet to send to the cluster with this token, which is about to stop.
pub fn hand_over(token: &str) {
    for writer in writers() {
        if writer.options().token.as_deref() == Some(token) {
            report(writer.hand_over());
        }
    }
}

/// Ends every writer, and returns the status that the process should exit with. It runs by itself
/// at `exit`, and must be called before `_exit`.
pub fn conclude(status: i32) -> i32 {
    let status_now = || match status {
        0 => i32::from(registry().has_lost_writes.load(Ordering::SeqCst)),
        failure => failure,
    };
    let writers = writers();
    // A rank finishes only if the process succeeds, so all writes come before any end.
    writers.iter().for_each(|writer| report(writer.settle(status_now())));
    for writer in writers.iter().rev() {
        report(writer.end(status_now()));
        forget(&**writer);
    }
    status_now()
}
