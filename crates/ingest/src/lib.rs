//! Reads edge and node files as people have them, in parallel and in bounded memory.
//!
//! A line is read, is blank or a comment, or is an error that names it. None is skipped in silence,
//! and a column whose meaning is open is an error too.

mod array;
mod cells;
mod columns;
mod edges;
mod feed;
mod files;
mod format;
mod frame;
mod head;
mod lines;
mod networkx;
mod nodes;
mod parquet;
mod pipeline;
mod records;
mod text;
mod values;

pub use array::{Array, Items};
pub use columns::Column;
pub use edges::{EdgeColumns, EdgeFormat, Edges};
pub use format::Format;
pub use frame::Frame;
pub use nodes::{NodeFormat, Nodes};
pub use pipeline::{Source, read};
pub use values::Values;

type Result<T> = std::result::Result<T, shardwell_model::Error>;
/// What is wrong with a line, before it is known which.
type Parsed<T> = std::result::Result<T, String>;
