//! A clock that stands still while this process does, so that nobody is blamed for that time.

use std::time::{Duration, Instant};

pub(crate) const TICK: Duration = Duration::from_millis(50);
/// The clock advances no further between ticks.
const LONGEST_TICK: Duration = Duration::from_millis(250);

pub(crate) struct Clock {
    time: Duration,
    ticked: Instant,
}

impl Clock {
    pub(crate) fn at(time: Duration) -> Self {
        Self { time, ticked: Instant::now() }
    }

    pub(crate) fn now(&self) -> Duration {
        self.time + self.ticked.elapsed().min(LONGEST_TICK)
    }

    pub(crate) fn tick(&mut self) -> Duration {
        *self = Self::at(self.now());
        self.time
    }
}
