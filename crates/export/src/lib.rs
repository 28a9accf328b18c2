//! A table's weights as one safetensors file, which is read where it lies. docs/exports.md has the
//! format.

mod draft;
mod header;
mod pages;
mod read;
mod spill;
mod write;

pub use draft::{Draft, Finished, file_name};
pub use header::{Tensor, encode_header};
pub use pages::{PAGE_BYTES, checksum};
pub use read::Export;
pub use write::{Writer, check_range};

type Result<T, E = shardwell_model::Error> = std::result::Result<T, E>;
