//! The time of day, as messages and checkpoints hold it.

use std::time::{SystemTime, UNIX_EPOCH};

/// Microseconds since 1970.
pub fn wall_micros() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as u64
}
