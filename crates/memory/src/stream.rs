//! Copies rows by position into an array that may be too large for the cache.
#![allow(unsafe_code)]

use multiversion::multiversion;

use crate::{prefetch_all, with_constant_dim};

/// So much does not stay in cache anyway, so loading its old contents is pure waste.
const STREAMED_BYTES: usize = 16 << 20;
/// How many rows ahead to prefetch.
const LOOKAHEAD: usize = 96;

/// Fills `out` with the row at each position, or zeros where there is none. It is one of several
/// outputs that have `total` numbers together.
pub fn gather(positions: &[u32], dim: usize, rows: &[f32], out: &mut [f32], total: usize) {
    assert_eq!(out.len(), positions.len() * dim);
    if total * size_of::<f32>() < STREAMED_BYTES || !stream(positions, dim, rows, out) {
        copy(positions, dim, rows, out);
    }
}

#[inline(always)]
fn row<'a>(positions: &[u32], at: usize, dim: usize, rows: &'a [f32]) -> Option<&'a [f32]> {
    if let Some(&ahead) = positions.get(at + LOOKAHEAD) {
        prefetch_all(rows, ahead as usize * dim, dim);
    }
    rows.get(positions[at] as usize * dim..)?.get(..dim)
}

#[multiversion(targets = "simd")]
fn copy(positions: &[u32], dim: usize, rows: &[f32], out: &mut [f32]) {
    with_constant_dim!(dim, {
        for (at, out) in out.chunks_exact_mut(dim).enumerate() {
            crate::prefetch_onward(out);
            match row(positions, at, dim, rows) {
                Some(row) => out.copy_from_slice(row),
                None => out.fill(0.0),
            }
        }
    });
}

/// Writes past the cache, and says whether it could.
#[cfg(target_arch = "x86_64")]
fn stream(positions: &[u32], dim: usize, rows: &[f32], out: &mut [f32]) -> bool {
    use std::arch::x86_64::{_mm_sfence, _mm256_loadu_ps, _mm256_stream_ps};

    /// # Safety
    /// Each row of `out` must start on a multiple of 32 bytes.
    #[target_feature(enable = "avx")]
    unsafe fn with_avx(positions: &[u32], dim: usize, rows: &[f32], out: &mut [f32]) {
        with_constant_dim!(dim, {
            for (at, out) in out.chunks_exact_mut(dim).enumerate() {
                let Some(row) = row(positions, at, dim, rows) else {
                    out.fill(0.0);
                    continue;
                };
                for (out, row) in out.chunks_exact_mut(8).zip(row.chunks_exact(8)) {
                    // SAFETY: both chunks hold eight numbers, `out` is aligned, and nothing else
                    // touches it before the fence below.
                    unsafe { _mm256_stream_ps(out.as_mut_ptr(), _mm256_loadu_ps(row.as_ptr())) };
                }
            }
        }, 16 32 64 128);
        _mm_sfence();
    }

    let can = dim.is_multiple_of(8)
        && out.as_ptr().addr().is_multiple_of(64)
        && is_x86_feature_detected!("avx");
    if can {
        // SAFETY: the alignment and the feature are checked above.
        unsafe { with_avx(positions, dim, rows, out) };
    }
    can
}

#[cfg(not(target_arch = "x86_64"))]
fn stream(_: &[u32], _: usize, _: &[f32], _: &mut [f32]) -> bool {
    false
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Buffer;

    #[test]
    fn streamed_or_not_the_same_rows_arrive() {
        let positions: Vec<u32> = [1, 0, u32::MAX].into_iter().cycle().take(300).collect();
        for (dim, total) in
            [(32, 0), (32, STREAMED_BYTES), (24, STREAMED_BYTES), (5, STREAMED_BYTES)]
        {
            let rows: Vec<f32> = (1..=2 * dim).map(|it| it as f32).collect();
            let mut out = Buffer::dirty(300 * dim).unwrap();
            out.fill(f32::NAN);
            gather(&positions, dim, &rows, &mut out, total);
            let expected = [&rows[dim..], &rows[..dim], &vec![0.0; dim]].concat().repeat(100);
            assert_eq!(*out, expected);
        }
    }
}
