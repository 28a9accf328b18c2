//! Writes that go past the cache.
#![allow(unsafe_code)]

/// An array this large does not stay in cache anyway, so loading its old contents is pure waste.
const STREAMED_BYTES: usize = 16 << 20;
const LINE_NUMBERS: usize = 16;

/// Fills `out` with `row(0)`, `row(1)` and so on, each `dim` numbers or else zeros.
#[inline(always)]
pub fn gather<'a>(out: &mut [f32], dim: usize, row: impl Fn(usize) -> Option<&'a [f32]>) {
    let whole_lines = dim.is_multiple_of(LINE_NUMBERS) && out.as_ptr().addr().is_multiple_of(64);
    let streamed =
        cfg!(target_arch = "x86_64") && whole_lines && size_of_val(out) >= STREAMED_BYTES;
    for (at, out) in out.chunks_exact_mut(dim).enumerate() {
        match row(at) {
            #[cfg(target_arch = "x86_64")]
            Some(row) if streamed => {
                use std::arch::x86_64::{_mm_loadu_ps, _mm_stream_ps};
                for (out, row) in out.chunks_exact_mut(4).zip(row[..dim].chunks_exact(4)) {
                    // SAFETY: both chunks hold four numbers, `out` is aligned as checked above,
                    // and nothing else touches it before the fence below.
                    unsafe { _mm_stream_ps(out.as_mut_ptr(), _mm_loadu_ps(row.as_ptr())) };
                }
            }
            Some(row) => out.copy_from_slice(&row[..dim]),
            None => out.fill(0.0),
        }
    }
    #[cfg(target_arch = "x86_64")]
    if streamed {
        // SAFETY: SSE is part of x86-64.
        unsafe { std::arch::x86_64::_mm_sfence() };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Buffer;

    #[test]
    fn streamed_rows_arrive() {
        let rows = [[1.0; 32], [2.0; 32]];
        let mut out = Buffer::dirty(STREAMED_BYTES / 4).unwrap();
        gather(&mut out, 32, |at| rows.get(at % 3).map(|row| &row[..]));
        assert!(
            out.chunks(32).zip([1.0, 2.0, 0.0].iter().cycle()).all(|(row, &it)| row == [it; 32])
        );
    }
}
