//! A row's first value: a pure function of the seed, the table's name and the id.
//!
//! Rows that were never written are not stored, so this function is part of every model and must
//! never change. It uses only correctly rounded operations, and so gives the same bits on every
//! processor; a library's logarithm or sine would not.

use std::f32::consts::{LN_2, PI, SQRT_2};

use shardwell_model::mix;
use shardwell_wire::table::settings::{Init, SparseSettings};
use xxhash_rust::xxh3::xxh3_64_with_seed;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Initializer {
    Normal { key: u64, std: f32 },
    Uniform { key: u64, low: f32, high: f32 },
    Constant(f32),
}

impl Initializer {
    pub(crate) fn new(table: &str, settings: &SparseSettings) -> Self {
        let key = |seed| settings.init_key.unwrap_or(xxh3_64_with_seed(table.as_bytes(), seed));
        match settings.init.expect("the settings were checked") {
            Init::Normal(it) => Self::Normal { key: key(it.seed), std: it.std as f32 },
            Init::Uniform(it) => {
                Self::Uniform { key: key(it.seed), low: it.low as f32, high: it.high as f32 }
            }
            Init::Constant(it) => Self::Constant(it.value as f32),
            _ => super::unknown_setting(),
        }
    }

    pub(crate) fn key(&self) -> Option<u64> {
        match *self {
            Self::Normal { key, .. } | Self::Uniform { key, .. } => Some(key),
            Self::Constant(_) => None,
        }
    }

    #[inline(always)]
    pub(crate) fn fill(&self, id: i64, weights: &mut [f32]) {
        match *self {
            Self::Constant(value) => weights.fill(value),
            Self::Uniform { key, low, high } => {
                let stream = Stream::new(key, id);
                for (column, weight) in weights.iter_mut().enumerate() {
                    *weight = (low + (high - low) * unit(stream.bits(column as u32))).min(high);
                }
            }
            Self::Normal { key, std } => {
                let stream = Stream::new(key, id);
                let (front, back) = weights.split_at_mut(weights.len() / 2);
                for (pair, (first, second)) in front.iter_mut().zip(&mut *back).enumerate() {
                    (*first, *second) = stream.normal_pair(pair as u32, std);
                }
                if let Some(odd) = back.get_mut(front.len()) {
                    *odd = stream.normal_pair(front.len() as u32, std).0;
                }
            }
        }
    }
}

/// One row's random numbers, by counter. 32-bit arithmetic lets a row's columns share a vector.
#[derive(Clone, Copy)]
pub(crate) struct Stream(u32, u32);

impl Stream {
    #[inline(always)]
    pub(crate) fn new(key: u64, id: i64) -> Self {
        let bits = mix(mix(id as u64) ^ key);
        Self(bits as u32, (bits >> 32) as u32)
    }

    #[inline(always)]
    pub(crate) fn bits(self, counter: u32) -> u32 {
        let mut bits = self.0.wrapping_add(counter.wrapping_mul(0x9e37_79b9));
        bits = (bits ^ (bits >> 16)).wrapping_mul(0x85eb_ca6b) ^ self.1;
        bits = (bits ^ (bits >> 13)).wrapping_mul(0xc2b2_ae35);
        (bits ^ (bits >> 16)).wrapping_mul(0x85eb_ca6b)
    }

    /// Two independent normal numbers, by Box and Muller's method.
    #[inline(always)]
    fn normal_pair(self, pair: u32, std: f32) -> (f32, f32) {
        let radius = std * (-2.0 * ln(unit(self.bits(2 * pair)))).sqrt();
        // Half a turn, and one more bit to choose which half.
        let bits = self.bits(2 * pair + 1);
        let (sine, cosine) = sin_cos(PI * (unit(bits) - 0.5));
        (radius * sine, f32::from_bits((radius * cosine).to_bits() ^ (bits >> 8 << 31)))
    }
}

/// Strictly between 0 and 1, from the top 23 bits.
#[inline(always)]
fn unit(bits: u32) -> f32 {
    ((bits >> 8) | 1) as i32 as f32 / (1 << 24) as f32
}

/// The natural logarithm of a positive normal number, from the series for artanh.
#[inline(always)]
fn ln(x: f32) -> f32 {
    // x = mantissa × 2^exponent, with the mantissa between √½ and √2.
    let exponent = (x.to_bits() as i32 - (SQRT_2 / 2.0).to_bits() as i32) >> 23;
    let mantissa = f32::from_bits((x.to_bits() as i32 - (exponent << 23)) as u32);
    let ratio = (mantissa - 1.0) / (mantissa + 1.0);
    let square = ratio * ratio;
    let series = 2.0 + square * (2.0 / 3.0 + square * (2.0 / 5.0 + square * (2.0 / 7.0)));
    exponent as f32 * LN_2 + ratio * series
}

/// The sine and cosine between -π/2 and π/2, from their Taylor series.
#[inline(always)]
fn sin_cos(x: f32) -> (f32, f32) {
    let square = x * x;
    let odd = 1.0 / 120.0 + square * (-1.0 / 5040.0 + square * (1.0 / 362_880.0));
    let even = -1.0 / 720.0 + square * (1.0 / 40_320.0 + square * (-1.0 / 3_628_800.0));
    let sine = x * (1.0 + square * (-1.0 / 6.0 + square * odd));
    (sine, 1.0 + square * (-0.5 + square * (1.0 / 24.0 + square * even)))
}

#[cfg(test)]
mod tests {
    use shardwell_wire::table::settings::{Normal, Uniform};

    use super::*;

    fn row(table: &str, init: impl Into<Init>, id: i64) -> [f32; 3] {
        let mut weights = [0.0; 3];
        Initializer::new(table, &SparseSettings::new(3).with_init(init)).fill(id, &mut weights);
        weights
    }

    #[test]
    fn values_are_frozen() {
        let normal = row("ids", Normal { std: 1.0, seed: 0 }, 7);
        let uniform = row("ids", Uniform { low: -1.0, high: 1.0, seed: 5 }, -1);
        assert_eq!(normal, [2.1871316, 0.48043674, 0.47970447]);
        assert_eq!(uniform, [0.24527442, 0.08038819, 0.2909826]);
    }

    #[test]
    fn name_seed_and_id_each_matter() {
        let normal = |seed| Normal { std: 1.0, seed };
        let base = row("a", normal(0), 1);
        for other in [row("b", normal(0), 1), row("a", normal(1), 1), row("a", normal(0), 2)] {
            assert!(base.iter().all(|value| !other.contains(value)));
        }
    }

    #[test]
    fn the_series_match_the_library() {
        for step in (1..1 << 24).step_by(4098).chain([(1 << 24) - 1]) {
            let unit = step as f32 / (1 << 24) as f32;
            assert!((ln(unit) / unit.ln() - 1.0).abs() < 1e-6, "ln {unit}");
            let angle = PI * (unit - 0.5);
            let (sine, cosine) = sin_cos(angle);
            assert!((sine - angle.sin()).hypot(cosine - angle.cos()) < 5e-6, "angle {angle}");
        }
    }
}
