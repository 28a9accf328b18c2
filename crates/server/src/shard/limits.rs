//! Keeps tables within their `ttl` and `max_rows`.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use shardwell_model::{SlotSet, slot_of, wall_micros};

use super::Shard;
use super::log::Touched;
use super::pools::Effort;
use super::view::{Entry, View};

const SWEEP_INTERVAL: Duration = Duration::from_millis(100);
/// The most rows that expire under one hold of a lock.
const SWEEP_ROWS: usize = 4096;

impl Shard {
    /// The time of day, and later than at any call before, so that writes have an order.
    pub(super) fn tick(&self) -> u64 {
        self.clock.fetch_max(wall_micros(), Relaxed);
        self.clock.fetch_add(1, Relaxed)
    }

    pub(super) fn evict(&self, view: &View, entry: &Entry) {
        let (Some(most), owned) = (entry.most_rows, &view.roles.owned) else { return };
        let count =
            |index| self.stripe(index).tables.get(&entry.id).map_or(0, |rows| rows.count_in(owned));
        if (0..self.stripes.len()).map(count).sum::<usize>() <= most {
            return;
        }
        // Nothing else takes several of these locks, and this takes them in order.
        let mut stripes: Vec<_> = (0..self.stripes.len()).map(|it| self.stripe_mut(it)).collect();
        // The quota is of this view, and slots that are being handed over must not change.
        if stripes.iter().any(|stripe| stripe.roles.led != *owned) {
            return;
        }
        let rows = stripes.iter_mut().filter_map(|stripe| stripe.tables.get_mut(&entry.id));
        let evicted = shardwell_store::evict(&mut rows.collect::<Vec<_>>(), owned, most);
        for (stripe, mut ids) in
            stripes.iter().zip(evicted).filter(|(it, _)| !it.roles.chains.is_empty())
        {
            ids.sort_unstable_by_key(|&id| slot_of(id));
            let (slots, touched) = (
                ids.iter().map(|&id| slot_of(id)).collect(),
                [Touched { entry, ids: &ids, removed: true }],
            );
            self.emit(stripe, &slots, Touched::bytes(&touched), |slots| {
                stripe.record(Default::default(), &touched, slots)
            });
        }
    }

    /// Followers expire their rows themselves, by the times that came with those.
    pub(crate) async fn expire_rows(self: Arc<Self>) {
        loop {
            tokio::time::sleep(SWEEP_INTERVAL).await;
            let view = self.view();
            if view.tables().any(|entry| entry.table.settings.ttl.is_some()) {
                let sweep = move |shard: &Self| {
                    view.tables().for_each(|entry| shard.expire(entry, &view.roles.owned));
                    Ok(())
                };
                let _ = self.work(Effort::Bounded, sweep).await;
            }
        }
    }

    fn expire(&self, entry: &Entry, own: &SlotSet) {
        let Some(ttl) = entry.table.settings.ttl else { return };
        let before = entry.clock(wall_micros()).saturating_sub((ttl * 1e6) as u64);
        for index in 0..self.stripes.len() {
            let oldest = || self.stripe(index).tables.get(&entry.id)?.oldest_micros();
            while oldest().is_some_and(|oldest| oldest < before) {
                if let Some(rows) = self.stripe_mut(index).tables.get_mut(&entry.id) {
                    rows.expire(before, SWEEP_ROWS, own);
                }
            }
        }
    }
}
