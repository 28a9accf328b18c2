//! Who has a read-only token, and what that lets them see.
//!
//! A token is looked up for every request, so a revocation also ends the use of open connections.

use std::sync::Arc;
use std::time::{Duration, Instant};

use shardwell_model::{Error, ErrorKind};
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::request::Call;
use shardwell_wire::messages::{Followed, Part, State, Token};
use tokio::time::sleep;

use crate::coordinator::Leadership;

/// A token that was just created takes a moment to reach a follower.
const NEW_TOKEN_PATIENCE: Duration = Duration::from_millis(500);

pub(crate) struct Tokens {
    leadership: Arc<Leadership>,
    /// The one that a follower was started with, if that is read-only.
    own: Option<Token>,
}

fn unauthorized(why: String) -> Error {
    Error::new(ErrorKind::Unauthorized, why)
}

impl Tokens {
    pub(crate) fn new(leadership: Arc<Leadership>, own: Option<&str>) -> Self {
        let own = own.and_then(Token::of);
        let own =
            own.map(|own| Token { name: "the follower's own".into(), for_follower: true, ..own });
        Self { leadership, own }
    }

    pub(crate) fn find(&self, id: u64) -> Result<Token, Error> {
        let listed = |state: &State| state.tokens.iter().find(|token| token.id == id).cloned();
        let own = self.own.clone().filter(|own| own.id == id);
        let token = own.or_else(|| self.leadership.with_state(listed)?);
        token.ok_or_else(|| unauthorized("the token is wrong, or was revoked".into()))
    }

    /// The same for a new connection. It waits while this node has yet to hear of any tokens, so
    /// the caller must set a limit.
    pub(crate) async fn wait_for(&self, id: u64) -> Result<Token, Error> {
        let start = Instant::now();
        loop {
            let has_heard = self.leadership.with_state(|state| state.version > 0) == Some(true);
            match self.find(id) {
                Err(_) if !has_heard || start.elapsed() < NEW_TOKEN_PATIENCE => {
                    sleep(Duration::from_millis(20)).await;
                }
                found => return found,
            }
        }
    }
}

pub(crate) fn refuse(token: &Token, what: String) -> Error {
    unauthorized(format!("{what} is refused: the token {:?} is read-only", token.name))
}

pub(crate) fn check_table(token: &Token, name: &str) -> Result<(), Error> {
    if token.may_read(name) {
        return Ok(());
    }
    Err(unauthorized(format!("the token {:?} may not read table {name:?}", token.name)))
}

/// Whether a call only reads. It is an error if the token does not reach what it reads.
pub(crate) fn is_allowed_read(token: &Token, call: &Call) -> Result<bool, Error> {
    let check_parts =
        |parts: &[Part]| parts.iter().try_for_each(|it| check_table(token, &it.table));
    let check_followed = |table: &Option<Followed>| {
        table.iter().try_for_each(|table| check_table(token, &table.name))
    };
    match call {
        Call::Describe(_) | Call::Measure(_) => {}
        Call::Pull(pull) => check_parts(&pull.parts)?,
        Call::Contains(contains) => check_parts(&contains.parts)?,
        Call::Scan(scan) => check_parts(scan.part.as_slice())?,
        Call::Search(search) => check_parts(search.part.as_slice())?,
        Call::GraphRead(read) => check_table(token, &read.graph)?,
        Call::ListChanges(list) => {
            list.tables.iter().try_for_each(|it| check_followed(&it.table))?
        }
        Call::ListRows(list) => check_followed(&list.table)?,
        Call::FetchRows(fetch) => check_followed(&fetch.table)?,
        _ => return Ok(false),
    }
    Ok(true)
}

/// Takes out of an answer what the token does not reach.
pub(crate) fn hide(token: &Token, answer: &mut Answer) {
    match answer {
        Answer::State(state) => {
            state.tables.retain(|table| token.may_read(&table.name));
            state.staged.clear();
            // With a verifier, one can pose as a server to that token's holders.
            state
                .tokens
                .retain(|other| other.id == token.id || token.for_follower && token.meets(other));
        }
        Answer::Usage(usage) => usage.tables.retain(|table| token.may_read(&table.name)),
        _ => {}
    }
}
