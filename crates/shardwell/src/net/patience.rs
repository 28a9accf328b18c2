//! Waiting that ends: at a timeout, or when the caller is interrupted.

use std::cell::Cell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, Timespec};
use shardwell_model::limits::{REFUSED_GRACE, SERVER_HEARTBEAT};

use crate::error::Duty;
use crate::{Error, ErrorKind, Options, Result};

/// How long a wait lasts before its caller looks at the clock and for interrupts.
pub(crate) const TICK: Duration = Duration::from_millis(50);

/// Finds out whether a node that does not answer has been replaced.
pub(crate) trait Lookout: Send + Sync {
    /// `has_failed` is false if it is only slow.
    fn is_replaced(&self, duty: Duty, has_failed: bool) -> bool;
}

/// How long one call is willing to wait.
#[derive(Clone)]
pub(crate) struct Patience {
    /// For a node that makes no progress.
    pub(crate) timeout: Duration,
    /// For an address where nothing listens.
    pub(crate) grace: Duration,
    /// Before it asks the lookout about a node that is silent.
    pub(crate) quiet: Duration,
    /// Between looks at the clock while it waits for an answer.
    pub(crate) tick: Duration,
    pub(crate) lookout: Option<Arc<dyn Lookout>>,
    interrupted: fn() -> bool,
    asked: Cell<Instant>,
}

impl Patience {
    pub(crate) fn new(options: &Options) -> Self {
        let (timeout, interrupted) = (options.timeout, options.interrupted);
        Self {
            timeout,
            grace: timeout.min(REFUSED_GRACE),
            quiet: SERVER_HEARTBEAT,
            tick: TICK,
            lookout: None,
            interrupted,
            asked: Instant::now().into(),
        }
    }

    /// For a thread of the client's own, which no caller waits on.
    pub(crate) fn uninterrupted(options: &Options) -> Self {
        Self { interrupted: || false, ..Self::new(options) }
    }

    /// For tidying up after a failure, which must not keep the caller from hearing of that.
    pub(crate) fn brief(options: &Options) -> Self {
        let timeout = options.timeout.min(REFUSED_GRACE);
        Self { timeout, grace: Duration::ZERO, ..Self::uninterrupted(options) }
    }

    /// Asks at most once a tick, since asking Python means waiting for its GIL.
    pub(crate) fn check_interrupt(&self) -> Result<()> {
        if self.asked.get().elapsed() < TICK {
            return Ok(());
        }
        self.asked.set(Instant::now());
        if (self.interrupted)() {
            Err(Error::new(ErrorKind::Interrupted, "interrupted"))
        } else {
            Ok(())
        }
    }

    pub(super) fn is_replaced(&self, duty: Option<Duty>, has_failed: bool) -> bool {
        self.lookout.as_ref().zip(duty).is_some_and(|(it, duty)| it.is_replaced(duty, has_failed))
    }

    /// Takes note of how long ago `other` asked about interrupts.
    pub(crate) fn resume_after(&self, other: &Self) {
        self.asked.set(other.asked.get());
    }

    /// The same for longer than a tick.
    pub(crate) fn rest(&self, duration: Duration) -> Result<()> {
        let start = Instant::now();
        while let Some(left) = duration.checked_sub(start.elapsed()) {
            self.pause(left)?;
        }
        Ok(())
    }

    pub(crate) fn pause(&self, duration: Duration) -> Result<()> {
        std::thread::sleep(duration.min(TICK));
        self.check_interrupt()
    }
}

/// Waits until a socket is ready, a signal comes, or `timeout` passes. Says whether any is ready.
pub(super) fn poll(sockets: &mut [PollFd<'_>], timeout: Duration) -> bool {
    let timeout = Timespec::try_from(timeout).expect("it is short");
    rustix::event::poll(sockets, Some(&timeout)).is_ok_and(|ready| ready > 0)
}
