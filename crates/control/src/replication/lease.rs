//! Decides whether a primary may answer a read from its own rows.

use std::time::Duration;

use shardwell_wire::messages::LeaseGrant;

use super::Roles;

/// The coordinator's promise that no backup takes this server's place before some time.
#[derive(Clone, Copy, Debug, Default)]
pub struct ReadLease {
    version: u64,
    until: Duration,
}

/// What to do with a read that has been carried out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReadCheck {
    Answer,
    /// Send the backups an empty change first. They refuse it if one of them has taken over.
    AskBackups,
    /// Some of the slots have been given to another server.
    Refuse,
}

impl ReadLease {
    /// `asked` is when the heartbeat was sent, which is before the coordinator began to count.
    pub fn new(grant: LeaseGrant, asked: Duration) -> Self {
        let until = asked.saturating_add(Duration::from_micros(grant.micros));
        Self { version: grant.version, until }
    }

    /// `began` are the roles under which the read began. `now` must be taken after it has ended, by
    /// a clock that runs on while the process is paused.
    pub fn check(&self, began: &Roles, current: &Roles, now: Duration) -> ReadCheck {
        if !began.led.is_subset(&current.led) {
            ReadCheck::Refuse
        } else if began.chains.is_empty() || began.version >= self.version && now < self.until {
            ReadCheck::Answer
        } else {
            ReadCheck::AskBackups
        }
    }
}
