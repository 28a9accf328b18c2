//! Weights in 16 bits, two to a word.

use bytemuck::{cast_slice, cast_slice_mut};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use shardwell_wire::table::settings::{Dtype, largest};

use super::init::Stream;

#[inline(always)]
pub(crate) fn widen(dtype: Dtype, words: &[f32], out: &mut [f32]) {
    match dtype {
        Dtype::Float32 => out.copy_from_slice(words),
        Dtype::Float16 => cast_slice::<_, f16>(words)[..out.len()].convert_to_f32_slice(out),
        Dtype::Bfloat16 => {
            let wide = |&bits: &u16| f32::from_bits(u32::from(bits) << 16);
            out.iter_mut().zip(cast_slice(words).iter().map(wide)).for_each(|(out, it)| *out = it);
        }
        _ => super::unknown_setting(),
    }
}

/// Rounds to the nearest.
#[inline(always)]
pub(crate) fn narrow(dtype: Dtype, weights: &[f32], words: &mut [f32]) {
    match dtype {
        Dtype::Float32 => words.copy_from_slice(weights),
        Dtype::Float16 => {
            cast_slice_mut::<_, f16>(words)[..weights.len()].convert_from_f32_slice(weights)
        }
        Dtype::Bfloat16 => {
            cast_slice_mut::<_, bf16>(words)[..weights.len()].convert_from_f32_slice(weights)
        }
        _ => super::unknown_setting(),
    }
}

/// Moves each weight to one of the two nearest that `dtype` holds, by chance and in proportion to
/// their nearness, so that steps too small to show still add up. It saturates at the largest.
///
/// The chance is a function of the id and of `turn`, so training repeats to the bit.
#[inline(always)]
pub(crate) fn round_by_chance(dtype: Dtype, id: i64, turn: u32, weights: &mut [f32]) {
    let stream = Stream::new(shardwell_model::mix(turn.into()), id);
    let most = largest(dtype);
    for (column, weight) in weights.iter_mut().enumerate() {
        let size = weight.abs().min(most);
        let noise = stream.bits(column as u32);
        let chop =
            |bits: u32| f32::from_bits((size.to_bits() + (noise >> (32 - bits))) >> bits << bits);
        let rounded = match dtype {
            // Below its normal range, float16 counts in steps of 2⁻²⁴.
            Dtype::Float16 if size < f16::MIN_POSITIVE.to_f32_const() => {
                let steps = size * (1 << 24) as f32 + (noise >> 19) as f32 / (1 << 13) as f32;
                steps.floor() / (1 << 24) as f32
            }
            Dtype::Float16 => chop(13),
            _ => chop(16),
        };
        *weight = rounded.copysign(*weight);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stored(dtype: Dtype, weight: f32) -> f32 {
        let (mut words, mut out) = ([0.0], [0.0]);
        narrow(dtype, &[weight], &mut words);
        widen(dtype, &words, &mut out);
        out[0]
    }

    #[test]
    fn rounding_is_unbiased_and_lands_on_a_neighbour() {
        for dtype in [Dtype::Float16, Dtype::Bfloat16] {
            for exact in [1.0003, -0.99987, 3.3e-6, 1e-8, 40_007.0, 0.5, 0.0] {
                let rounded = (0..20_000).map(|turn| {
                    let mut weight = [exact];
                    round_by_chance(dtype, 7, turn, &mut weight);
                    assert_eq!(stored(dtype, weight[0]), weight[0]);
                    f64::from(weight[0])
                });
                let mut seen: Vec<f64> = rounded.collect();
                let mean = seen.iter().sum::<f64>() / seen.len() as f64;
                seen.sort_by(f64::total_cmp);
                seen.dedup();
                let gap = seen[seen.len() - 1] - seen[0];
                assert!(
                    seen.len() <= 2 && (mean - f64::from(exact)).abs() <= 0.02 * gap,
                    "{exact}"
                );
            }
        }
    }

    #[test]
    fn what_is_too_large_saturates() {
        let mut weights = [1e9, f32::NEG_INFINITY];
        round_by_chance(Dtype::Float16, 1, 1, &mut weights);
        assert_eq!(weights, [65_504.0, -65_504.0]);
    }
}
