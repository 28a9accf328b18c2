//! Rows as they are served: without optimizer state, and in few bytes.

mod quantize;

pub use self::quantize::RowFormat;
