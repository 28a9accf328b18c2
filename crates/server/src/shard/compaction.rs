//! Paces the copying of a server's data into its log, so that the log stays about twice the data.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use shardwell_checkpoint::Meter;
use shardwell_model::Error;
use shardwell_store::POSITIONS;
use shardwell_wal::{Cursor, Log};
use tokio::time::{sleep, timeout};

use super::Shard;
use super::view::View;
use super::workers::Effort;

/// Between looks at how much data there is.
const INTERVAL: Duration = Duration::from_millis(200);
/// Less is not worth waking for.
const LEAST_OWED_BYTES: u64 = 1 << 20;
/// However little data there is, a round is spread over this much of changes.
const LEAST_ROUND_BYTES: u64 = 4 << 20;

/// The changes that one round is spread over. With the round's copies and a few segments, they are
/// all that the log holds.
fn changes_a_round(data_bytes: u64) -> u64 {
    (data_bytes / 8 * 7).max(LEAST_ROUND_BYTES)
}

/// A round at full speed, for when data has been removed or the pace was not kept.
#[derive(Default)]
struct Hurry {
    until: Cursor,
    /// The bytes of changes and the state's version when it began. Until either moves, another round
    /// would make the log no shorter.
    cause: (u64, u64),
    /// It is to free extents of the cold rows' file, and has not yet.
    frees_extents: bool,
}

impl Shard {
    /// Must follow the start of the log.
    pub(crate) fn start_compacting(self: &Arc<Self>) {
        if let (Some(cold), Some(log)) = (&self.stripes.cold, self.wal().log()) {
            cold.log_size.get_or_init(|| log.size());
            if let Some(bytes) = cold.log_lag() {
                log.limit_lag(bytes);
            }
        }
        self.lifecycle.supervise(self.clone().compact());
    }

    async fn compact(self: Arc<Self>) {
        let log = self.wal().log().expect("it has been started");
        // Before its first view a server holds no slots, and a round would copy nothing.
        while self.views.at(1).await.is_err() {
            sleep(INTERVAL).await;
        }
        let mut data_bytes = 0;
        let mut weighed: Option<Instant> = None;
        let mut hurry = Hurry::default();
        while log.failure().is_none() {
            if weighed.is_none_or(|then| then.elapsed() >= INTERVAL) {
                let weigh = |shard: &Self| Ok(shard.compactor().weigh(&shard.views.current()));
                data_bytes = self.run(Effort::Bounded, weigh).await.unwrap_or(data_bytes);
                weighed = Some(Instant::now());
                log.fit_segments(data_bytes);
                self.free_extents(log, &mut hurry).await;
                self.hurry_if_long(log, data_bytes, &mut hurry).await;
            }
            if log.owed_bytes() == 0 && log.cursor() >= hurry.until {
                let _ = timeout(INTERVAL, log.until_owing(LEAST_OWED_BYTES)).await;
                continue;
            }
            if self.advance(log, data_bytes).await.is_err() {
                // Writes need not wait for a disk that is full: they are refused.
                log.pay(log.owed_bytes());
                sleep(INTERVAL).await;
            }
        }
        self.lifecycle.fail(log.failure().expect("it ended the loop"));
    }

    async fn hurry_if_long(&self, log: &Log, data_bytes: u64, hurry: &mut Hurry) {
        let most = data_bytes / 4 * 9 + 4 * LEAST_ROUND_BYTES;
        let cause = (log.changed_bytes(), self.views.current().state.version);
        if log.cursor() >= hurry.until && log.needed_bytes() > most && cause != hurry.cause {
            log.roll();
            let _ = log.wait(log.flush_copies()).await;
            *hurry = Hurry { until: log.cursor().a_round_later(), cause, frees_extents: false };
        }
    }

    /// An extent of cold rows is free once the log begins after the last entry that names it.
    async fn free_extents(&self, log: &Log, hurry: &mut Hurry) {
        let Some(cold) = &self.stripes.cold else { return };
        let is_due = log.cursor() >= hurry.until;
        if is_due && std::mem::take(&mut hurry.frees_extents) {
            // Only a new segment puts on record where the log begins.
            for must_roll in [false, true] {
                must_roll.then(|| log.roll());
                let _ = log.wait(log.sync_copies()).await;
            }
        }
        let count = cold.file.retired_count();
        if count == 0 || log.wait(log.flush_copies()).await.is_ok() {
            let Range { start, end } = log.span();
            cold.file.release(count, end, start);
        }
        let space = cold.file.space();
        let is_short = cold.wants_round.swap(false, Relaxed);
        if is_due
            && space.retired > if is_short { 0 } else { (space.held / 8).max(LEAST_ROUND_BYTES) }
        {
            log.roll();
            let _ = log.wait(log.flush_copies()).await;
            *hurry = Hurry { until: log.cursor().a_round_later(), frees_extents: true, ..*hurry };
        }
    }

    async fn advance(self: &Arc<Self>, log: &Log, data_bytes: u64) -> Result<(), Error> {
        log.check_spare_room(self.compactor().step_bytes())?;
        let advance = |shard: &Self| shard.compactor().advance();
        let weight = self.run(Effort::Bounded, advance).await?;
        if log.owed_bytes() > 0 {
            let share = weight as f64 / data_bytes.max(weight) as f64;
            log.pay((share * changes_a_round(data_bytes) as f64).ceil() as u64);
        }
        self.wal().wait(log, log.flush_copies()).await
    }

    /// Puts the tables that a restore or a copy has filled on the disk, before they get their names.
    pub(crate) async fn log_staged(
        self: &Arc<Self>,
        view: &Arc<View>,
        meter: &Meter,
    ) -> Result<(), Error> {
        let Some(log) = self.wal().log() else { return Ok(()) };
        for table in &view.state.staged {
            let id = table.id;
            let mut from = 0;
            while from < POSITIONS {
                log.check_room(self.compactor().step_bytes())?;
                let view = view.clone();
                let copy = move |shard: &Self| {
                    let compactor = shard.compactor();
                    let (stretch, _) = compactor.piece(&view, id, from);
                    compactor.copy_piece(&view, id, stretch.clone(), Cursor::default())?;
                    Ok(stretch.end)
                };
                from = self.run(Effort::Long, copy).await?;
                self.wal().wait(log, log.flush_copies()).await?;
                meter.advance(0)?;
                meter.beat();
            }
        }
        self.wal().wait(log, log.flush(true)).await
    }
}
