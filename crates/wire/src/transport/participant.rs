//! The tokens of a federation's clients.
//!
//! As in SCRAM (RFC 5802), a coordinator keeps only a **verifier**: the hash of a key that is the
//! hash of the token. Reading a checkpoint is therefore not enough to pose as a client.

use sha2::{Digest, Sha256};
use shardwell_model::{random_token, random_u64};

use crate::federated::{Enrolment, Participant};

pub(crate) fn hash(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    Sha256::digest(bytes).to_vec()
}

/// How a token names its federation.
pub fn tag_of(federation: &str) -> u64 {
    bytemuck::pod_read_unaligned(&hash(federation)[..8])
}

impl Participant {
    pub fn of(token: &str) -> Option<Self> {
        let part = |at: usize| u64::from_str_radix(token.get(at..at + 16)?, 16).ok();
        (token.len() == 64).then_some(Self { federation: part(0)?, client: part(16)? })
    }
}

impl Enrolment {
    pub fn random() -> Self {
        Self { id: random_u64(), salt: random_token(), verifiers: Vec::new() }
    }

    /// The same token for as long as the cluster's stays the same.
    pub fn issue(&mut self, federation: &str, cluster_token: Option<&str>) -> String {
        let secret = crate::transport::handshake::derive(cluster_token, &self.salt);
        let secret: u128 = bytemuck::pod_read_unaligned(&secret[..16]);
        let token = format!("{:016x}{:016x}{secret:032x}", tag_of(federation), self.id);
        if !self.verifiers.contains(&hash(hash(&token))) {
            self.verifiers.truncate(1);
            self.verifiers.push(hash(hash(&token)));
        }
        token
    }
}
