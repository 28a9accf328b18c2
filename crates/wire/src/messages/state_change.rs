//! The difference between two versions of the cluster's state.

use std::cmp::Ordering;

use shardwell_model::{SLOTS, SlotSet};

use super::{SharedTable, SlotMap, State, StateChange};

impl State {
    /// What turns `old` into this state. From `State::default()`, that is the whole state.
    pub fn changes_since(&self, old: &State) -> StateChange {
        let keeps_servers = self.servers == old.servers;
        let keeps_staged = self.staged == old.staged;
        let keeps_tokens = !self.tokens.is_empty() && self.tokens == old.tokens;
        let (tables, dropped) = self.tables_since(old);
        let slots = self.slots();
        let is_comparable = slots.len() == old.slots().len() && slots.len() <= SLOTS;
        let differs = |&number: &usize| slots[number] != old.slots()[number];
        let changed: Option<SlotSet> =
            is_comparable.then(|| (0..slots.len()).filter(differs).collect());
        let map = self.map.as_ref().map(|map| match changed {
            Some(changed) => SlotMap {
                version: map.version,
                slots: changed.iter().map(|number| slots[number].clone()).collect(),
            },
            None => map.clone(),
        });
        let first = old.dropped.iter().position(|origin| Some(origin) == self.dropped.first());
        let kept = first.map(|first| &old.dropped[first..]);
        let kept = kept.filter(|kept| self.dropped.starts_with(kept)).unwrap_or_default();
        let state = State {
            start_micros: self.start_micros.clone(),
            federations: self.federations.clone(),
            start_versions: self.start_versions.clone(),
            dropped: self.dropped[kept.len()..].into(),
            coordinator: self.coordinator.clone(),
            servers: if keeps_servers { Vec::new() } else { self.servers.clone() },
            staged: if keeps_staged { Vec::new() } else { self.staged.clone() },
            tokens: if keeps_tokens { Vec::new() } else { self.tokens.clone() },
            follows: self.follows.clone(),
            map,
            tables,
            ..*self
        };
        StateChange {
            since: old.version,
            state: Some(state),
            keeps_servers,
            keeps_staged,
            keeps_tokens,
            changed_slots: changed.map(SlotSet::to_bytes),
            dropped,
            kept_origins: kept.len() as u32,
        }
    }

    /// The tables that are new or have changed, and the names of those that have gone.
    pub fn tables_since(&self, old: &State) -> (Vec<SharedTable>, Vec<String>) {
        let mut changed = Vec::new();
        let mut dropped = Vec::new();
        let mut new = &self.tables[..];
        let mut old = &old.tables[..];
        while let (Some(after), Some(before)) = (new.first(), old.first()) {
            if after == before {
                new = &new[1..];
                old = &old[1..];
                continue;
            }
            let order = after.name.cmp(&before.name);
            if order == Ordering::Greater {
                dropped.push(before.name.clone());
            } else {
                changed.push(after.clone());
                new = &new[1..];
            }
            if order != Ordering::Less {
                old = &old[1..];
            }
        }
        changed.extend_from_slice(new);
        dropped.extend(old.iter().map(|table| table.name.clone()));
        (changed, dropped)
    }

    /// The caller must have checked that this state is the version `change.since`.
    pub fn apply(&mut self, change: StateChange) {
        let old = std::mem::replace(self, change.state.unwrap_or_default());
        let first_kept = old.dropped.len().saturating_sub(change.kept_origins as usize);
        self.dropped.splice(..0, old.dropped[first_kept..].iter().copied());
        if change.keeps_servers {
            self.servers = old.servers;
        }
        if change.keeps_tokens {
            self.tokens = old.tokens;
        }
        if change.keeps_staged {
            self.staged = old.staged;
        }
        if let (Some(map), Some(changed)) = (&mut self.map, change.changed_slots) {
            let new = std::mem::replace(&mut map.slots, old.map.unwrap_or_default().slots);
            for (number, new) in SlotSet::from_bytes(&changed).iter().zip(new) {
                if let Some(slot) = map.slots.get_mut(number) {
                    *slot = new;
                }
            }
        }
        for table in std::mem::replace(&mut self.tables, old.tables) {
            self.put_table(table);
        }
        for name in &change.dropped {
            self.remove_table(name);
        }
    }
}

#[cfg(test)]
mod tests {
    use prost::Message;
    use shardwell_model::mix;

    use super::*;
    use crate::messages::{Member, Slot, Table};

    fn table(name: u64, id: u64) -> Table {
        Table { name: format!("t{name:04}"), id, ..Table::default() }
    }

    /// Each part has few values, so that two such states often agree in some.
    fn random_state(seed: u64) -> State {
        let below = |part: u64, bound: u64| mix(mix(seed) + part) % bound;
        let slot = |number| Slot { primary: below(number, 2), ..Slot::default() };
        let slots = (100..100 + [0, 3, SLOTS as u64][below(1, 3) as usize]).map(slot).collect();
        let named = (10..16).filter(|&name| below(name, 2) == 0);
        State {
            version: seed,
            term: below(2, 2),
            servers: vec![Member::default(); below(3, 3) as usize],
            map: (below(4, 4) > 0).then_some(SlotMap { version: seed, slots }),
            tables: named.map(|name| table(name, below(name + 10, 2)).into()).collect(),
            staged: vec![table(0, 9); below(5, 2) as usize],
            tokens: vec![Default::default(); below(6, 3) as usize],
            dropped: (30..34).filter(|&origin| below(origin, 3) > 0).collect(),
            ..State::default()
        }
    }

    #[test]
    fn a_change_turns_any_state_into_any_other() {
        let states: Vec<_> = (0..40).map(random_state).chain([State::default()]).collect();
        for old in &states {
            for new in &states {
                let sent = new.changes_since(old).encode_to_vec();
                let mut state = old.clone();
                state.apply(StateChange::decode(&sent[..]).unwrap());
                assert_eq!(&state, new);
            }
        }
    }

    #[test]
    fn a_small_change_of_a_large_state_is_small() {
        let old = State {
            servers: vec![Member { node_id: 1, ..Member::default() }; 1000],
            map: Some(SlotMap { version: 1, slots: vec![Slot::default(); SLOTS] }),
            tables: (0..4000).map(|name| table(name, name).into()).collect(),
            ..State::default()
        };
        let mut new = old.clone();
        new.put_table(table(5000, 5000).into());
        new.remove_table("t0007");
        new.map.as_mut().unwrap().slots[3].primary = 1;
        assert!(new.changes_since(&old).encoded_len() < 60);
    }
}
