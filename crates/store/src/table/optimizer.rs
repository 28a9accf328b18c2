//! The update rules. A row holds its weights, then the rule's vectors, then its single numbers.
//!
//! The loops are plain, and are vectorized where `rows` inlines them. None fuses or reorders
//! arithmetic, so every processor computes the same bits.
//!
//! A committed step cannot fail, so every number that is stored saturates at the largest float32.
//! That changes no finite number.

use shardwell_wire::table::settings::{self, Optimizer};

/// Moves one row by one gradient.
pub(crate) trait Rule {
    fn apply(&mut self, weights: &mut [f32], state: &mut [f32], gradient: &[f32]);
}

/// What an optimizer keeps beside each row's weights.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct StateLayout {
    /// Numbers in all.
    pub(crate) width: usize,
    /// The leading numbers that start at `initial`. The rest start at zero.
    accumulators: usize,
    initial: f32,
}

impl StateLayout {
    pub(crate) fn new(optimizer: Option<Optimizer>, dim: usize) -> Self {
        let one_if = |on: bool| usize::from(on);
        let (width, accumulators, initial) = match optimizer {
            None => (0, 0, 0.0),
            Some(Optimizer::Sgd(it)) if it.momentum == 0.0 => (0, 0, 0.0),
            Some(Optimizer::Sgd(it)) => (dim + one_if(it.dampening != 0.0), 0, 0.0),
            Some(Optimizer::Adagrad(it)) => {
                (dim + one_if(it.lr_decay != 0.0), dim, it.initial_accumulator_value)
            }
            Some(Optimizer::RowwiseAdagrad(it)) => {
                (1 + one_if(it.lr_decay != 0.0), 1, it.initial_accumulator_value)
            }
            Some(
                Optimizer::Adam(settings::Adam { amsgrad, .. })
                | Optimizer::AdamW(settings::AdamW { amsgrad, .. }),
            ) => ((2 + one_if(amsgrad)) * dim + 1, 0, 0.0),
            Some(Optimizer::Ftrl(it)) => (2 * dim, dim, it.initial_accumulator_value),
            Some(_) => super::unknown_setting(),
        };
        Self { width, accumulators, initial: initial as f32 }
    }

    #[inline(always)]
    pub(crate) fn reset(&self, state: &mut [f32]) {
        for (at, number) in state.iter_mut().enumerate() {
            *number = if at < self.accumulators { self.initial } else { 0.0 };
        }
    }
}

/// Counts a step in a number that holds an integer's bits, and gives the count before it.
#[inline(always)]
fn count_step(steps: &mut f32) -> u32 {
    let before = steps.to_bits();
    *steps = f32::from_bits(before.saturating_add(1));
    before
}

/// Limits a number's magnitude, and that of a NaN too. Floats of one sign are ordered as their bits
/// are, and an integer minimum takes one cycle where a float's takes several.
#[inline(always)]
fn clip(number: f32, limit: f32) -> f32 {
    let bits = number.to_bits().cast_signed().min(limit.to_bits().cast_signed());
    f32::from_bits(bits.cast_unsigned().min((-limit).to_bits()))
}

/// Replaces an infinity or a NaN by the largest finite number of its sign.
#[inline(always)]
pub(crate) fn saturate(number: f32) -> f32 {
    clip(number, f32::MAX)
}

/// The same for a sum of squares, which can only overflow upwards.
#[inline(always)]
fn saturate_above(number: f32) -> f32 {
    f32::from_bits(number.to_bits().cast_signed().min(f32::MAX.to_bits().cast_signed()) as u32)
}

/// The least gradient whose square overflows. A rule that divides by the root of the squares clips
/// gradients here. Otherwise a saturated square would be far too small, and the step far too long.
const ROOT_OF_MAX: f32 = (1u128 << 64) as f32;

/// The numbers in a vector register.
const LANES: usize = 8;

/// Replaces each weight by what `step` makes of it and its gradient, saturated.
///
/// It reads all lanes before it writes any. The compiler would otherwise unroll a short row's loop
/// and leave it scalar, since it cannot prove that the slices are apart.
#[inline(always)]
fn update(weights: &mut [f32], gradient: &[f32], step: impl Fn(f32, f32) -> f32) {
    let (weights, last_weights) = weights.as_chunks_mut::<LANES>();
    let (gradient, last_gradients) = gradient.as_chunks::<LANES>();
    for (weights, gradient) in weights.iter_mut().zip(gradient) {
        *weights = std::array::from_fn(|lane| saturate(step(weights[lane], gradient[lane])));
    }
    for (weight, &gradient) in last_weights.iter_mut().zip(last_gradients) {
        *weight = saturate(step(*weight, gradient));
    }
}

