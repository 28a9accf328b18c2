//! Splits a graph read among the servers, and joins their answers in the order of its inputs. The
//! client does this, and so does a server that relays.

use std::collections::TryReserveError;

use bytemuck::{Pod, cast_slice, try_cast_slice};
use shardwell_model::{Error, slot_of};

use crate::messages::graph_read::{Op, Plain, Temporal};
use crate::messages::{Feature, Found, GraphRead};

/// The count of a node that has no value.
pub const ABSENT: u32 = u32::MAX;
/// A reply stops at about this many bytes of items, and the rest is asked for again.
pub const REPLY_BYTES: usize = 32 << 20;
const MOST_INPUTS: usize = 1 << 18;

/// The most words in a read's `set`, so that it fits in a header.
pub const MOST_SET_WORDS: usize = 1 << 20;

/// What one lookup is about. Its meaning depends on the read's `Op`.
pub type Input = [i64; 2];

/// The positions of the columns that items can have when they are edges.
pub const IDS: usize = 0;
pub const TIMES: usize = 1;
pub const NEAR_ENDS: usize = 2;
pub const COLUMNS: usize = 3;

impl GraphRead {
    #[inline]
    pub fn slot_of<const N: usize>(&self, input: [i64; N]) -> usize {
        let (first, second) = (input[0], input[1]);
        match self.op {
            Some(Op::Between(_) | Op::ListEdges(_)) => second as usize,
            Some(Op::Plain(plain))
                if plain == Plain::Nth as i32 || plain == Plain::Edges as i32 =>
            {
                second as usize
            }
            _ => slot_of(first),
        }
    }

    /// Whether a count is of items that follow, and not the answer itself.
    pub fn has_items(&self) -> bool {
        match self.op {
            Some(Op::Between(between)) => !between.counted,
            Some(Op::Plain(plain)) => {
                ![Plain::Degree, Plain::Linked, Plain::Present].map(i32::from).contains(&plain)
            }
            _ => true,
        }
    }

    /// The words that one reply holds, with all the columns that it may have.
    pub fn most_items(&self) -> usize {
        let columns = match self.op {
            Some(Op::Sample(sample)) if sample.labelled => 2,
            Some(Op::ListEdges(_)) => COLUMNS,
            _ => 0,
        };
        REPLY_BYTES / size_of::<i64>() / (1 + columns)
    }

    /// The inputs to send at a time: as many as are sure to fit in one reply, if that is known.
    pub fn most_inputs(&self) -> usize {
        match self.op {
            Some(Op::Sample(sample)) => {
                (self.most_items() / sample.k.unwrap_or(1).max(1) as usize).clamp(1, MOST_INPUTS)
            }
            Some(Op::RowBytes(bytes)) => (REPLY_BYTES / (bytes as usize + 1)).clamp(1, MOST_INPUTS),
            _ => MOST_INPUTS,
        }
    }
}

impl Temporal {
    /// The least and the greatest time of the edges that an input of this time may draw.
    #[inline(always)]
    pub fn bounds(self, time: i64) -> (i64, i64) {
        let window = self.window.unwrap_or(u64::MAX);
        if self.forward {
            (time, time.saturating_add_unsigned(window))
        } else {
            (time.saturating_sub_unsigned(window), time)
        }
    }
}

/// Each input's count, and all their items.
#[derive(Clone, Debug, Default)]
pub struct Ragged<T> {
    pub counts: Vec<u32>,
    pub items: Vec<T>,
    /// For each item, or empty if all are 1.
    pub weights: Vec<f32>,
    /// Each for every item, or empty.
    pub columns: [Vec<i64>; COLUMNS],
}

impl<T: Pod> Ragged<T> {
    /// Adds items after those that it has.
    #[inline]
    pub fn extend(&mut self, items: &[T], weights: &[f32]) {
        if !weights.is_empty() {
            self.weights.resize(self.items.len(), 1.0);
            self.weights.extend_from_slice(weights);
        }
        self.items.extend_from_slice(items);
    }
}

