//! Addresses, frames, and the handshake that opens a connection.

mod address;
pub mod frame;
pub mod handshake;
pub mod local;
pub mod participant;
mod read_only;
mod state;
mod token;

pub use self::address::{DEFAULT_ADDRESS, check_address, split_scheme};
pub use self::state::state_folder;
pub use self::token::{DefaultToken, find_token, variable};