/// With `eps` at zero, a zero gradient must not make 0 / 0.
#[inline(always)]
fn divide(numerator: f32, denominator: f32) -> f32 {
    let quotient = numerator / denominator;
    if denominator > 0.0 { quotient } else { 0.0 }
}

/// What PyTorch's optimizers do to a gradient first.
#[derive(Clone, Copy)]
struct Penalty {
    sign: f32,
    weight_decay: f32,
}

impl Penalty {
    fn new(maximize: bool, weight_decay: f64) -> Self {
        Self { sign: if maximize { -1.0 } else { 1.0 }, weight_decay: weight_decay as f32 }
    }

    #[inline(always)]
    fn on(self, gradient: f32, weight: f32) -> f32 {
        self.sign * gradient + self.weight_decay * weight
    }
}

pub(crate) struct Sgd {
    lr: f32,
    momentum: f32,
    undamped: f32,
    nesterov: bool,
    penalty: Penalty,
}

impl Sgd {
    pub(crate) fn new(it: settings::Sgd, lr: Option<f64>) -> Self {
        Self {
            lr: lr.unwrap_or(it.lr) as f32,
            momentum: it.momentum as f32,
            undamped: (1.0 - it.dampening) as f32,
            nesterov: it.nesterov,
            penalty: Penalty::new(it.maximize, it.weight_decay),
        }
    }
}