/// Why a read could not be put together.
#[derive(Debug, thiserror::Error)]
pub enum GatherError {
    #[error("a server's answer makes no sense")]
    Malformed,
    #[error("there is no memory for the result of a graph read")]
    OutOfMemory(#[from] TryReserveError),
}

impl From<GatherError> for Error {
    fn from(error: GatherError) -> Self {
        Self::unavailable(error.to_string())
    }
}

/// One server's inputs, and what it has answered so far.
#[derive(Default)]
struct ServerRead<T, const N: usize> {
    inputs: Vec<[i64; N]>,
    found: Ragged<T>,
    /// The last count may yet grow.
    unfinished: bool,
}

impl<T, const N: usize> ServerRead<T, N> {
    /// The inputs that have no whole answer yet.
    fn rest(&self) -> &[[i64; N]] {
        &self.inputs[self.found.counts.len() - usize::from(self.unfinished)..]
    }
}

/// A reply's payload, checked.
struct Page<'a, T> {
    counts: &'a [u32],
    items: &'a [T],
    weights: &'a [f32],
    columns: [&'a [i64]; COLUMNS],
}

/// One read on its way. It allocates only in ways that can fail, since callers choose its size.
/// An input has `N` words.
pub struct Gather<T, const N: usize = 2> {
    read: GraphRead,
    /// Each input's server, unless there is only one.
    owners: Vec<u16>,
    servers: Vec<ServerRead<T, N>>,
    pub features: Vec<Feature>,
}

impl<T: Pod + Default, const N: usize> Gather<T, N> {
    /// `owner` gives each slot's server, of `count`.
    pub fn new(
        read: GraphRead,
        inputs: Vec<[i64; N]>,
        owner: impl Fn(usize) -> usize,
        count: usize,
    ) -> Result<Self, GatherError> {
        let mut servers: Vec<ServerRead<T, N>> =
            (0..count).map(|_| ServerRead::default()).collect();
        let mut owners = Vec::new();
        if count == 1 {
            servers[0].inputs = inputs;
        } else {
            owners.try_reserve_exact(inputs.len())?;
            owners.extend(inputs.iter().map(|&input| owner(read.slot_of(input)) as u16));
            for server in &mut servers {
                server.inputs.try_reserve_exact(inputs.len() / count * 9 / 8)?;
            }
            for (input, &owner) in inputs.into_iter().zip(&owners) {
                let theirs = &mut servers[usize::from(owner)].inputs;
                theirs.try_reserve(1)?;
                theirs.push(input);
            }
        }
        Ok(Self { read, owners, servers, features: Vec::new() })
    }

    /// What to ask a server next, and the payload for it.
    pub fn request(&self, server: usize) -> Option<(GraphRead, &[u8])> {
        let server = &self.servers[server];
        let rest = server.rest();
        if rest.is_empty() {
            return None;
        }
        let skip = match server.found.counts.last() {
            Some(&count) if server.unfinished => count.into(),
            _ => 0,
        };
        let payload = cast_slice(rest[..rest.len().min(self.read.most_inputs())].as_flattened());
        Some((GraphRead { skip, ..self.read.clone() }, payload))
    }

    /// Takes a server's reply, whose `payload` must be aligned.
    pub fn accept(
        &mut self,
        server: usize,
        found: Found,
        payload: &[u8],
    ) -> Result<(), GatherError> {
        let page = self.parse(server, &found, payload).ok_or(GatherError::Malformed)?;
        let Page { mut counts, items, weights, columns } = page;
        let server = &mut self.servers[server];
        let so_far = &mut server.found;
        so_far.counts.try_reserve(counts.len())?;
        so_far.items.try_reserve(items.len())?;
        if !weights.is_empty() {
            so_far.weights.try_reserve(so_far.items.len() + items.len() - so_far.weights.len())?;
        }
        for (all, new) in so_far.columns.iter_mut().zip(columns) {
            if !new.is_empty() {
                all.try_reserve(so_far.items.len() + items.len() - all.len())?;
                all.resize(so_far.items.len(), 0);
                all.extend_from_slice(new);
            }
        }
        if server.unfinished
            && let Some(last) = so_far.counts.last_mut()
        {
            let more = counts.split_off_first().copied().filter(|&count| count != ABSENT);
            *last = last.saturating_add(more.unwrap_or(0));
        }
        so_far.counts.extend_from_slice(counts);
        so_far.extend(items, weights);
        server.unfinished = found.unfinished;
        self.features = found.features;
        Ok(())
    }

