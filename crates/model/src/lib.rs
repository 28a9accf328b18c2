//! What every other crate shares: slots, limits, errors and random numbers. There is no protobuf
//! here, and no socket or file.

mod clock;
mod error;
pub mod limits;
mod random;
mod slot;

pub use clock::wall_micros;
pub use error::{Error, ErrorKind};
pub use random::{Random, random_bytes, random_token, random_u64};
pub use slot::{SLOTS, SlotSet, mix, slot_of, unmix};
