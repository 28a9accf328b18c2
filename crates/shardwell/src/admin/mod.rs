//! What an operator asks of a cluster: its status, a profile, a drain, a stop, a token.

mod drain;
mod profile;
mod status;
mod stop;
mod tokens;

use std::time::Duration;

pub(crate) use self::drain::drain;
pub use self::profile::Profile;
pub(crate) use self::status::status_at;
pub(crate) use self::stop::stop_at;
pub use self::tokens::TokenOptions;
use crate::routing::Client;
use crate::transport::Deadline;

/// Operators ask when something is stuck, so they are not kept waiting by a node that is.
const SHORT_TIMEOUT: Duration = Duration::from_secs(5);

fn short_deadline(client: &Client) -> Deadline {
    let mut deadline = client.deadline();
    deadline.timeout = deadline.timeout.min(SHORT_TIMEOUT);
    deadline.connect_grace = Duration::ZERO;
    deadline
}