    fn parse<'a>(&self, server: usize, found: &Found, payload: &'a [u8]) -> Option<Page<'a, T>> {
        let done = found.done as usize;
        let left = self.servers[server].rest().len();
        if done > left || done == 0 && left > 0 {
            return None;
        }
        let (counts, rest) = payload.split_at_checked((4 * done).next_multiple_of(8))?;
        let counts: &[u32] = &try_cast_slice(counts).ok()?[..done];
        let present = counts.iter().filter(|&&count| count != ABSENT).map(|&count| count as usize);
        let item_count = if self.read.has_items() { present.sum() } else { 0 };
        let (items, mut rest) = rest.split_at_checked(item_count * size_of::<T>())?;
        let mut columns = [&[][..]; COLUMNS];
        for (at, column) in columns.iter_mut().enumerate() {
            if found.columns >> at & 1 == 1 && item_count > 0 {
                *column = try_cast_slice(rest.split_off(..item_count * size_of::<i64>())?).ok()?;
            }
        }
        let weights = rest;
        if weights.len() != if found.weighted { 4 * item_count } else { 0 } {
            return None;
        }
        // Asking for the rest must go on from some items, or it would never end.
        let has_begun = counts.last().is_some_and(|last| (1..ABSENT).contains(last));
        if found.unfinished && !(has_begun && self.read.has_items()) {
            return None;
        }
        let weights = if weights.is_empty() { &[] } else { try_cast_slice(weights).ok()? };
        Some(Page { counts, items: try_cast_slice(items).ok()?, weights, columns })
    }

    /// The inputs as they were given, to begin again under another map.
    pub fn into_inputs(mut self) -> Result<Vec<[i64; N]>, GatherError> {
        if let [only] = &mut self.servers[..] {
            return Ok(std::mem::take(&mut only.inputs));
        }
        let mut rests: Vec<_> =
            self.servers.into_iter().map(|server| server.inputs.into_iter()).collect();
        let mut inputs = Vec::new();
        inputs.try_reserve_exact(self.owners.len())?;
        inputs.extend(self.owners.into_iter().filter_map(|owner| rests[usize::from(owner)].next()));
        Ok(inputs)
    }

    /// Whether no server has a request left.
    pub fn is_complete(&self) -> bool {
        self.servers.iter().all(|server| server.rest().is_empty())
    }

    /// The items that have come so far.
    pub fn items(&self) -> usize {
        self.servers.iter().map(|server| server.found.items.len()).sum()
    }

    /// Whether any answer so far has had a column.
    fn has_column(&self, column: usize) -> bool {
        self.servers.iter().any(|server| !server.found.columns[column].is_empty())
    }

    /// The size of an item with its columns, as far as they are known.
    pub fn item_bytes(&self) -> usize {
        size_of::<T>() + size_of::<i64>() * (0..COLUMNS).filter(|&at| self.has_column(at)).count()
    }

    /// The bytes that have yet to be allocated, if the result has this many items.
    pub fn bytes_to_come(&self, items: u64) -> u64 {
        // The answers of several servers are joined in a copy.
        let copies = if self.servers.len() == 1 { 1 } else { 2 };
        let missing = items.saturating_mul(copies).saturating_sub(self.items() as u64);
        missing.saturating_mul(self.item_bytes() as u64)
    }

    /// The answers in the order of the inputs, once the read is complete.
    pub fn finish(mut self) -> Result<Ragged<T>, GatherError> {
        let is_weighted = self.servers.iter().any(|server| !server.found.weights.is_empty());
        if is_weighted {
            for ServerRead { found, .. } in &mut self.servers {
                found.weights.try_reserve_exact(found.items.len() - found.weights.len())?;
                found.weights.resize(found.items.len(), 1.0);
            }
        }
        let columns = Vec::from_iter((0..COLUMNS).filter(|&at| self.has_column(at)));
        for ServerRead { found, .. } in &mut self.servers {
            for &at in &columns {
                let column = &mut found.columns[at];
                column.try_reserve_exact(found.items.len() - column.len())?;
                column.resize(found.items.len(), 0);
            }
        }
        if let [only] = &mut self.servers[..] {
            return Ok(std::mem::take(&mut only.found));
        }
        let mut all = Ragged::default();
        columns.iter().try_for_each(|&at| all.columns[at].try_reserve_exact(self.items()))?;
        all.counts.try_reserve_exact(self.owners.len())?;
        all.items.try_reserve_exact(self.items())?;
        all.weights.try_reserve_exact(if is_weighted { self.items() } else { 0 })?;
        let has_items = self.read.has_items();
        // For each server, its next input and its next item.
        let mut cursors = vec![(0, 0); self.servers.len()];
        for owner in self.owners.into_iter().map(usize::from) {
            let found = &self.servers[owner].found;
            let (input, item) = &mut cursors[owner];
            let count = found.counts[*input];
            all.counts.push(count);
            *input += 1;
            if has_items && count != ABSENT {
                let stretch = *item..*item + count as usize;
                all.items.extend_from_slice(&found.items[stretch.clone()]);
                for &at in &columns {
                    all.columns[at].extend_from_slice(&found.columns[at][stretch.clone()]);
                }
                all.weights.extend_from_slice(found.weights.get(stretch).unwrap_or_default());
                *item += count as usize;
            }
        }
        Ok(all)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unfinished_answer_must_end_in_some_items() {
        let accept = |inputs: usize, payload: &[u64]| {
            let mut gather =
                Gather::<i64>::new(GraphRead::default(), vec![[0, 0]; inputs], |_| 0, 1).unwrap();
            let found = Found { done: inputs as u32, unfinished: true, ..Found::default() };
            gather.accept(0, found, cast_slice(payload))
        };
        assert!(accept(1, &[1, 7]).is_ok());
        for (inputs, payload) in [(0, &[][..]), (1, &[0]), (1, &[ABSENT.into()])] {
            assert!(matches!(accept(inputs, payload), Err(GatherError::Malformed)));
        }
    }
}
