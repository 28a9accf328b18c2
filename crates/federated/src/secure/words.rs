//! An update as integers, which add up modulo 2⁶⁴: each change times the client's weight in fixed
//! point, and then the tail.

use multiversion::multiversion;

use super::metric_table::TABLE_WORDS;
use crate::Rules;
use crate::update::TAIL_WORDS;

/// The tail's words. The first is 1, so that its sum shows whether the masks have cancelled.
pub(super) const COUNT: usize = 0;
pub(super) const WEIGHT: usize = 1;
pub(super) const EXAMPLES: usize = 2;
pub(super) const UNCLIPPED: usize = 3;
pub(super) const TABLE: usize = 4;
const _: () = assert!(TABLE + TABLE_WORDS == TAIL_WORDS);

/// The integer that stands for 1, in buffers and in weights. Buffers, such as counts, change by more.
pub(super) fn units(rules: &Rules) -> [f64; 2] {
    if rules.is_private() {
        [2f64.powi(40) / rules.terms.clip; 2]
    } else {
        [2f64.powi(16), 2f64.powi(24)]
    }
}

/// What no word of any of so many members may reach, so that their sum cannot overflow.
pub(super) fn limit(members: usize) -> f64 {
    2f64.powi(63) / members.next_power_of_two() as f64
}

/// Returns whether all are below the limit. Rounding towards zero never adds to a norm.
#[multiversion(targets = "simd")]
pub(super) fn quantize(
    changes: &[f64],
    factor: f64,
    limit: f64,
    truncates: bool,
    words: &mut [u64],
) -> bool {
    // Adding this rounds a number below 2⁵¹ to a whole one, which is then in the low bits.
    const SHIFT: f64 = (3u64 << 51) as f64;
    let largest = changes.iter().fold(0, |most, change| most.max(change.abs().to_bits()));
    let largest = f64::from_bits(largest) * factor;
    let pairs = words.iter_mut().zip(changes);
    if truncates || largest >= (1u64 << 51) as f64 {
        pairs.for_each(|(word, change)| *word = (change * factor) as i64 as u64);
    } else {
        pairs.for_each(|(word, change)| {
            *word = (change * factor + SHIFT).to_bits().wrapping_sub(SHIFT.to_bits());
        });
    }
    largest + 0.5 < limit
}
