//! The search for NaNs and infinities that both ends of a write make.

use multiversion::multiversion;

/// A NaN counts as larger than any number.
#[multiversion(targets = "simd")]
pub fn largest_magnitude(values: &[f32]) -> f32 {
    f32::from_bits(values.iter().fold(0, |most, value| most.max(value.abs().to_bits())))
}

/// The position of the first NaN, or number of a greater magnitude than `limit`.
pub fn first_beyond(values: &[f32], limit: f32) -> Option<usize> {
    // A maximum with no early exit vectorizes; the slow search runs only on bad input.
    if largest_magnitude(values) <= limit {
        return None;
    }
    values.iter().position(|value| value.abs().to_bits() > limit.to_bits())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_each_kind_at_each_position() {
        assert_eq!(first_beyond(&[f32::MAX, f32::MIN, -0.0], f32::MAX), None);
        for bad in [f32::NAN, -f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
            for position in 0..70 {
                let mut values = [1.0; 70];
                values[position] = bad;
                assert_eq!(first_beyond(&values, f32::MAX), Some(position));
            }
        }
    }
}
