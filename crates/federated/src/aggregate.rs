//! From an attempt's updates to the next state. Sums are float64, so their order hardly matters.

use std::collections::BTreeMap;
use std::io;

use bytemuck::{cast_slice, cast_slice_mut};
use multiversion::multiversion;
use shardwell_wire::federated::strategy::Kind;
use shardwell_wire::federated::{Section, Strategy};

use crate::metrics::Totals;
use crate::optimizer::{Weight, step};
use crate::privacy::Noise;
use crate::update::{CHUNK, Decoder, Format, Piece, Source};
use crate::{Closed, Closing, Rules, secure};

/// The numbers, of all updates together, that a robust strategy looks at in one go.
const ROBUST_NUMBERS: usize = 1 << 18;

/// How much an update counts.
#[derive(Clone, Copy)]
pub struct Worth {
    pub examples: u64,
    /// The rounds that have ended since its client took the model.
    pub staleness: u64,
    pub norm: f64,
}

pub struct Aggregator<S> {
    /// Of the changes, or as integers of the masked updates. It keeps its memory from round to round.
    sums: Vec<f64>,
    totals: Totals,
    /// By client, the updates that a strategy needs one by one, with the caps of their changes.
    kept: BTreeMap<String, (S, [f64; 2])>,
}

impl<S> Default for Aggregator<S> {
    fn default() -> Self {
        Self { sums: Vec::new(), totals: Totals::default(), kept: BTreeMap::new() }
    }
}

impl<S: Source> Aggregator<S> {
    pub fn clear(&mut self) {
        self.sums.clear();
        self.kept.clear();
        self.totals = Totals::default();
    }

    pub fn kept(&self, client: &str) -> Option<&S> {
        self.kept.get(client).map(|(update, _)| update)
    }

    /// Takes an update that has been inspected. After an error, the attempt is spoilt.
    pub fn add(
        &mut self,
        rules: &Rules,
        state: &[f32],
        client: &str,
        update: S,
        worth: Worth,
    ) -> io::Result<()> {
        if rules.settings.is_secure() {
            return self.add_masked(Format::of(rules).bytes() / size_of::<u64>(), &update);
        }
        let caps = rules.caps(worth.norm);
        if rules.settings.rule().keeps_updates() {
            self.kept.insert(client.into(), (update, caps));
            return Ok(());
        }
        let weight = rules.weight(worth.examples) as f64;
        let (share, discount) = match rules.is_async() {
            true => (1.0, (1.0 + worth.staleness as f64).sqrt().recip()),
            false => (weight, 1.0),
        };
        self.totals.weights[0] += weight;
        self.totals.weights[1] += share;
        self.totals.unclipped += rules.vote(worth.norm) as f64;
        self.sums.resize(rules.layout.numbers(), 0.0);
        let factors = [weight * caps[0], share * discount * caps[1]];
        let mut decoder = Decoder::new(rules, Format::of(rules), state);
        for piece in Piece::all(rules.layout, CHUNK) {
            let changes = decoder.decode(&update, &piece)?;
            accumulate(&mut self.sums[piece.numbers.clone()], changes, piece.pick(factors));
        }
        Ok(())
    }

    fn add_masked(&mut self, words: usize, update: &S) -> io::Result<()> {
        self.sums.resize(words, 0.0);
        let mut room = vec![0u64; CHUNK];
        for (at, sums) in cast_slice_mut::<_, u64>(&mut self.sums).chunks_mut(CHUNK).enumerate() {
            let start = at * size_of_val(&*room);
            let bytes = update.read(start..start + size_of_val(sums), cast_slice_mut(&mut room))?;
            secure::add(sums, cast_slice(bytes));
        }
        Ok(())
    }

    /// Ends an attempt, and turns `new`, which is a copy of `old`, into the next state. An
    /// evaluation needs neither. The inner error is for masks that have not cancelled.
    pub fn conclude(
        &mut self,
        mut closing: Closing,
        old: &[f32],
        new: &mut [f32],
    ) -> io::Result<Result<Closed, String>> {
        let rules = closing.rules.clone();
        if let Some(secrets) = closing.secrets.take() {
            match secrets.unmask(&rules, &mut self.sums, &closing.metric_names) {
                Ok(tail) => (self.totals, closing.sums, closing.examples) = tail,
                Err(why) => return Ok(Err(why)),
            }
        }
        if rules.terms.evaluates || rules.settings.is_custom() {
            return Ok(Ok(closing.finish(0.0)));
        }
        if rules.is_private() {
            self.sums.resize(rules.layout.numbers(), 0.0);
            self.totals.weights = [rules.terms.expected; 2];
            Noise::of_changes(&rules).add(&mut self.sums, &mut closing.random);
        }
        self.step(&rules, old, new)?;
        settle_buffers(&rules, old, new);
        Ok(Ok(closing.finish(self.totals.unclipped)))
    }

