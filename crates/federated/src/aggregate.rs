//! From a round's updates to the next state. Sums are float64, so their order hardly matters.

use std::io;

use bytemuck::cast_slice_mut;
use multiversion::multiversion;
use shardwell_wire::federated::strategy::Kind;
use shardwell_wire::federated::{Settings, Strategy};

use super::update::{CHUNK, Decoder, Format, Piece, Source};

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

/// Sets the moments that follow a first model.
pub fn begin_state(settings: &Settings, state: &mut [f32]) {
    let layout = settings.layout();
    let tau = settings.rule().tau;
    let moments = &mut state[layout.words()..];
    let (first, second) = moments.split_at_mut(layout.weights.min(moments.len()));
    first.fill(0.0);
    second.fill((tau * tau) as f32);
}

pub struct Aggregator<S> {
    /// Of the buffers and then of the weights. It keeps its memory from round to round.
    sums: Vec<f64>,
    /// What those two are to be divided by.
    totals: [f64; 2],
    /// A robust strategy's updates, each with the factor that caps its norm.
    kept: Vec<(S, f64)>,
}

impl<S> Default for Aggregator<S> {
    fn default() -> Self {
        Self { sums: Vec::new(), totals: [0.0; 2], kept: Vec::new() }
    }
}

impl<S: Source> Aggregator<S> {
    pub fn clear(&mut self) {
        self.sums.clear();
        self.kept.clear();
        self.totals = [0.0; 2];
    }

    /// Takes an update that has been inspected. After an error, the round is spoilt.
    pub fn add(
        &mut self,
        settings: &Settings,
        state: &[f32],
        update: S,
        worth: Worth,
    ) -> io::Result<()> {
        let format = Format::of(settings);
        let examples = worth.examples as f64;
        let cap = settings.max_norm.map_or(1.0, |most| (most / worth.norm).min(1.0));
        if settings.rule().is_robust() {
            self.kept.push((update, cap));
            return Ok(());
        }
        let (share, discount) = match settings.is_async() {
            true => (1.0, (1.0 + worth.staleness as f64).sqrt().recip()),
            false => (examples, 1.0),
        };
        self.totals = [self.totals[0] + examples, self.totals[1] + share];
        self.sums.resize(format.layout.buffers + format.layout.weights, 0.0);
        let mut decoder = Decoder::new(format, state);
        for piece in format.pieces(CHUNK) {
            let factor = if piece.of_buffers { examples } else { share * discount * cap };
            accumulate(self.sums_of(format, &piece), decoder.decode(&update, &piece)?, factor);
        }
        Ok(())
    }

    fn sums_of(&mut self, format: Format, piece: &Piece) -> &mut [f64] {
        &mut self.sums[if piece.of_buffers { 0 } else { format.layout.buffers }..]
            [piece.numbers.clone()]
    }

    /// Writes the state that follows `old`. There must have been an update.
    pub fn conclude(
        &mut self,
        settings: &Settings,
        old: &[f32],
        new: &mut [f32],
    ) -> io::Result<()> {
        let format = Format::of(settings);
        let strategy = settings.rule();
        new.copy_from_slice(old);
        let (buffers, rest) = new.split_at_mut(2 * format.layout.buffers);
        let buffers = cast_slice_mut::<_, f64>(buffers);
        let (weights, moments) = rest.split_at_mut(format.layout.weights);
        let (first, second) = moments.split_at_mut(weights.len().min(moments.len()));
        let mut decoder = Decoder::new(format, old);
        let mut means = Vec::new();
        let mut columns = Vec::new();
        for piece in format.pieces(ROBUST_NUMBERS / self.kept.len().max(1)) {
            means.clear();
            if strategy.is_robust() {
                self.trim(strategy, &mut decoder, &piece, &mut columns, &mut means)?;
            } else {
                let total = self.totals[usize::from(!piece.of_buffers)];
                means.extend(self.sums_of(format, &piece).iter().map(|sum| sum / total));
            }
            if piece.of_buffers {
                buffers[piece.numbers].copy_from_slice(&means);
            } else {
                let moments = [&mut *first, &mut *second]
                    .map(|it| it.get_mut(piece.numbers.clone()).unwrap_or_default());
                step(strategy, &means, &mut weights[piece.numbers], moments);
            }
        }
        for (tensor, place) in settings.places().filter(|(it, _)| it.is_buffer) {
            let round =
                |it: f64| if tensor.is_whole() { it.round_ties_even() } else { store(it).into() };
            buffers[place].iter_mut().for_each(|it| *it = round(*it));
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
        for (at, (update, cap)) in self.kept.iter().enumerate() {
            let factor = if piece.of_buffers { 1.0 } else { *cap };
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

/// Finite updates must never make an infinite model.
#[inline(always)]
fn store(value: f64) -> f32 {
    (value as f32).clamp(f32::MIN, f32::MAX)
}

#[multiversion(targets = "simd")]
fn accumulate(sums: &mut [f64], values: &[f64], factor: f64) {
    sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += factor * value);
}

#[multiversion(targets = "simd")]
fn step(strategy: Strategy, changes: &[f64], weights: &mut [f32], moments: [&mut [f32]; 2]) {
    let Strategy { lr, beta1, beta2, tau, .. } = strategy;
    let [first, second] = moments;
    let pairs = weights.iter_mut().zip(changes);
    match strategy.kind() {
        Kind::FedAvgM => {
            for ((weight, change), momentum) in pairs.zip(first) {
                let velocity = beta1 * f64::from(*momentum) + change;
                *weight = store(f64::from(*weight) + lr * velocity);
                *momentum = store(velocity);
            }
        }
        kind @ (Kind::FedAdam | Kind::FedYogi) => {
            for (((weight, change), first), second) in pairs.zip(first).zip(second) {
                let square = change * change;
                let old = f64::from(*second);
                let mean = beta1 * f64::from(*first) + (1.0 - beta1) * change;
                let sign = f64::from(square > old) - f64::from(square < old);
                let gain = if kind == Kind::FedYogi { square * sign } else { square - old };
                let variance = old + (1.0 - beta2) * gain;
                *weight = store(f64::from(*weight) + lr * mean / (variance.sqrt() + tau));
                *first = store(mean);
                *second = store(variance);
            }
        }
        kind => {
            let lr = if kind == Kind::FedBuff { lr } else { 1.0 };
            pairs.for_each(|(weight, change)| *weight = store(f64::from(*weight) + lr * change));
        }
    }
}
