//! Keeps some memory free and the file compact, so that requests seldom have to.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use shardwell_store::Rows;
use tokio::time::{sleep, timeout};

use super::spill::Stuck;
use super::{Cold, Need, Owner, Wanted};
use crate::shard::Shard;
use crate::shard::stripes::Stripes;
use crate::sync::lock;

const INTERVAL: Duration = Duration::from_millis(100);
/// After a spill that found nothing to do, or no room to do it.
const STUCK_PAUSE: Duration = Duration::from_millis(20);
/// The file is let grow to so many times its current rows. With less, more rows would be moved.
const HELD_RATIO: f64 = 1.35;
/// The rows of a table that has become resident are read this many at a time.
const RESIDENT_ROWS: usize = 4096;

impl Shard {
    pub(crate) async fn tend_cold_rows(self: Arc<Self>) {
        let mut failure = None;
        loop {
            let cold = self.cold();
            let _ = timeout(INTERVAL, cold.is_short.notified()).await;
            if !cold.is_active() && cold.easy_room() > 0 && cold.file.space().idle == 0 {
                continue;
            }
            let shard = self.clone();
            let tended =
                tokio::task::spawn_blocking(move || shard.cold().tend(&shard.stripes)).await;
            match tended {
                Ok(Ok(())) => continue,
                Ok(Err(Stuck::Failed(why))) if failure.as_ref() != Some(&why) => {
                    tracing::error!("cannot write {:?}: {why}", cold.file.path());
                    failure = Some(why);
                }
                _ => {}
            }
            sleep(STUCK_PAUSE).await;
        }
    }
}

impl Cold {
    fn tend(&self, stripes: &Stripes) -> Result<(), Stuck> {
        if self.is_replaying.load(Relaxed) {
            return Ok(());
        }
        self.file.trim(self.file.space().held / 32);
        self.spill_all_if_asked(stripes);
        let gives_way = || self.makers.load(Relaxed) > 0;
        let mut spilled = Ok(());
        if self.claimed() > self.limit() - self.margin() {
            spilled = self.spill_to(stripes, self.limit() - self.margin() / 4 * 5, gives_way);
        }
        let hand = lock(&self.hand);
        self.collect(stripes, HELD_RATIO, gives_way)?;
        let mut loose = Vec::new();
        self.for_each_rows(stripes, |owner, rows| {
            loose.extend(rows.is_worth_packing_cold().then_some(owner))
        });
        for owner in loose {
            self.with_rows(stripes, owner, Rows::pack_cold);
        }
        if self.file.space().held == 0
            && self.easy_room() > self.margin()
            && !self.assess(stripes, 0, 0)
        {
            self.pins.deactivate();
        }
        drop(hand);
        if self.warm_resident_rows(stripes) {
            self.is_short.notify_one();
        }
        spilled
    }

    /// Says whether it found any that were cold, and room for them.
    fn warm_resident_rows(&self, stripes: &Stripes) -> bool {
        let wanted = (0..stripes.count()).find_map(|index| {
            let stripe = stripes.read(index);
            let mut all = stripe.tables.iter();
            let (&id, rows) = all.find(|(_, rows)| !rows.may_spill() && rows.cold_count() > 0)?;
            let most =
                RESIDENT_ROWS.min(self.margin() * rows.cold_count() / rows.cold_bytes() as usize);
            Some(Wanted::of(Owner::table(id, index), rows.cold_ids(most.max(1))))
        });
        let Some(wanted) = wanted.filter(|_| !self.assess(stripes, 0, self.margin())) else {
            return false;
        };
        let warmed = self.pin(stripes, &wanted, Need::Read);
        warmed
            .and_then(|warming| self.finish(stripes, &wanted, warming))
            .is_ok_and(|(_, are_hot)| are_hot)
    }
}
