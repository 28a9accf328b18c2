//! Unguessable numbers, and seeded ones.

use crate::slot::mix;

/// They come from the system each time, so a fork cannot repeat them.
pub fn random_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the system has a source of randomness");
    bytes
}

/// 64 random bits.
pub fn random_u64() -> u64 {
    u64::from_le_bytes(random_bytes())
}

/// A token of 128 random bits, in hexadecimal.
pub fn random_token() -> String {
    format!("{:032x}", u128::from_le_bytes(random_bytes()))
}

/// A seeded stream of numbers that is the same on every machine.
#[derive(Clone, Copy)]
pub struct Random(u64);

impl Random {
    /// Each `stream` is independent of the others.
    #[inline(always)]
    pub fn new(seed: u64, stream: u64) -> Self {
        Self(mix(mix(seed) ^ stream.wrapping_mul(0xd6e8_feb8_6659_fd93)))
    }

    #[inline(always)]
    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        mix(self.0)
    }

    #[inline(always)]
    pub fn below(&mut self, bound: u64) -> u64 {
        ((u128::from(self.bits()) * u128::from(bound)) >> 64) as u64
    }

    /// From 0 up to but not including 1.
    #[inline(always)]
    pub fn unit(&mut self) -> f64 {
        (self.bits() >> 11) as i64 as f64 / (1u64 << 53) as f64
    }
}
