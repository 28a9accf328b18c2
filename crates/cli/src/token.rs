//! `shardwell token`.

use shardwell::TokenOptions;

use crate::arguments::Token;
use crate::failure::Failure;
use crate::layout::columns;

pub(crate) fn token(command: Token) -> Result<(), Failure> {
    match command {
        Token::Create { target, name, tables, follower } => {
            let mut options = TokenOptions::default();
            options.tables = (!tables.is_empty()).then_some(tables);
            options.follower = follower;
            crate::print(&target.connect()?.create_token(&name, options)?)
        }
        Token::List { target } => {
            let rows = target.connect()?.tokens()?.into_iter().map(|(name, options)| {
                let holder = if options.follower { "follower" } else { "client" };
                [name, holder.into(), options.tables.map_or("all".into(), |names| names.join(","))]
            });
            crate::print(&columns(["TOKEN", "FOR", "TABLES"], rows))
        }
        Token::Revoke { target, name } => Ok(target.connect()?.revoke_token(&name)?),
    }
}
