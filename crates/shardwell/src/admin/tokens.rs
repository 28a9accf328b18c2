//! Read-only tokens, for services and followers.

use std::collections::BTreeMap;

use shardwell_wire::messages::{Revoke, Token, request};

use crate::transport::Purpose;
use crate::{Cluster, Error, ErrorKind, Result};

/// What a read-only token is for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct TokenOptions {
    /// The tables and graphs that it may read, which need not exist yet. By default all.
    pub tables: Option<Vec<String>>,
    /// It is for a follower, which admits the holders of the other tokens.
    pub follower: bool,
}

impl Cluster {
    /// A new token that can only read, on this cluster and its followers. It cannot be shown again.
    pub fn create_token(&self, name: &str, options: TokenOptions) -> Result<String> {
        if options.tables.as_ref().is_some_and(Vec::is_empty) {
            return Err(Error::invalid("a token that is limited to no tables could read nothing"));
        }
        let (token, text) =
            Token::random(name, options.tables.unwrap_or_default(), options.follower);
        self.client().coordinate(request::Call::Grant(token), Purpose::Write, &self.begin()?)?;
        Ok(text)
    }

    /// Ends a read-only token, also on the connections that use it.
    pub fn revoke_token(&self, name: &str) -> Result<()> {
        let deadline = self.begin()?;
        let tokens = self.client().state(&deadline)?.tokens;
        let token = tokens.iter().find(|token| token.name == name);
        let token = token.ok_or_else(|| {
            Error::new(ErrorKind::NotFound, format!("there is no token {name:?}"))
        })?;
        let call = request::Call::Revoke(Revoke { id: token.id });
        self.client().coordinate(call, Purpose::Write, &deadline).map(drop)
    }

    /// The read-only tokens, by name.
    pub fn tokens(&self) -> Result<BTreeMap<String, TokenOptions>> {
        let describe = |Token { name, tables, for_follower, .. }| {
            (
                name,
                TokenOptions {
                    tables: (!tables.is_empty()).then_some(tables),
                    follower: for_follower,
                },
            )
        };
        Ok(self.client().state(&self.begin()?)?.tokens.into_iter().map(describe).collect())
    }
}
