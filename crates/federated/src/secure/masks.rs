//! Keys, and the streams of AES-128-CTR that hide an update.

use aes::Aes128;
use aes::cipher::{KeyIvInit, StreamCipher};
use bytemuck::cast_slice_mut;
use multiversion::multiversion;
use ring::hkdf;
use x25519_dalek::{PublicKey, StaticSecret};

use super::Secret;

/// The words that a stream gives at a time, which stay in the nearest cache with those they go to.
const STREAM_WORDS: usize = 1024;

/// A key for one use. It has the attempt's ticket, and the positions of the members that it is for.
pub(super) fn derive(secret: &Secret, purpose: &str, ticket: u64, between: [u32; 2]) -> Secret {
    let [from, to] = between.map(u32::to_le_bytes);
    let info = [purpose.as_bytes(), &ticket.to_le_bytes(), &from, &to];
    let keys = hkdf::Salt::new(hkdf::HKDF_SHA256, b"shardwell secure aggregation").extract(secret);
    let mut key = Secret::default();
    keys.expand(&info, hkdf::HKDF_SHA256).and_then(|it| it.fill(&mut key)).expect("it is short");
    key
}

/// Nothing for a public key with which anyone would know the result.
pub(super) fn agree(own: &StaticSecret, other: &[u8]) -> Option<Secret> {
    let shared = own.diffie_hellman(&PublicKey::from(Secret::try_from(other).ok()?));
    shared.was_contributory().then(|| shared.to_bytes())
}

#[derive(Clone, Copy)]
pub(super) struct Mask {
    key: Secret,
    is_negative: bool,
}

impl Mask {
    pub(super) fn own(seed: &Secret, ticket: u64, position: u32) -> Self {
        Self { key: derive(seed, "own mask", ticket, [position; 2]), is_negative: false }
    }

    /// It is the opposite of the one that the other has.
    pub(super) fn pairwise(shared: &Secret, ticket: u64, own: u32, other: u32) -> Self {
        let key = derive(shared, "pairwise mask", ticket, [own.min(other), own.max(other)]);
        Self { key, is_negative: own > other }
    }

    pub(super) fn negated(self) -> Self {
        Self { is_negative: !self.is_negative, ..self }
    }
}

/// Adds masks to words that come in order.
pub(super) struct Streams {
    all: Vec<(ctr::Ctr64LE<Aes128>, bool)>,
    room: Vec<u64>,
}

impl Streams {
    pub(super) fn new(masks: &[Mask]) -> Self {
        let stream = |Mask { key, is_negative }: &Mask| {
            let cipher = ctr::Ctr64LE::new_from_slices(&key[..16], &key[16..]);
            (cipher.expect("they are a block each"), *is_negative)
        };
        Self { all: masks.iter().map(stream).collect(), room: vec![0; STREAM_WORDS] }
    }

    pub(super) fn apply(&mut self, words: &mut [u64]) {
        for words in words.chunks_mut(STREAM_WORDS) {
            let room = &mut self.room[..words.len()];
            for (cipher, is_negative) in &mut self.all {
                cipher.write_keystream(cast_slice_mut(room));
                if *is_negative { subtract(words, room) } else { add(words, room) }
            }
        }
    }
}

#[multiversion(targets = "simd")]
pub(crate) fn add(sums: &mut [u64], words: &[u64]) {
    sums.iter_mut().zip(words).for_each(|(sum, word)| *sum = sum.wrapping_add(*word));
}

#[multiversion(targets = "simd")]
fn subtract(sums: &mut [u64], words: &[u64]) {
    sums.iter_mut().zip(words).for_each(|(sum, word)| *sum = sum.wrapping_sub(*word));
}
