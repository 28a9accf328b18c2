//! Sockets: requests to many nodes at once, and resends when a connection breaks.

mod credentials;
mod dial;
mod exchange;
mod lane;
mod link;
mod patience;
mod stream;

pub(crate) use credentials::Credentials;
pub(crate) use dial::Endpoint;
pub(crate) use exchange::{Conversation, Purpose};
pub(crate) use lane::Lane;
pub(crate) use link::Call;
pub(crate) use patience::{Lookout, Patience, TICK};
