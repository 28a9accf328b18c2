//! Read-only tokens. Like a participant's, each is proven against a verifier, and never sent.

use shardwell_model::{random_token, random_u64};

use super::participant::hash;
use crate::messages::Token;

const PREFIX: &str = "shardwell-ro-";

impl Token {
    /// A new token's description, and its text.
    pub fn random(name: &str, tables: Vec<String>, for_follower: bool) -> (Self, String) {
        let text = format!("{PREFIX}{:016x}{}", random_u64().max(1), random_token());
        let token = Self::of(&text).expect("it has the form");
        (Self { name: name.into(), tables, for_follower, ..token }, text)
    }

    /// The id and the verifier of a text that has the form of a read-only token.
    pub fn of(text: &str) -> Option<Self> {
        let digits = text.strip_prefix(PREFIX).filter(|digits| digits.len() == 48)?;
        let id = u64::from_str_radix(digits.get(..16)?, 16).ok().filter(|&id| id != 0)?;
        Some(Self { id, verifier: hash(hash(text)), ..Self::default() })
    }
}
