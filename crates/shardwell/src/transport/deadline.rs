//! Waiting that ends: at a timeout, or when the caller is interrupted.

use std::cell::Cell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, Timespec};
use shardwell_model::limits::{PROBE_TIMEOUT, REFUSED_GRACE};

use crate::error::Role;
use crate::{Error, ErrorKind, Options, Result};

/// How long a wait lasts before its caller looks at the clock and for interrupts.
pub(crate) const TICK: Duration = Duration::from_millis(50);

/// A wait for a cluster to start is announced after this long, and again at each interval.
const FIRST_NOTICE: Duration = Duration::from_secs(2);
const NOTICE_INTERVAL: Duration = Duration::from_secs(30);

/// Finds out whether a node that does not answer has been replaced.
pub(crate) trait FailoverDetector: Send + Sync {
    /// `has_failed` is false if the node is only slow.
    fn is_replaced(&self, role: Role, has_failed: bool) -> bool;
}

/// When one call gives up. It moves on with progress, so a large transfer may take any time.
#[derive(Clone)]
pub(crate) struct Deadline {
    /// How long to wait for a node that makes no progress.
    pub(crate) timeout: Duration,
    /// How long to keep trying an address where nothing listens.
    pub(crate) connect_grace: Duration,
    /// How long a node may be silent before the detector is asked about it.
    pub(crate) suspect_after: Duration,
    /// The time between looks at the clock while an answer is awaited.
    pub(crate) tick: Duration,
    detector: Option<Arc<dyn FailoverDetector>>,
    /// How much of the timeout earlier attempts of the call have waited in vain.
    spent: Cell<Duration>,
    /// When a node last carried out one of this attempt's requests.
    last_progress: Cell<Option<Instant>>,
    interrupted: fn() -> bool,
    /// When `interrupted` was last called.
    interrupt_checked: Cell<Instant>,
    notify: fn(&str),
    /// When to say what the call is waiting for, if that is a cluster's start.
    next_notice: Cell<Option<Instant>>,
}

impl Deadline {
    pub(crate) fn new(options: &Options) -> Self {
        Self {
            timeout: options.timeout,
            connect_grace: options.timeout.min(REFUSED_GRACE),
            suspect_after: PROBE_TIMEOUT,
            tick: TICK,
            detector: None,
            spent: Cell::default(),
            last_progress: Cell::default(),
            interrupted: options.interrupted,
            interrupt_checked: Instant::now().into(),
            notify: options.notify,
            next_notice: Cell::default(),
        }
    }

    /// For reaching a cluster that may not have started: nothing need listen or resolve yet.
    pub(crate) fn for_start(options: &Options) -> Self {
        Self {
            connect_grace: options.timeout,
            next_notice: Some(Instant::now() + FIRST_NOTICE).into(),
            ..Self::new(options)
        }
    }

    pub(crate) fn awaits_start(&self) -> bool {
        self.next_notice.get().is_some()
    }

    /// Now and then tells the user why a cluster that is to start cannot be used yet.
    pub(crate) fn announce(&self, why: impl std::fmt::Display) {
        if self.next_notice.get().is_some_and(|due| Instant::now() >= due) {
            self.next_notice.set(Some(Instant::now() + NOTICE_INTERVAL));
            (self.notify)(&format!("{why}; waiting for it, with a timeout of {:?}", self.timeout));
        }
    }

    /// For a background thread, which no caller waits on.
    pub(crate) fn uninterrupted(options: &Options) -> Self {
        Self { interrupted: || false, ..Self::new(options) }
    }

    /// For cleaning up after a failure, which must not keep the caller from hearing of it.
    pub(crate) fn brief(options: &Options) -> Self {
        let timeout = options.timeout.min(REFUSED_GRACE);
        Self { timeout, connect_grace: Duration::ZERO, ..Self::uninterrupted(options) }
    }

    /// For one more attempt of a call that has made no progress for `spent`.
    pub(crate) fn for_attempt(&self, detector: Arc<dyn FailoverDetector>, spent: Duration) -> Self {
        Self {
            detector: Some(detector),
            spent: spent.into(),
            last_progress: Cell::default(),
            ..self.clone()
        }
    }

    /// How long a node may be silent from now. The last attempt too gets time for a quick answer.
    pub(super) fn time_left(&self) -> Duration {
        self.timeout.saturating_sub(self.spent.get()).max(TICK.min(self.timeout))
    }

    pub(super) fn note_progress(&self) {
        self.spent.take();
        self.last_progress.set(Some(Instant::now()));
    }

    pub(crate) fn last_progress(&self) -> Option<Instant> {
        self.last_progress.get()
    }

    /// Asks at most once a tick, since asking Python means waiting for its GIL.
    pub(crate) fn check_interrupt(&self) -> Result<()> {
        if self.interrupt_checked.get().elapsed() < TICK {
            return Ok(());
        }
        self.interrupt_checked.set(Instant::now());
        if (self.interrupted)() {
            Err(Error::new(ErrorKind::Interrupted, "interrupted"))
        } else {
            Ok(())
        }
    }

    pub(super) fn is_replaced(&self, role: Option<Role>, has_failed: bool) -> bool {
        match (&self.detector, role) {
            (Some(detector), Some(role)) => detector.is_replaced(role, has_failed),
            _ => false,
        }
    }

    /// Takes over from a clone when it last checked for an interrupt.
    pub(crate) fn resume_after(&self, clone: &Self) {
        self.interrupt_checked.set(clone.interrupt_checked.get());
    }

    /// Sleeps for all of `duration`, unless the caller is interrupted.
    pub(crate) fn sleep(&self, duration: Duration) -> Result<()> {
        let start = Instant::now();
        while let Some(left) = duration.checked_sub(start.elapsed()) {
            self.pause(left)?;
        }
        Ok(())
    }

    /// Sleeps for `duration` but at most a tick, and checks for an interrupt.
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
