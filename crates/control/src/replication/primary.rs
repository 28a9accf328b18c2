//! What a primary keeps beside its log: which learners have their copies, which secondaries are
//! failing, and what it has to tell the coordinator of both.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use shardwell_model::SlotSet;
use shardwell_model::limits::REPLICATION_TIMEOUT;
use shardwell_wire::messages::{Heartbeat, RowCount};

use super::{Log, Roles};

/// Some slots on their way to one learner.
#[derive(Clone, Copy, Debug)]
pub struct SlotCopy {
    pub learner: u64,
    /// The version at which it became their learner.
    since: u64,
    pub slots: SlotSet,
    /// The learner has old rows of them.
    pub catches_up: bool,
}

impl SlotCopy {
    /// Whether `roles` still ask for this copy. Each part of it is sent only while they do.
    pub fn is_wanted(&self, roles: &Roles) -> bool {
        let same = roles.learners().filter(|it| (it.1, it.2) == (self.learner, self.since));
        self.slots.is_subset(&same.map(|(slot, ..)| slot).collect())
    }
}

pub struct Primary<R> {
    pub log: Log<R>,
    /// Those that are in effect in every slot.
    roles: Arc<Roles>,
    /// All that was written under earlier roles is in the log up to this index.
    adopted_index: u64,
    /// The rows of each limited table that it led then.
    row_counts: Vec<RowCount>,
    /// By slot: the learner that has its copy, and since when it learns.
    copied: BTreeMap<usize, (u64, u64)>,
    /// By secondary: when the oldest message that it has not answered was sent.
    unanswered: BTreeMap<u64, Duration>,
    failing: BTreeSet<u64>,
}

impl<R> Default for Primary<R> {
    fn default() -> Self {
        Self {
            log: Log::default(),
            roles: Arc::default(),
            adopted_index: 0,
            row_counts: Vec::new(),
            copied: BTreeMap::new(),
            unanswered: BTreeMap::new(),
            failing: BTreeSet::new(),
        }
    }
}

impl<R: Clone> Primary<R> {
    /// Must follow [`Log::handle_roles`] for all slots.
    pub fn handle_adopted(&mut self, roles: Arc<Roles>, row_counts: Vec<RowCount>) {
        assert!(roles.version >= self.roles.version, "states are put into effect in order");
        let follows = |node_id: &u64| roles.chains.iter().any(|(chain, _)| chain.contains(node_id));
        self.unanswered.retain(|node_id, _| follows(node_id));
        self.failing.retain(follows);
        self.adopted_index = self.log.index();
        self.roles = roles;
        self.row_counts = row_counts;
    }

    /// A secondary has taken the entries up to `index`.
    pub fn handle_ack(&mut self, secondary: u64, index: u64) {
        self.log.handle_ack(secondary, index);
        self.unanswered.remove(&secondary);
        self.failing.remove(&secondary);
    }

    /// A secondary has no memory for more. Returns whether it has just come to be failing.
    pub fn handle_full(&mut self, secondary: u64) -> bool {
        self.failing.insert(secondary)
    }

    /// What was `sent` to a secondary has not been taken. Returns whether it has just come to be failing.
    pub fn handle_no_ack(&mut self, secondary: u64, sent: Duration, now: Duration) -> bool {
        let since = *self.unanswered.entry(secondary).or_insert(sent);
        now - since >= REPLICATION_TIMEOUT && self.failing.insert(secondary)
    }

    /// There is nothing to send to this secondary, so its silence does not count against it.
    pub fn handle_idle(&mut self, secondary: u64) {
        self.unanswered.remove(&secondary);
    }

    /// The oldest copy that is still to be made. The caller may narrow its slots.
    pub fn next_copy(&self) -> Option<SlotCopy> {
        let mut wanted = BTreeMap::<_, SlotSet>::new();
        for (slot, learner, since) in self.roles.learners() {
            if self.copied.get(&slot) != Some(&(learner, since)) {
                let catches_up = self.roles.slots[slot].learner.is_some_and(|it| it.catches_up);
                wanted.entry((since, learner, catches_up)).or_default().insert(slot);
            }
        }
        let ((since, learner, catches_up), slots) = wanted.pop_first()?;
        Some(SlotCopy { learner, since, slots, catches_up })
    }

    /// The learner has reached a barrier behind the copy's last part.
    pub fn handle_copied(&mut self, copy: SlotCopy) {
        self.copied.extend(copy.slots.iter().map(|slot| (slot, (copy.learner, copy.since))));
    }

    /// All of a heartbeat that depends on the version in effect.
    pub fn heartbeat(&self) -> Heartbeat {
        let learners = self.roles.learners();
        let copied = learners
            .filter(|&(slot, learner, since)| self.copied.get(&slot) == Some(&(learner, since)));
        Heartbeat {
            node_id: self.roles.node_id,
            version: self.roles.version,
            flushed: self.log.stable() >= self.adopted_index,
            copied: copied.map(|(slot, ..)| slot).collect::<SlotSet>().to_bytes(),
            failing: self.failing.iter().copied().collect(),
            row_counts: self.row_counts.clone(),
            ..Heartbeat::default()
        }
    }
}
