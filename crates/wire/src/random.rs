//! Unguessable numbers. They come from the system each time, so a fork cannot repeat them.

pub(crate) fn random_bytes<const N: usize>() -> [u8; N] {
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
