//! What a cluster tells of itself: its status, and the counts and times of its requests.

pub mod status;
pub mod traffic;
