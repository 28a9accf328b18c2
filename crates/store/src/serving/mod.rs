//! Rows as they are served: without optimizer state, and in few bytes.

mod layout;
mod quantize;

pub use self::layout::Layout;
pub use self::quantize::RowFormat;
