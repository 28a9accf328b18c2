//! The records of an edit.

use std::sync::LazyLock;

use shardwell_model::{SLOTS, SlotSet, slot_of};

use crate::messages::edit::Action;
use crate::messages::list_key::Kind;
use crate::messages::{Edit, ListKey};

/// The bits of a weight of 1.
pub const ONE: u32 = 1f32.to_bits();
/// The slot that keeps a graph's counters.
pub static COUNTER_SLOT: LazyLock<usize> = LazyLock::new(|| slot_of(0));

/// An edge as one of its ends sees it. An id or a time that it lacks is 0.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Edge {
    pub near: i64,
    pub far: i64,
    /// The weight's bits, which sort as the weight does.
    pub weight: u32,
    pub id: i64,
    pub time: i64,
}

/// The columns that some edges have beside their ends.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Form {
    pub weighted: bool,
    pub has_ids: bool,
    pub has_times: bool,
}

impl Form {
    /// The words in a record.
    pub fn stride(self) -> usize {
        2 + usize::from(self.weighted) + usize::from(self.has_ids) + usize::from(self.has_times)
    }

    pub fn is_labelled(self) -> bool {
        self.has_ids || self.has_times
    }

    pub fn union(self, other: Self) -> Self {
        Self {
            weighted: self.weighted || other.weighted,
            has_ids: self.has_ids || other.has_ids,
            has_times: self.has_times || other.has_times,
        }
    }

    #[inline(always)]
    pub fn encode(self, edge: Edge, record: &mut [i64]) {
        record[..2].copy_from_slice(&[edge.near, edge.far]);
        if self.weighted {
            record[2] = edge.weight.into();
        }
        if self.has_ids {
            record[2 + usize::from(self.weighted)] = edge.id;
        }
        if self.has_times {
            record[self.stride() - 1] = edge.time;
        }
    }

    #[inline(always)]
    pub fn push(self, edge: Edge, words: &mut Vec<i64>) {
        let mut record = [0; 5];
        self.encode(edge, &mut record);
        words.extend_from_slice(&record[..self.stride()]);
    }

    #[inline(always)]
    pub fn decode(self, record: &[i64]) -> Edge {
        Edge {
            near: record[0],
            far: record[1],
            weight: if self.weighted { record[2] as u32 } else { ONE },
            id: if self.has_ids { record[2 + usize::from(self.weighted)] } else { 0 },
            time: if self.has_times { record[self.stride() - 1] } else { 0 },
        }
    }
}

/// An edit's payload, checked.
pub struct Records<'a> {
    pub stride: usize,
    /// If they are edges.
    pub form: Form,
    pub words: &'a [i64],
    /// A feature's values.
    pub values: &'a [u8],
}

/// Where one slot's words and values start.
pub type Bound = (u32, u32);

impl Edit {
    /// Without records yet.
    pub fn new(list: &ListKey, action: Action, form: Form) -> Self {
        let Form { weighted, has_ids, has_times } = form;
        let list = Some(list.clone());
        Self { list, action: action.into(), count: 0, weighted, has_ids, has_times }
    }

    pub fn kind(&self) -> Kind {
        self.list.as_ref().map_or(Kind::Nodes, ListKey::kind)
    }

    pub fn form(&self) -> Form {
        Form { weighted: self.weighted, has_ids: self.has_ids, has_times: self.has_times }
    }

    /// The words in a record.
    pub fn stride(&self) -> usize {
        match (self.kind(), self.action()) {
            (Kind::Nodes, _) | (_, Action::Erase | Action::RemoveIds | Action::Expire) => 1,
            (Kind::Feature | Kind::Counter, _) => 2,
            (Kind::Out | Kind::In, _) => self.form().stride(),
        }
    }

    /// Whether every server gets all of it.
    pub fn is_broadcast(&self) -> bool {
        match self.action() {
            Action::Clear | Action::RemoveIds | Action::Expire => true,
            Action::Remove => self.kind() == Kind::Nodes,
            Action::Add | Action::Erase | Action::Claim => false,
        }
    }

