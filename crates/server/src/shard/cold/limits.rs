//! How memory and the disk are shared out, and when a server is full.

use std::sync::atomic::Ordering::Relaxed;

use shardwell_wal::MOST_LAG_BYTES;

use super::Cold;
use crate::shard::stripes::Stripes;

/// The log takes this much however little data there is, and more for its lag.
const LEAST_LOG_BYTES: u64 = 18 << 20;
const LEAST_LAG_BYTES: u64 = 2 << 20;
/// For the runs that are being written, and for extents that are not yet full.
const SLACK_BYTES: u64 = 8 << 20;
const MOST_BUFFER_BYTES: usize = 64 << 20;
/// A budget this small cannot bound the whole process anyway, so it pays for no buffers.
const SMALL_BYTES: usize = 128 << 20;

/// What all tables have.
#[derive(Default)]
pub(super) struct Survey {
    /// The memory that spilling could free.
    pub(super) spillable: usize,
    /// The current records.
    pub(super) cold_bytes: u64,
}

impl Cold {
    pub(super) fn survey(&self, stripes: &Stripes) -> Survey {
        let mut survey = Survey::default();
        self.for_each_rows(stripes, |_, rows| {
            survey.spillable += rows.spillable_bytes();
            survey.cold_bytes += rows.cold_bytes();
        });
        survey
    }

    /// The tables' budget, less the buffers that reading, spilling and moving rows take.
    pub(super) fn limit(&self) -> usize {
        let tables = self.budgets.tables.limit();
        tables - (tables.saturating_sub(SMALL_BYTES) / 4 * 3).min(MOST_BUFFER_BYTES)
    }

    /// The memory that is kept free, so that requests need not wait for rows to be spilled.
    pub(super) fn margin(&self) -> usize {
        (self.limit() / 16).min(1 << 30)
    }

    /// What is in use, and what running requests are about to take.
    pub(super) fn claimed(&self) -> usize {
        self.budgets.tables.used() + self.pins.reserved()
    }

    /// What a write can take before memory or the disk needs looking after.
    pub(super) fn easy_room(&self) -> usize {
        if self.spills_all {
            return 0;
        }
        let for_log = |disk: u64| disk.saturating_sub(self.log_floor() + SLACK_BYTES) / 9 * 4;
        let loggable = self.max_disk.map_or(usize::MAX, |disk| for_log(disk) as usize);
        (self.limit() - self.margin()).min(loggable).saturating_sub(self.budgets.tables.used())
    }

    /// How far the log's copying may fall behind, where the folder has a limit to keep.
    pub(crate) fn log_lag(&self) -> Option<u64> {
        self.max_disk.map(|disk| (disk / 64).clamp(LEAST_LAG_BYTES, MOST_LAG_BYTES))
    }

    /// The log's room beside its share for the data: one lag of copying, and two of syncing.
    fn log_floor(&self) -> u64 {
        LEAST_LOG_BYTES + 3 * self.log_lag().unwrap_or(LEAST_LAG_BYTES)
    }

    pub(super) fn folder_bytes(&self) -> u64 {
        self.file.space().total() + self.log_size.get().map_or(0, |size| size.bytes())
    }

    /// The most that the folder may take. By default that leaves a tenth of the disk free.
    pub(super) fn allowance(&self) -> u64 {
        // Some file systems give no sizes. A write then finds out.
        let Some(disk) = rustix::fs::fstatvfs(&self.folder).ok().filter(|disk| disk.f_blocks > 0)
        else {
            return self.max_disk.unwrap_or(u64::MAX);
        };
        let [free, all] = [disk.f_bavail, disk.f_blocks].map(|it| it.saturating_mul(disk.f_frsize));
        let most = free.saturating_add(self.folder_bytes());
        self.max_disk.map_or(most.saturating_sub(all / 10), |given| given.min(most))
    }

    /// What that leaves for the file, beside a log of all that is in memory.
    pub(super) fn file_allowance(&self) -> u64 {
        let log = self.budgets.tables.used() as u64 / 4 * 9 + self.log_floor();
        self.allowance().saturating_sub(log)
    }

    /// The memory in use that spilling could not free.
    pub(super) fn fixed_bytes(&self, spillable: usize) -> usize {
        self.budgets.tables.used().saturating_sub(spillable)
    }

    /// Whether what cannot be spilled leaves too little memory for hot rows, with `more` bytes.
    pub(super) fn is_memory_full(&self, survey: &Survey, more: usize) -> bool {
        let fixed = self.fixed_bytes(survey.spillable);
        let least_hot = (survey.spillable + survey.cold_bytes as usize).min(2 * self.margin());
        fixed + more + least_hot > self.limit()
    }

    /// Decides whether new rows are refused, for a write that would take `more` bytes, of which
    /// `fixed` cannot be spilled.
    pub(crate) fn assess(&self, stripes: &Stripes, more: usize, fixed: usize) -> bool {
        let survey = self.survey(stripes);
        // A quarter more is for records that are no longer current, so that updates can go on.
        let needed = survey.cold_bytes / 4 * 5 + SLACK_BYTES + more as u64;
        let is_disk_full = needed > self.file_allowance();
        // A disk that others have nearly filled is no reason to leave memory empty.
        let is_short = self.budgets.tables.used() + more > self.limit() - 2 * self.margin();
        let is_full = self.is_memory_full(&survey, fixed)
            || is_disk_full && (is_short || self.max_disk.is_some());
        self.tier.is_full.store(is_full, Relaxed);
        is_full
    }

    /// Ends the sentence "there is no room".
    pub(crate) fn why_full(&self, stripes: &Stripes) -> String {
        let survey = self.survey(stripes);
        if survey.cold_bytes / 4 * 5 + 4 * SLACK_BYTES < self.file_allowance() {
            return "its --max-memory is taken by what cannot go to disk: resident and dense tables, \
                    a graph's edges, and the index of the rows on disk. One write to a graph must \
                    fit in the rest"
                .into();
        }
        let folder = self.file.path().parent().unwrap_or(self.file.path());
        match self.max_disk {
            Some(bytes) if self.allowance() < bytes => format!("the disk of {folder:?} is full"),
            Some(bytes) => format!("{folder:?} has used up its --max-disk of {bytes} bytes"),
            None => format!(
                "its memory is full, and {folder:?} must leave a tenth of its disk free unless \
                 --max-disk says otherwise"
            ),
        }
    }
}

impl Stripes {
    /// The memory that could be freed by spilling rows.
    pub(crate) fn spillable_bytes(&self) -> usize {
        self.cold.as_ref().map_or(0, |cold| cold.survey(self).spillable)
    }

    /// What can yet stay in memory, and leave enough of it for hot rows.
    pub(crate) fn bytes_for_resident(&self, spillable: usize) -> usize {
        let Some(cold) = &self.cold else { return 0 };
        cold.limit().saturating_sub(cold.fixed_bytes(spillable) + 2 * cold.margin())
    }
}
