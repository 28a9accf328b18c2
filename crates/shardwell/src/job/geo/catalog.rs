//! Keeps a geo job's copies in step with the cluster's tables and their settings.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use shardwell_wire::messages::{Open, request};

use super::Geo;
use super::copy::LocalCopy;
use crate::table::Writing;
use crate::threads::lock;
use crate::transport::{Deadline, Purpose};
use crate::{Cluster, Error, ErrorKind, Result};

/// A coordinator that can answer within this is asked before every step and pull.
const QUICK_ROUND_TRIP: Duration = Duration::from_millis(1);
/// Any other is asked once in this many round trips, since geo is meant for slow networks.
const ROUND_TRIPS_PER_POLL: u32 = 10;

/// When to ask the coordinator whether another client has changed a table.
#[derive(Default)]
pub(super) struct CatalogPoll {
    not_before: Option<Instant>,
    fastest_round_trip: Option<Duration>,
    /// The client's version of the state at the last poll. Its own changes raise that.
    state_version: u64,
}

impl CatalogPoll {
    fn is_due(&self, state_version: u64, now: Instant) -> bool {
        state_version > self.state_version || self.not_before.is_none_or(|time| now >= time)
    }

    fn record(&mut self, state_version: u64, start: Instant, end: Instant, has_succeeded: bool) {
        let mut cost = end - start;
        if has_succeeded {
            cost = self.fastest_round_trip.map_or(cost, |fastest| fastest.min(cost));
            self.fastest_round_trip = Some(cost);
        }
        self.not_before = (cost > QUICK_ROUND_TRIP).then(|| end + ROUND_TRIPS_PER_POLL * cost);
        self.state_version = state_version;
    }
}

impl Geo {
    /// Makes sure that the table of these gradients has a copy, and that they fit it.
    pub(super) fn open(&self, cluster: &Cluster, writings: &[Writing<'_>]) -> Result<()> {
        let name = &writings[0].table.name;
        if !lock(&self.copies).contains_key(name) {
            let open = request::Call::Open(Open { name: name.clone(), ..Open::default() });
            let changed = cluster.client().coordinate(open, Purpose::Read, &cluster.begin()?)?;
            let table = changed.table.ok_or_else(|| Error::unexpected("a table"))?;
            let copy = LocalCopy::new(table, changed.state_version)?;
            lock(&self.copies).insert(name.clone(), copy);
        }
        lock(&self.copies).get(name).map_or(Ok(()), |copy| copy.check(writings))
    }

    /// Catches up with the tables if that is due. Training goes on while the coordinator is away:
    /// nothing changes a table then, and the servers refuse an exchange with one that has changed.
    pub(super) fn poll_catalog(&self, cluster: &Cluster) -> Result<()> {
        let client = cluster.client();
        client.check_open()?;
        let start = Instant::now();
        if lock(&self.copies).is_empty()
            || !lock(&self.catalog).is_due(client.state_version(), start)
        {
            return Ok(());
        }
        let brief = Deadline::brief(&client.options);
        let mut deadline = client.deadline();
        deadline.timeout = brief.timeout;
        deadline.connect_grace = brief.connect_grace;
        let result = self.catch_up(cluster, &deadline);
        lock(&self.catalog).record(client.state_version(), start, Instant::now(), result.is_ok());
        match result {
            Err(error) if error.kind() != ErrorKind::Unavailable => Err(error),
            _ => Ok(()),
        }
    }

    /// Does `work` again if it was refused because some copy's table had gone.
    pub(super) fn on_live_tables(
        &self,
        cluster: &Cluster,
        mut work: impl FnMut() -> Result<()>,
    ) -> Result<()> {
        // The error of a queued push must not be taken for one of `work`.
        cluster.flush()?;
        loop {
            let ended_before = self.ended.load(Relaxed);
            let Err(error) = work() else { return Ok(()) };
            if !matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::NotFound) {
                return Err(error);
            }
            self.catch_up(cluster, &cluster.client().deadline())?;
            if self.ended.load(Relaxed) == ended_before {
                return Err(error);
            }
        }
    }

    /// Ends the copies whose tables have gone, and gives the others their tables' settings.
    fn catch_up(&self, cluster: &Cluster, deadline: &Deadline) -> Result<()> {
        let oldest = lock(&self.copies).values().map(|copy| copy.state_version).min();
        let Some(oldest) = oldest else { return Ok(()) };
        let Some(state) = cluster.client().state_after(oldest, deadline)? else { return Ok(()) };
        lock(&self.copies).retain(|name, copy| {
            let table = state.table(name);
            // Another thread may have made the copy after the coordinator answered.
            let lives = copy.state_version >= state.version
                || table.is_some_and(|table| copy.follow(table, state.version));
            self.ended.fetch_add(u64::from(!lives), Relaxed);
            lives
        });
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_coordinator_is_asked_rarely_but_at_once_after_a_change_of_our_own() {
        let start = Instant::now();
        let at = |millis| start + Duration::from_millis(millis);
        let mut poll = CatalogPoll::default();
        poll.record(7, at(0), at(20), true);
        assert_eq!([poll.is_due(7, at(219)), poll.is_due(7, at(220))], [false, true]);
        assert!(poll.is_due(8, at(21)));

        poll.record(7, at(300), at(301), true);
        poll.record(7, at(400), at(450), true);
        assert!(poll.is_due(7, at(450)), "one slow answer does not make the network slow");

        poll.record(7, at(1000), at(3000), false);
        assert!(!poll.is_due(7, at(22_000)));
    }
}
