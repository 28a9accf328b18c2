//! A server's changes on their way to its secondaries, and its place in the history of each slot.
//!
//! A change goes to a slot's secondaries one after another, so each has all that the later ones
//! have. The first can therefore take over, and repairs the others by sending them its last few
//! changes again. Calls that concern a slot must be made under the lock of its rows.

use std::collections::{BTreeMap, VecDeque};

use shardwell_model::{Error, SLOTS, SlotSet};

use super::Roles;

#[derive(Clone, Debug)]
pub struct Entry<R> {
    /// Among all that this primary sends.
    pub index: u64,
    /// The state's version when it was made, which is its epoch, and its first index.
    pub stamp: (u64, u64),
    pub slots: SlotSet,
    pub record: R,
}

/// A stretch of time in which this server has stayed the primary of all its slots. A request takes
/// it before its slots are checked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tenure(u64);

impl Tenure {
    pub fn number(self) -> u64 {
        self.0
    }
}

/// A place in the log, which every secondary must reach before a request is answered.
#[derive(Clone, Copy, Debug)]
pub struct Barrier {
    tenure: Tenure,
    index: u64,
}

/// An entry, and the secondaries that must have it first.
type Queued<R> = (Entry<R>, Vec<u64>);

pub struct Log<R> {
    index: u64,
    /// By secondary.
    queues: BTreeMap<u64, VecDeque<Queued<R>>>,
    /// Each slot's last stamp.
    stamps: Vec<(u64, u64)>,
    /// What a later secondary may yet lack, with the primary that sent it.
    tail: Vec<(u64, Entry<R>)>,
    /// How often slots were taken from this server.
    losses: u64,
}

impl<R> Default for Log<R> {
    fn default() -> Self {
        Self {
            index: 0,
            queues: BTreeMap::new(),
            stamps: vec![(0, 0); SLOTS],
            tail: Vec::new(),
            losses: 0,
        }
    }
}

impl<R: Clone> Log<R> {
    pub fn index(&self) -> u64 {
        self.index
    }

    /// Every entry up to this index has reached the secondaries that it is still meant for.
    pub fn stable(&self) -> u64 {
        self.queues
            .values()
            .filter_map(|queue| Some(queue.front()?.0.index - 1))
            .min()
            .unwrap_or(self.index)
    }

    pub fn tenure(&self) -> Tenure {
        Tenure(self.losses)
    }

    /// Covers all that has been appended so far.
    pub fn barrier(&self, tenure: Tenure) -> Barrier {
        Barrier { tenure, index: self.index }
    }

    /// `None` while some secondary has yet to reach the barrier. If slots were lost meanwhile, their
    /// entries were dropped, and may have reached nobody.
    pub fn outcome(&self, barrier: Barrier) -> Option<Result<(), Error>> {
        if barrier.tenure != self.tenure() {
            return Some(Err(Error::moved("some slots have another primary now")));
        }
        (self.stable() >= barrier.index).then_some(Ok(()))
    }

    pub fn append(&mut self, roles: &Roles, chain: &[u64], slots: SlotSet, record: R) {
        assert!(slots.is_subset(&roles.owned), "only a slot's primary adds to its history");
        let stamp = (roles.version, self.index + 1);
        slots.iter().for_each(|slot| self.stamps[slot] = stamp);
        self.enqueue(chain, Entry { index: 0, stamp, slots, record });
    }

    fn enqueue(&mut self, chain: &[u64], entry: Entry<R>) {
        self.index += 1;
        for (turn, &secondary) in chain.iter().enumerate() {
            let entry = Entry { index: self.index, ..entry.clone() };
            self.queues.entry(secondary).or_default().push_back((entry, chain[..turn].into()));
        }
    }