    fn step(&self, rules: &Rules, old: &[f32], new: &mut [f32]) -> io::Result<()> {
        let layout = rules.layout;
        let strategy = rules.settings.rule();
        let (wide, singles, moments) = layout.split_mut(new);
        let (first, second) = moments.split_at_mut(layout.weights().min(moments.len()));
        let mut decoder = Decoder::new(rules, Format::of(rules), old);
        let mut means = Vec::new();
        let mut columns = Vec::new();
        for piece in Piece::all(layout, ROBUST_NUMBERS / self.kept.len().max(1)) {
            means.clear();
            if strategy.keeps_updates() {
                self.trim(strategy, &mut decoder, &piece, &mut columns, &mut means)?;
            } else {
                let total = piece.pick(self.totals.weights);
                means.extend(self.sums[piece.numbers.clone()].iter().map(|sum| sum / total));
            }
            if piece.section == Section::Buffers {
                step(Strategy::default(), &means, &mut wide[piece.numbers], [&mut [], &mut []]);
                continue;
            }
            let moments = [&mut *first, &mut *second]
                .map(|it| it.get_mut(piece.from(layout.buffers)).unwrap_or_default());
            match piece.section {
                Section::Singles => {
                    step(strategy, &means, &mut singles[piece.from(layout.wide())], moments)
                }
                _ => step(strategy, &means, &mut wide[piece.numbers], moments),
            }
        }
        Ok(())
    }

    /// The mean of each number's middle values. A median is the narrowest of such means.
    fn trim(
        &self,
        strategy: Strategy,
        decoder: &mut Decoder<'_>,
        piece: &Piece,
        columns: &mut Vec<f64>,
        means: &mut Vec<f64>,
    ) -> io::Result<()> {
        let count = self.kept.len();
        // So that 0.29 of 100 is 29.
        let cut = if strategy.kind() == Kind::Median {
            count
        } else {
            (strategy.trim * count as f64 + 1e-9) as usize
        };
        let cut = cut.min((count - 1) / 2);
        columns.resize(count * piece.numbers.len(), 0.0);
        for (at, (update, caps)) in self.kept.values().enumerate() {
            let factor = piece.pick(*caps);
            let values = decoder.decode(update, piece)?;
            columns.chunks_mut(count).zip(values).for_each(|(column, it)| column[at] = it * factor);
        }
        means.extend(columns.chunks_mut(count).map(|column| {
            column.select_nth_unstable_by(cut, f64::total_cmp);
            let above = &mut column[cut..];
            let kept = count - 2 * cut;
            above.select_nth_unstable_by(kept - 1, f64::total_cmp);
            above[..kept].iter().sum::<f64>() / kept as f64
        }));
        Ok(())
    }
}

/// Makes each buffer a value of its type again, after averaging, rounding or noise.
fn settle_buffers(rules: &Rules, old: &[f32], new: &mut [f32]) {
    let old = rules.layout.split(old).0;
    let new = rules.layout.split_mut(new).0;
    for (tensor, place) in rules.settings.shared().into_iter().filter(|(it, _)| it.is_buffer) {
        let (least, most) = tensor.bounds().expect("the settings were checked").into_inner();
        let (is_whole, is_single) = (tensor.is_whole(), tensor.dtype == "float32");
        // Noise that took a variance to zero would make a layer divide by it.
        let floor = tensor.is_variance().then_some(if rules.is_private() { 0.5 } else { 0.0 });
        for (value, &old) in new[place.clone()].iter_mut().zip(&old[place]) {
            let held = value.max(floor.map_or(least, |share| share * old.max(0.0))).min(most);
            *value = match (is_whole, is_single) {
                (true, _) if rules.is_private() => old,
                (true, _) => held.round_ties_even(),
                (_, true) => f32::store(held).into(),
                _ => held,
            };
        }
    }
}

#[multiversion(targets = "simd")]
fn accumulate(sums: &mut [f64], values: &[f64], factor: f64) {
    sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += factor * value);
}
