//! Splits a graph read among the servers, and joins their answers in the order of its inputs. The
//! client does this, and so does a server that relays.

use bytemuck::{Pod, cast_slice};
use shardwell_model::{Error, slot_of};

use crate::messages::graph_read::{Op, Plain};
use crate::messages::{Feature, Found, GraphRead};

/// The count of a node that has no value.
pub const ABSENT: u32 = u32::MAX;
/// A reply stops at about this many bytes of items, and the rest is asked for again.
pub const REPLY_BYTES: usize = 32 << 20;
const MOST_INPUTS: usize = 1 << 18;

pub type Input = [i64; 2];

impl GraphRead {
    pub fn slot_of(&self, [first, second]: Input) -> usize {
        match self.op {
            Some(Op::Between(_)) => second as usize,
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
                plain != Plain::Degree as i32 && plain != Plain::Linked as i32
            }
            _ => true,
        }
    }

    /// As many as are sure to be answered in one reply, if that is known.
    pub fn most_inputs(&self) -> usize {
        match self.op {
            Some(Op::Sample(sample)) => {
                (REPLY_BYTES / 8 / sample.k.unwrap_or(1).max(1) as usize).clamp(1, MOST_INPUTS)
            }
            _ => MOST_INPUTS,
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
}

impl<T: Pod> Ragged<T> {
    /// Adds items after those that it has.
    pub fn extend(&mut self, items: &[T], weights: &[f32]) {
        if !weights.is_empty() {
            self.weights.resize(self.items.len(), 1.0);
            self.weights.extend_from_slice(weights);
        }
        self.items.extend_from_slice(items);
    }

    /// Gives the last items their weights too, if any has one.
    pub fn seal(&mut self) {
        if !self.weights.is_empty() {
            self.weights.resize(self.items.len(), 1.0);
        }
    }
}

#[derive(Default)]
struct Share<T> {
    inputs: Vec<Input>,
    found: Ragged<T>,
    /// The last count may yet grow.
    unfinished: bool,
}

pub struct Gather<T> {
    read: GraphRead,
    /// For each input, unless there is only one server.
    servers: Vec<u16>,
    shares: Vec<Share<T>>,
    pub features: Vec<Feature>,
}

impl<T: Pod + Default> Gather<T> {
    /// `owners` has each slot's server, of `count`.
    pub fn new(
        read: GraphRead,
        inputs: Vec<Input>,
        owners: impl Fn(usize) -> usize,
        count: usize,
    ) -> Self {
        let (mut shares, mut servers): (Vec<Share<T>>, _) =
            ((0..count).map(|_| Share::default()).collect(), Vec::new());
        if count == 1 {
            shares[0].inputs = inputs;
        } else {
            shares.iter_mut().for_each(|share| share.inputs.reserve(inputs.len() / count * 9 / 8));
            servers.extend(inputs.iter().map(|&input| owners(read.slot_of(input)) as u16));
            inputs
                .into_iter()
                .zip(&servers)
                .for_each(|(input, &server)| shares[usize::from(server)].inputs.push(input));
        }
        Self { read, servers, shares, features: Vec::new() }
    }

    /// What to ask a server next, and the payload for it.
    pub fn request(&self, server: usize) -> Option<(GraphRead, &[u8])> {
        let Share { inputs, found, unfinished } = &self.shares[server];
        let rest = &inputs[found.counts.len() - usize::from(*unfinished)..];
        let skip = found.counts.last().filter(|_| *unfinished).map_or(0, |&count| count.into());
        let payload = cast_slice(&rest[..rest.len().min(self.read.most_inputs())]);
        (!rest.is_empty()).then(|| (GraphRead { skip, ..self.read.clone() }, payload))
    }

    /// `payload` must be aligned.
    pub fn accept(&mut self, server: usize, found: Found, payload: &[u8]) -> Result<(), Error> {
        let (share, done) = (&mut self.shares[server], found.done as usize);
        let left = share.inputs.len() - share.found.counts.len() + usize::from(share.unfinished);
        let parse = || {
            let (counts, rest) = payload.split_at_checked((4 * done).next_multiple_of(8))?;
            let counts: &[u32] = &bytemuck::try_cast_slice(counts).ok()?[..done];
            let items = counts.iter().filter(|&&it| it != ABSENT && self.read.has_items());
            let count: usize = items.map(|&it| it as usize).sum();
            let (items, weights) = rest.split_at_checked(count * size_of::<T>())?;
            let whole = weights.len() == if found.weighted { 4 * count } else { 0 };
            let weights =
                if weights.is_empty() { &[] } else { bytemuck::try_cast_slice(weights).ok()? };
            // Asking for the rest must go on from some items, or it would never end.
            let begun = counts.last().is_some_and(|last| (1..ABSENT).contains(last));
            let resumable = !found.unfinished || begun && self.read.has_items();
            (whole && resumable && done <= left && (done > 0 || left == 0)).then_some((
                counts,
                bytemuck::try_cast_slice(items).ok()?,
                weights,
            ))
        };
        let (mut counts, items, weights) =
            parse().ok_or_else(|| Error::unavailable("a server's answer makes no sense"))?;
        if let (true, Some(last)) = (share.unfinished, share.found.counts.last_mut()) {
            *last = last.saturating_add(
                counts.split_off_first().copied().filter(|&it| it != ABSENT).unwrap_or(0),
            );
        }
        share.found.counts.extend_from_slice(counts);
        share.found.extend(items, weights);
        (share.unfinished, self.features) = (found.unfinished, found.features);
        Ok(())
    }

    /// As they were given, to begin again under another map.
    pub fn into_inputs(mut self) -> Vec<Input> {
        if let [only] = &mut self.shares[..] {
            return std::mem::take(&mut only.inputs);
        }
        let mut shares: Vec<_> = self.shares.into_iter().map(|it| it.inputs.into_iter()).collect();
        self.servers.into_iter().filter_map(|server| shares[usize::from(server)].next()).collect()
    }

    /// Whether no server has a request left.
    pub fn is_complete(&self) -> bool {
        self.shares
            .iter()
            .all(|share| share.found.counts.len() == share.inputs.len() && !share.unfinished)
    }

    /// The items that have come so far.
    pub fn items(&self) -> usize {
        self.shares.iter().map(|share| share.found.items.len()).sum()
    }

    /// Once no server has a request left.
    pub fn finish(mut self) -> Ragged<T> {
        self.shares.iter_mut().for_each(|share| share.found.seal());
        if let [only] = &mut self.shares[..] {
            return std::mem::take(&mut only.found);
        }
        let weighted = self.shares.iter().any(|share| !share.found.weights.is_empty());
        let (items, has_items) = (self.items(), self.read.has_items());
        self.shares
            .iter_mut()
            .filter(|_| weighted)
            .for_each(|it| it.found.weights.resize(it.found.items.len(), 1.0));
        let mut all = Ragged {
            counts: Vec::with_capacity(self.servers.len()),
            items: Vec::with_capacity(items),
            weights: Vec::with_capacity(if weighted { items } else { 0 }),
        };
        let mut cursors = vec![(0, 0); self.shares.len()];
        for server in self.servers.into_iter().map(usize::from) {
            let (found, (input, item)) = (&self.shares[server].found, &mut cursors[server]);
            let count = found.counts[*input];
            all.counts.push(count);
            *input += 1;
            if has_items && count != ABSENT {
                let stretch = *item..*item + count as usize;
                all.items.extend_from_slice(&found.items[stretch.clone()]);
                all.weights.extend_from_slice(found.weights.get(stretch).unwrap_or_default());
                *item += count as usize;
            }
        }
        all
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unfinished_answer_must_end_in_some_items() {
        let accept = |inputs: usize, payload: &[u64]| {
            let mut gather =
                Gather::<i64>::new(GraphRead::default(), vec![[0, 0]; inputs], |_| 0, 1);
            let found = Found { done: inputs as u32, unfinished: true, ..Found::default() };
            gather.accept(0, found, cast_slice(payload))
        };
        assert!(accept(1, &[1, 7]).is_ok());
        for (inputs, payload) in [(0, &[][..]), (1, &[0]), (1, &[ABSENT.into()])] {
            assert!(accept(inputs, payload).unwrap_err().message.contains("makes no sense"));
        }
    }
}
