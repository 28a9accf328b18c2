//! Rows as they are served: in few bytes, and searched for those that are nearest to a query.

mod layout;
mod quantize;
mod search;

pub use self::layout::Layout;
pub use self::quantize::RowFormat;
pub use self::search::{Hit, Queries, TopK};