    /// What to send a secondary now. Any first part of it will do, any number of times.
    pub fn ready(&self, secondary: u64) -> impl Iterator<Item = &Entry<R>> {
        let has = |other: &u64, index| {
            self.queues.get(other).and_then(VecDeque::front).is_none_or(|(it, _)| it.index > index)
        };
        let queue = self.queues.get(&secondary).into_iter().flatten();
        queue.map_while(move |(entry, before)| {
            before.iter().all(|it| has(it, entry.index)).then_some(entry)
        })
    }

    pub fn handle_ack(&mut self, secondary: u64, index: u64) {
        if let Some(queue) = self.queues.get_mut(&secondary) {
            queue.drain(..queue.partition_point(|(entry, _)| entry.index <= index));
        }
    }

    /// As a secondary: gives those of the entry's slots `within` that must now apply it.
    pub fn handle_entry(
        &mut self,
        roles: &Roles,
        primary: u64,
        entry: &Entry<R>,
        within: &SlotSet,
    ) -> Result<SlotSet, Error> {
        let mut fresh = SlotSet::default();
        let mut kept = SlotSet::default();
        for number in entry.slots.intersection(within).iter() {
            let slot = roles.slots.get(number).filter(|slot| slot.primary == primary);
            let mut later = slot.into_iter().flat_map(|slot| slot.secondaries());
            if later
                .find(|it| it.node_id == roles.node_id)
                .is_none_or(|it| it.since > entry.stamp.0)
            {
                return Err(Error::moved("the change is of an earlier epoch"));
            }
            if entry.stamp > self.stamps[number] {
                fresh.insert(number);
                if later.next().is_some() {
                    kept.insert(number);
                }
            }
        }
        fresh.iter().for_each(|slot| self.stamps[slot] = entry.stamp);
        if !kept.is_empty() {
            self.tail.push((primary, Entry { slots: kept, ..entry.clone() }));
        }
        Ok(fresh)
    }

    pub fn handle_stable(&mut self, primary: u64, stable: u64) {
        let mut settled = SlotSet::default();
        for (sender, entry) in self.tail.iter_mut().rev() {
            if *sender == primary && entry.index <= stable {
                settled = settled.union(&entry.slots);
            }
            entry.slots = entry.slots.difference(&settled);
        }
        self.tail.retain(|(_, entry)| !entry.slots.is_empty());
    }

    /// Follows a change of roles in the slots `within`.
    pub fn handle_roles(&mut self, old: &Roles, new: &Roles, within: &SlotSet) {
        let before = old.owned.intersection(within);
        let discarded = new.discarded_since(old).intersection(within);
        self.losses += u64::from(!before.is_subset(&new.owned));
        for (&secondary, queue) in &mut self.queues {
            let place = |roles: &Roles, slot: usize| {
                roles.slots[slot].secondaries().find(|it| it.node_id == secondary).copied()
            };
            let stays =
                |&slot: &usize| new.owned.contains(slot) && place(new, slot) == place(old, slot);
            let ended = before.difference(&before.iter().filter(stays).collect());
            queue.retain_mut(|(entry, _)| {
                entry.slots = entry.slots.difference(&ended);
                !entry.slots.is_empty()
            });
        }
        self.queues.retain(|_, queue| !queue.is_empty());
        discarded.iter().for_each(|slot| self.stamps[slot] = (0, 0));

        let promoted = new.owned.intersection(within).difference(&old.owned);
        for (sender, mut entry) in std::mem::take(&mut self.tail) {
            let mut chains = BTreeMap::<Vec<_>, SlotSet>::new();
            for slot in entry.slots.intersection(&promoted).iter() {
                let lacking = new.slots[slot].backups.iter().filter(|it| it.since <= entry.stamp.0);
                chains.entry(lacking.map(|it| it.node_id).collect()).or_default().insert(slot);
            }
            chains
                .into_iter()
                .for_each(|(chain, slots)| self.enqueue(&chain, Entry { slots, ..entry.clone() }));
            entry.slots = entry.slots.difference(&promoted).difference(&discarded);
            self.tail.extend((!entry.slots.is_empty()).then_some((sender, entry)));
        }
    }
}
