//! The cluster's read-only tokens.

use prost::Message;
use shardwell_model::Error;
use shardwell_model::limits::{MAX_TOKENS, MAX_TOKENS_BYTES};
use shardwell_wire::messages::Token;
use shardwell_wire::table::settings::{check_name, check_name_of};

use super::Coordinator;

impl Coordinator {
    /// Admits a token, whose tables need not exist yet. Repeats are harmless.
    pub fn handle_grant(&mut self, token: Token) -> Result<(), Error> {
        let name = &token.name;
        check_name_of("token", name).map_err(Error::invalid)?;
        token.tables.iter().try_for_each(|table| check_name(table)).map_err(Error::invalid)?;
        let tokens = &mut self.state.tokens;
        let place = match tokens.binary_search_by(|other| other.name.cmp(name)) {
            Ok(at) if tokens[at] == token => return Ok(()),
            Ok(_) => return Err(Error::invalid(format!("token {name:?} exists; revoke it first"))),
            Err(place) => place,
        };
        if token.id == 0 || tokens.iter().any(|other| other.id == token.id) {
            return Err(Error::invalid("a token needs an id of its own"));
        }
        let bytes: usize = tokens.iter().chain([&token]).map(Message::encoded_len).sum();
        if tokens.len() == MAX_TOKENS || bytes > MAX_TOKENS_BYTES {
            return Err(Error::invalid(format!(
                "a cluster has at most {MAX_TOKENS} tokens, of {MAX_TOKENS_BYTES} bytes with their \
                 tables' names; revoke some"
            )));
        }
        tokens.insert(place, token);
        self.state.version += 1;
        Ok(())
    }

    /// Repeats are harmless.
    pub fn handle_revoke(&mut self, id: u64) {
        if let Some(at) = self.state.tokens.iter().position(|token| token.id == id) {
            self.state.tokens.remove(at);
            self.state.version += 1;
        }
    }
}
