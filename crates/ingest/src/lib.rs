//! Reads edge and node files as people have them, in parallel and in bounded memory.
//!
//! A line is read, is blank or a comment, or is an error that names it. None is skipped in silence.

mod columnar;
mod edges;
mod fields;
mod files;
mod nodes;
mod pipeline;
mod text;

pub use edges::{Column, EdgeFormat, Edges};
pub use nodes::{NodeFormat, Nodes};
pub use pipeline::{Format, read};

type Result<T> = std::result::Result<T, shardwell_model::Error>;
/// What is wrong with a line, before it is known which.
type Parsed<T> = std::result::Result<T, String>;