    /// Whether its action is known, and makes sense for its list.
    fn is_known(&self) -> bool {
        let kind = self.list.as_ref().map(|list| Kind::try_from(list.kind));
        let Ok(action) = Action::try_from(self.action) else { return false };
        let Some(Ok(kind)) = kind else { return kind.is_none() && action == Action::Clear };
        let is_of_edges = matches!(kind, Kind::Out | Kind::In);
        match action {
            Action::Add | Action::Clear => true,
            Action::Remove => is_of_edges || kind == Kind::Nodes,
            Action::Erase => matches!(kind, Kind::Nodes | Kind::Feature),
            Action::Claim => kind == Kind::Counter && self.count == 1,
            Action::RemoveIds => is_of_edges,
            Action::Expire => is_of_edges && self.count == 1,
        }
    }

    /// `payload` must be aligned.
    pub fn records<'a>(&self, payload: &'a [u8]) -> Option<Records<'a>> {
        let (words, values) =
            payload.split_at_checked(self.count as usize * self.stride() * size_of::<i64>())?;
        let words = if words.is_empty() { &[] } else { bytemuck::try_cast_slice(words).ok()? };
        Some(Records { stride: self.stride(), form: self.form(), words, values })
    }

    /// Checks everything, and gives each slot's start and then the last one's end.
    pub fn bounds(&self, payload: &[u8]) -> Result<Vec<Bound>, String> {
        let records =
            self.records(payload).filter(|_| self.is_known()).ok_or("the edit is malformed")?;
        let mut bounds = Vec::new();
        let mut bytes = 0usize;
        let valued = (self.kind(), self.action()) == (Kind::Feature, Action::Add);
        let weighted = self.weighted && records.stride > 2;
        if self.kind() == Kind::Counter && records.words.iter().step_by(2).any(|&id| id != 0) {
            return Err("a counter belongs to node 0".into());
        }
        for (at, record) in
            records.words.chunks(records.stride).enumerate().filter(|_| !self.is_broadcast())
        {
            let slot = slot_of(record[0]);
            if slot + 1 != bounds.len() {
                if slot + 1 < bounds.len() {
                    return Err("the records are not in ascending order of slot".into());
                }
                bounds.resize(slot + 1, ((at * records.stride) as u32, bytes as u32));
            }
            if valued {
                bytes = bytes.saturating_add(record[1] as usize);
            } else if weighted && record[2] as u64 > f32::MAX.to_bits().into() {
                return Err("a weight is negative or not finite".into());
            }
        }
        if bytes != records.values.len() {
            return Err("the values are not as long as their records say".into());
        }
        let words = if self.is_broadcast() { 0 } else { records.words.len() };
        bounds.resize(SLOTS + 1, (words as u32, bytes as u32));
        Ok(bounds)
    }

    /// The edit that has only the records in `slots`, and the stretches of `payload` for it.
    pub fn select<'a>(
        &self,
        payload: &'a [u8],
        bounds: &[Bound],
        slots: &SlotSet,
    ) -> (Self, Vec<&'a [u8]>) {
        if self.is_broadcast() {
            return (self.clone(), vec![payload]);
        }
        let values = 8 * bounds[SLOTS].0 as usize;
        let ends = || {
            slots
                .iter()
                .map(|slot| (bounds[slot], bounds[slot + 1]))
                .filter(|(from, to)| from != to)
        };
        let words = ends().map(|(from, to)| &payload[8 * from.0 as usize..8 * to.0 as usize]);
        let count = ends().map(|(from, to)| to.0 - from.0).sum::<u32>() / self.stride() as u32;
        let valued = ends().filter(|(from, to)| from.1 != to.1);
        let values =
            valued.map(|(from, to)| &payload[values + from.1 as usize..values + to.1 as usize]);
        (Self { count, ..self.clone() }, words.chain(values).collect())
    }
}
