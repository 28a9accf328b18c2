//! What one version of the state makes of one server.

use std::collections::BTreeMap;

use shardwell_model::SlotSet;
use shardwell_wire::messages::{Slot, State};

#[derive(Default)]
pub struct Roles {
    pub version: u64,
    pub(crate) node_id: u64,
    pub(crate) slots: Vec<Slot>,
    /// The slots whose primary it is.
    pub owned: SlotSet,
    /// Of those, the ones that it answers for: it is not handing them over.
    pub led: SlotSet,
    /// The slots whose rows it has, in any role.
    pub held: SlotSet,
    /// The slots of which it is being given a copy.
    pub learning: SlotSet,
    /// Of those, the ones whose old rows it keeps.
    pub catching_up: SlotSet,
    /// Each list of secondaries, in the order in which changes reach them, with its owned slots.
    pub chains: Vec<(Vec<u64>, SlotSet)>,
}

impl Roles {
    pub fn new(state: &State, node_id: u64) -> Self {
        let owned = state.slots_where(|slot| slot.primary == node_id);
        let mut chains = BTreeMap::<Vec<_>, SlotSet>::new();
        for number in owned.iter() {
            let chain = state.slots()[number].secondaries().map(|it| it.node_id).collect();
            chains.entry(chain).or_default().insert(number);
        }
        chains.remove(&Vec::new());
        let followed = state.slots_where(|slot| slot.secondaries().any(|it| it.node_id == node_id));
        Self {
            version: state.version,
            node_id,
            slots: state.slots().into(),
            owned,
            led: owned.intersection(&state.slots_where(|slot| slot.transfer_since == 0)),
            held: owned.union(&followed),
            learning: state
                .slots_where(|slot| slot.learner.is_some_and(|it| it.node_id == node_id)),
            catching_up: state.slots_where(|slot| {
                slot.learner.is_some_and(|it| it.node_id == node_id && it.catches_up)
            }),
            chains: chains.into_iter().collect(),
        }
    }

    /// The slots whose history ends here: it no longer holds them, or begins a new copy of them.
    pub fn discarded_since(&self, old: &Self) -> SlotSet {
        let is_copied_anew =
            |&slot: &usize| self.slots[slot].learner.is_some_and(|it| it.since > old.version);
        let kept = self.held.difference(&self.learning.iter().filter(is_copied_anew).collect());
        old.held.difference(&kept)
    }

    /// The same for a server that has replayed its log, which does not say which slots were held.
    pub fn discarded_after_replay(&self) -> SlotSet {
        SlotSet::all().difference(&self.held.difference(&self.learning))
    }

    /// The chains that a change in `slots` must go down, each with its part of those slots.
    pub fn chains_of(&self, slots: SlotSet) -> impl Iterator<Item = (&[u64], SlotSet)> {
        let parts =
            self.chains.iter().map(move |(chain, all)| (&chain[..], all.intersection(&slots)));
        parts.filter(|(_, slots)| !slots.is_empty())
    }

    /// For each owned slot that has a learner: the slot, the learner, and since when.
    pub fn learners(&self) -> impl Iterator<Item = (usize, u64, u64)> {
        self.owned
            .iter()
            .filter_map(|slot| self.slots[slot].learner.map(|it| (slot, it.node_id, it.since)))
    }
}
