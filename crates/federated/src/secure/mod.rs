//! Secure aggregation (Bonawitz et al., 2017), on a sparse graph of neighbours where there are many
//! clients (Bell et al., 2020), against a coordinator that follows the protocol.
//!
//! A client adds a mask of its own to its update, and one for each neighbour, which the neighbour
//! subtracts. It shares the seed of the first and the key behind the others among its neighbours.
//! They reveal the seed if its update is in the sum, and otherwise the key, but never both.

mod exchange;
mod graph;
mod masks;
mod member;
mod metric_table;
mod unmask;
mod words;

pub(crate) use self::exchange::{Exchange, Stage};
pub(crate) use self::masks::add;
pub use self::member::Member;
pub(crate) use self::unmask::Secrets;

type Secret = [u8; 32];
/// A share of a secret, after the number of its holder.
const SHARE_BYTES: usize = 1 + size_of::<Secret>();
/// The shares of a seed and of a key, and the tag of their seal.
const SEALED_BYTES: usize = 2 * SHARE_BYTES + 16;
