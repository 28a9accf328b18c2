//! Large allocations and cache hints: all the `unsafe` that the data path needs.

mod budget;
mod buffer;
mod column;
mod heap;
mod help;
mod hint;
mod idle;
mod pages;
mod prefault;
mod region;
mod scan;
mod shared;
mod stream;

pub use budget::{Budget, Charge};
pub use buffer::Buffer;
pub use column::Column;
pub use help::map_with_help;
pub use hint::{prefetch, prefetch_all, prefetch_onward};
pub use idle::limit_idle_buffers;
pub use region::OutOfMemory;
use region::Region;
pub use scan::{first_beyond, largest_magnitude};
pub use shared::SharedMemory;
pub use stream::gather;

/// Runs `$body` with `$dim` rebound to a constant for the usual widths, so that the compiler
/// unrolls the loops over a row. Whatever `$body` calls must be `#[inline(always)]`.
#[macro_export]
macro_rules! with_constant_dim {
    ($dim:ident, $body:expr) => {
        $crate::with_constant_dim!($dim, $body, 1 4 8 16 32 64 128)
    };
    ($dim:ident, $body:expr, $($width:literal)*) => {
        match $dim {
            $($width => {
                let $dim: usize = $width;
                $body
            })*
            _ => $body,
        }
    };
}
