//! What both ends of a connection must agree on: frames, messages, limits and slots.

#[cfg(target_endian = "big")]
compile_error!("arrays travel as little-endian bytes, without conversion");

mod address;
mod clock;
pub mod dense;
pub mod federation;
pub mod frame;
pub mod gather;
pub mod graph;
pub mod guest;
pub mod handshake;
pub mod limits;
pub mod messages;
mod random;
pub mod settings;
mod slot;
pub mod status;
mod token;
pub mod traffic;

pub use address::{DEFAULT_ADDRESS, check_address, split_scheme};
pub use clock::wall_micros;
pub use random::{Random, random_token, random_u64};
pub use slot::{SLOTS, SlotSet, mix, slot_of};
pub use token::{find_token, variable};