impl Rule for Sgd {
    #[inline(always)]
    fn apply(&mut self, weights: &mut [f32], state: &mut [f32], gradient: &[f32]) {
        let Self { lr, momentum, undamped, nesterov, penalty } = *self;
        let Some((velocity, steps)) = state.split_at_mut_checked(weights.len()) else {
            return update(weights, gradient, |weight, gradient| {
                weight - lr * penalty.on(gradient, weight)
            });
        };
        // PyTorch does not dampen the first step.
        let first = steps.first_mut().is_some_and(|steps| count_step(steps) == 0);
        let share = if first { 1.0 } else { undamped };
        for ((weight, velocity), &gradient) in weights.iter_mut().zip(velocity).zip(gradient) {
            let gradient = penalty.on(gradient, *weight);
            *velocity = saturate(momentum * *velocity + share * gradient);
            let step = if nesterov { gradient + momentum * *velocity } else { *velocity };
            *weight = saturate(*weight - lr * step);
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Adagrad {
    lr: f32,
    lr_decay: f32,
    eps: f32,
    penalty: Penalty,
}

impl Adagrad {
    pub(crate) fn new(it: settings::Adagrad, lr: Option<f64>) -> Self {
        Self {
            lr: lr.unwrap_or(it.lr) as f32,
            lr_decay: it.lr_decay as f32,
            eps: it.eps as f32,
            penalty: Penalty::new(it.maximize, it.weight_decay),
        }
    }

    #[inline(always)]
    fn step(self, lr: f32, weights: &mut [f32], sums: &mut [f32], gradient: &[f32]) {
        for ((weight, sum), &gradient) in weights.iter_mut().zip(sums).zip(gradient) {
            let gradient = clip(self.penalty.on(gradient, *weight), ROOT_OF_MAX);
            *sum = saturate_above(*sum + gradient * gradient);
            *weight = saturate(*weight - lr * divide(gradient, sum.sqrt() + self.eps));
        }
    }

    /// This step's rate. `steps` is empty unless the rate decays.
    #[inline(always)]
    fn rate(&self, steps: &mut [f32]) -> f32 {
        match steps {
            [steps] => self.lr / (1.0 + count_step(steps) as f32 * self.lr_decay),
            _ => self.lr,
        }
    }
}

impl Rule for Adagrad {
    #[inline(always)]
    fn apply(&mut self, weights: &mut [f32], state: &mut [f32], gradient: &[f32]) {
        let (sums, steps) = state.split_at_mut(weights.len());
        let lr = self.rate(steps);
        if weights.len() != LANES {
            return self.step(lr, weights, sums, gradient);
        }
        // A row of one vector is vectorized only on copies, for the reason given at `update`.
        let mut new_weights: [f32; LANES] = std::array::from_fn(|lane| weights[lane]);
        let mut new_sums: [f32; LANES] = std::array::from_fn(|lane| sums[lane]);
        self.step(lr, &mut new_weights, &mut new_sums, gradient);
        weights.copy_from_slice(&new_weights);
        sums.copy_from_slice(&new_sums);
    }
}

pub(crate) struct RowwiseAdagrad(Adagrad);

impl RowwiseAdagrad {
    pub(crate) fn new(it: settings::RowwiseAdagrad, lr: Option<f64>) -> Self {
        let settings::RowwiseAdagrad { lr_decay, weight_decay, eps, maximize, .. } = it;
        let defaults = settings::Adagrad::default();
        let same =
            settings::Adagrad { lr: it.lr, lr_decay, weight_decay, eps, maximize, ..defaults };
        Self(Adagrad::new(same, lr))
    }
}

impl Rule for RowwiseAdagrad {
    #[inline(always)]
    fn apply(&mut self, weights: &mut [f32], state: &mut [f32], gradient: &[f32]) {
        let Adagrad { eps, penalty, .. } = self.0;
        // A fixed number of partial sums vectorizes, and adds in the same order everywhere.
        let mut partial = [0.0; LANES];
        let mut add_squares = |weights: &[f32], gradient: &[f32]| {
            for ((partial, &weight), &gradient) in partial.iter_mut().zip(weights).zip(gradient) {
                let gradient = penalty.on(gradient, weight);
                *partial += gradient * gradient;
            }
        };
        let (weight_chunks, last_weights) = weights.as_chunks::<LANES>();
        let (gradient_chunks, last_gradients) = gradient.as_chunks::<LANES>();
        for (weights, gradient) in weight_chunks.iter().zip(gradient_chunks) {
            add_squares(weights, gradient);
        }
        add_squares(last_weights, last_gradients);
        let (sum, steps) = state.split_at_mut(1);
        sum[0] = saturate_above(sum[0] + partial.iter().sum::<f32>() / weights.len() as f32);
        let rate = saturate(divide(self.0.rate(steps), sum[0].sqrt() + eps));
        update(weights, gradient, |weight, gradient| {
            weight - rate * clip(penalty.on(gradient, weight), ROOT_OF_MAX)
        });
    }
}

/// Adam's bias corrections at one step.
#[derive(Clone, Copy, Default)]
struct Correction {
    step: u32,
    rate: f32,
    inverse_root: f32,
}

pub(crate) struct Adam {
    lr: f64,
    betas: [f64; 2],
    eps: f32,
    penalty: Penalty,
    /// AdamW's decay, as the share of a weight that remains.
    kept: f32,
    /// A larger gradient overflows the mean of the squares.
    largest_gradient: f32,
    /// Powers are slow, and most rows of a batch are at one of a few steps.
    corrections: [Correction; 64],
}

impl Adam {
    pub(crate) fn new(it: settings::Adam, lr: Option<f64>) -> Self {
        Self {
            lr: lr.unwrap_or(it.lr),
            betas: [it.beta1, it.beta2],
            eps: it.eps as f32,
            penalty: Penalty::new(it.maximize, it.weight_decay),
            kept: 1.0,
            // The margin covers the roundings of the product.
            largest_gradient: ROOT_OF_MAX * (1.000_001 / (1.0 - it.beta2).sqrt()) as f32,
            corrections: [Correction::default(); 64],
        }
    }

    pub(crate) fn decoupled(it: settings::AdamW, lr: Option<f64>) -> Self {
        let settings::AdamW { beta1, beta2, eps, amsgrad, maximize, .. } = it;
        let lr = lr.unwrap_or(it.lr);
        let plain = settings::Adam { lr, beta1, beta2, eps, weight_decay: 0.0, amsgrad, maximize };
        Self { kept: saturate((1.0 - lr * it.weight_decay) as f32), ..Self::new(plain, None) }
    }

    #[inline(always)]
    fn correction(&mut self, step: u32) -> Correction {
        let cached = &mut self.corrections[step as usize % 64];
        if cached.step != step {
            let [first, second] = self.betas.map(|beta| 1.0 - power(beta, step));
            let inverse_root = second.sqrt().recip() as f32;
            *cached = Correction { step, rate: saturate((self.lr / first) as f32), inverse_root };
        }
        *cached
    }
}

/// By squaring, since `powi` may round differently from one platform to the next.
fn power(mut base: f64, mut exponent: u32) -> f64 {
    let mut product = 1.0;
    while exponent > 0 {
        product *= if exponent % 2 == 1 { base } else { 1.0 };
        base *= base;
        exponent /= 2;
    }
    product
}

impl Rule for Adam {
    #[inline(always)]
    fn apply(&mut self, weights: &mut [f32], state: &mut [f32], gradient: &[f32]) {
        let (steps, vectors) = state.split_last_mut().expect("Adam counts steps");
        let Correction { rate, inverse_root, .. } =
            self.correction(count_step(steps).saturating_add(1));
        let Self { eps, penalty, kept, largest_gradient, betas: [beta1, beta2], .. } = *self;
        let share1 = (1.0 - beta1) as f32;
        let share2 = (1.0 - beta2) as f32;
        let (means, rest) = vectors.split_at_mut(weights.len());
        let (squares, peaks) = rest.split_at_mut(weights.len());
        let moments = means.iter_mut().zip(&mut *squares);
        for (((mean, square), &weight), &gradient) in moments.zip(&*weights).zip(gradient) {
            let gradient = clip(penalty.on(gradient, weight), largest_gradient);
            // It lies between the old mean and the gradient, so it cannot overflow.
            *mean += share1 * (gradient - *mean);
            *square = saturate_above(beta2 as f32 * *square + share2 * gradient * gradient);
        }
        // `peaks` is empty without AMSGrad.
        peaks.iter_mut().zip(&*squares).for_each(|(peak, &square)| *peak = peak.max(square));
        let squares = if peaks.is_empty() { squares } else { &mut peaks[..weights.len()] };
        for ((weight, &mean), &square) in weights.iter_mut().zip(&*means).zip(&*squares) {
            let step = divide(mean, square.sqrt() * inverse_root + eps);
            *weight = saturate(kept * *weight - rate * step);
        }
    }
}

/// FTRL-Proximal. It stores the paper's z times the rate, which is the same at a constant rate
/// and lets a scheduler change the rate, even to zero, without rescaling every weight.
#[derive(Clone, Copy)]
pub(crate) struct Ftrl {
    lr: f32,
    /// The rate times l1.
    threshold: f32,
    /// Beta, plus the rate times l2.
    stiffness: f32,
}

impl Ftrl {
    pub(crate) fn new(it: settings::Ftrl, lr: Option<f64>) -> Self {
        let lr = lr.unwrap_or(it.lr);
        let threshold = saturate((lr * it.l1) as f32);
        let stiffness = saturate((it.beta + lr * it.l2) as f32);
        Self { lr: lr as f32, threshold, stiffness }
    }

    /// FTRL derives the weights from its state, and would forget weights that were set by hand.
    /// This makes the state imply them.
    #[inline(always)]
    fn adopt(&self, weights: &[f32], state: &mut [f32]) {
        let (sums, linears) = state.split_at_mut(weights.len());
        for ((linear, &sum), &weight) in linears.iter_mut().zip(&*sums).zip(weights) {
            let margin = if weight == 0.0 { 0.0 } else { self.threshold.copysign(weight) };
            *linear = saturate(-weight * (self.stiffness + sum.sqrt()) - margin);
        }
    }
}

impl Rule for Ftrl {
    #[inline(always)]
    fn apply(&mut self, weights: &mut [f32], state: &mut [f32], gradient: &[f32]) {
        let Self { lr, threshold, stiffness } = *self;
        let (sums, linears) = state.split_at_mut(weights.len());
        let state = sums.iter_mut().zip(linears);
        for ((weight, (sum, linear)), &gradient) in weights.iter_mut().zip(state).zip(gradient) {
            let old_root = sum.sqrt();
            let gradient = clip(gradient, ROOT_OF_MAX);
            *sum = saturate_above(*sum + gradient * gradient);
            let root = sum.sqrt();
            *linear = saturate(*linear + (lr * gradient - (root - old_root) * *weight));
            let shrunk = (linear.abs() - threshold).max(0.0).copysign(-*linear);
            let solution = saturate(shrunk / (stiffness + root));
            *weight = if stiffness + root > 0.0 { solution } else { *weight };
        }
    }
}

/// `assign` or `add`. The optimizer's state stays, as when PyTorch code writes to a parameter.
pub(crate) struct ByHand {
    add: bool,
    ftrl: Option<Ftrl>,
}

impl ByHand {
    pub(crate) fn new(add: bool, optimizer: Option<Optimizer>) -> Self {
        let ftrl = match optimizer {
            Some(Optimizer::Ftrl(it)) => Some(Ftrl::new(it, None)),
            _ => None,
        };
        Self { add, ftrl }
    }
}

impl Rule for ByHand {
    #[inline(always)]
    fn apply(&mut self, weights: &mut [f32], state: &mut [f32], values: &[f32]) {
        if self.add {
            update(weights, values, |weight, value| weight + value);
        } else {
            weights.copy_from_slice(values);
        }
        if let Some(ftrl) = &self.ftrl {
            ftrl.adopt(weights, state);
        }
    }
}
