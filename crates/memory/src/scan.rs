//! The search for NaNs and infinities that both ends of a write make.

use multiversion::multiversion;

/// The position of the first NaN or infinity.
#[multiversion(targets = "simd")]
pub fn first_non_finite(values: &[f32]) -> Option<usize> {
    // A maximum with no early exit vectorizes; the slow search runs only on bad input.
    let largest = values.iter().fold(0, |most, value| most.max(value.abs().to_bits()));
    if largest < f32::INFINITY.to_bits() {
        return None;
    }
    values.iter().position(|value| !value.is_finite())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_each_kind_at_each_position() {
        assert_eq!(first_non_finite(&[f32::MAX, f32::MIN, -0.0]), None);
        for bad in [f32::NAN, -f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
            for position in 0..70 {
                let mut values = [1.0; 70];
                values[position] = bad;
                assert_eq!(first_non_finite(&values), Some(position));
            }
        }
    }
}
