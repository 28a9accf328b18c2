//! One line: `id slot unseen_days delta_score show click w state(w) [x state(x)]`.
//!
//! The embedding is `w`, one number, and then `x`. Each of the two has a state of its own.

use shardwell_store::Tally;
use shardwell_wire::table::settings::{
    Adagrad, Adam, Optimizer, RowwiseAdagrad, Sgd, SparseSettings,
};

/// The numbers between the id and `w`.
const HEAD: usize = 5;
/// Where a beta's power has underflowed, no bias is left to correct.
const MANY_STEPS: u32 = 1 << 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    Sgd,
    Adagrad,
    StdAdagrad,
    Adam,
    SharedAdam,
}

/// What the files do not record.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    dim: u32,
    rule: Rule,
    pub lr: f64,
    pub initial_g2sum: f64,
    pub betas: [f64; 2],
}

impl Layout {
    /// With Paddle's defaults.
    pub fn new(dim: u32, rule: Rule) -> Self {
        let lr = if matches!(rule, Rule::Adam | Rule::SharedAdam) { 0.001 } else { 0.05 };
        Self { dim, rule, lr, initial_g2sum: 3.0, betas: [0.9, 0.999] }
    }

    pub(super) fn settings(&self) -> SparseSettings {
        let Self { lr, initial_g2sum: initial_accumulator_value, betas: [beta1, beta2], .. } =
            *self;
        // Paddle's step is lr × √(G0 / (G0 + G)).
        let scaled = lr * initial_accumulator_value.sqrt();
        let optimizer: Optimizer = match self.rule {
            Rule::Sgd => Sgd { lr, ..Sgd::default() }.into(),
            Rule::Adagrad => {
                RowwiseAdagrad { lr: scaled, initial_accumulator_value, ..Default::default() }
                    .into()
            }
            Rule::StdAdagrad => {
                Adagrad { lr: scaled, initial_accumulator_value, ..Default::default() }.into()
            }
            Rule::Adam | Rule::SharedAdam => Adam { lr, beta1, beta2, ..Adam::default() }.into(),
        };
        let mut settings = SparseSettings::new(self.dim).with_optimizer(optimizer);
        settings.track_scores = true;
        settings
    }

    /// The numbers of state for a part of `len` weights.
    fn state(&self, len: usize) -> usize {
        match self.rule {
            Rule::Sgd => 0,
            Rule::Adagrad => 1,
            Rule::StdAdagrad => len,
            Rule::Adam => 2 * len + 2,
            Rule::SharedAdam => 4,
        }
    }

    /// Fills `words` with the row as a table stores it. `numbers` is scratch.
    pub(super) fn parse(
        &self,
        line: &str,
        numbers: &mut Vec<f32>,
        words: &mut [f32],
    ) -> Result<(i64, Tally), String> {
        let mut fields = line.split_ascii_whitespace();
        let id = fields.next().unwrap_or_default();
        let id: u64 = id
            .parse()
            .map_err(|_| format!("the id {:?} is not an unsigned 64-bit integer", clipped(id)))?;
        numbers.clear();
        for field in fields {
            let number = field.parse().ok().filter(|it: &f32| it.is_finite());
            numbers.push(
                number.ok_or_else(|| format!("{:?} is not a finite number", clipped(field)))?,
            );
        }
        let dim = self.dim as usize;
        let found = numbers.len();
        let short = HEAD + 1 + self.state(1);
        let long = short + dim - 1 + self.state(dim - 1);
        if found != short && found != long {
            let [found, short, long] = [found, short, long].map(|count| count + 1);
            return Err(format!(
                "it has {found} fields, but this --dim and --rule make {long}, or {short} in a short row"
            ));
        }
        let (w, x) = numbers[HEAD..].split_at(short - HEAD);
        let (x, x_state) = x.split_at(x.len().min(dim - 1));
        words.fill(0.0);
        let (weights, state) = words.split_at_mut(dim);
        weights[0] = w[0];
        weights[1..][..x.len()].copy_from_slice(x);
        self.convert(&w[1..], x_state, state)
            .map_err(|why| format!("{why}; are --dim and --rule right?"))?;
        Ok((id as i64, [numbers[3], numbers[4]]))
    }

    /// `x` is empty in a short row, and `state` is zeros.
    fn convert(&self, w: &[f32], x: &[f32], state: &mut [f32]) -> Result<(), &'static str> {
        let dim = self.dim as usize;
        let initial = self.initial_g2sum as f32;
        match self.rule {
            Rule::Sgd => {}
            Rule::Adagrad => {
                check_squares(w).and(check_squares(x))?;
                let share = 1.0 / dim as f32;
                state[0] = initial + share * w[0] + (1.0 - share) * x.first().unwrap_or(&0.0);
            }
            Rule::StdAdagrad => {
                check_squares(w).and(check_squares(x))?;
                state.fill(initial);
                state.iter_mut().zip(w.iter().chain(x)).for_each(|(sum, more)| *sum += more);
            }
            Rule::Adam | Rule::SharedAdam => {
                let steps = self.steps(w)?;
                state[2 * dim] = f32::from_bits(steps);
                for (part, columns) in [(w, 0..1), (x, 1..dim)] {
                    let Some(moments) = part.len().checked_sub(2) else { continue };
                    let (means, squares) = part[..moments].split_at(moments / 2);
                    check_squares(squares)?;
                    // `x` starts later than `w`, but a row here has one count of steps. Scaling
                    // leaves its moments as they were after correction.
                    let own = self.steps(part)?;
                    let [first, second] = self.betas.map(|beta| {
                        let unbias = |steps: u32| 1.0 - beta.powf(steps.into());
                        if own == 0 { 0.0 } else { (unbias(steps) / unbias(own)) as f32 }
                    });
                    for (column, (mean, square)) in columns.zip(means.iter().zip(squares).cycle()) {
                        state[column] = first * mean;
                        state[dim + column] = second * square;
                    }
                }
            }
        }
        let finite = state.iter().all(|it| it.is_finite());
        if finite { Ok(()) } else { Err("its optimizer's state is beyond float32 once converted") }
    }

    /// An Adam state ends with the betas' powers for its next step.
    fn steps(&self, state: &[f32]) -> Result<u32, &'static str> {
        let powers = state.last_chunk::<2>().expect("Adam's state has them").map(f64::from);
        if powers.iter().zip(self.betas).any(|(&power, beta)| !(0.0..=beta + 1e-5).contains(&power))
        {
            return Err("its last two numbers are no powers of the --betas");
        }
        let steps = (powers[1].ln() / self.betas[1].ln()).round() - 1.0;
        Ok((steps as u32).min(MANY_STEPS))
    }
}

fn check_squares(sums: &[f32]) -> Result<(), &'static str> {
    if sums.iter().all(|&sum| sum >= 0.0) { Ok(()) } else { Err("a sum of squares is negative") }
}

fn clipped(field: &str) -> String {
    field.chars().take(40).collect()
}
