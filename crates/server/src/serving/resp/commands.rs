//! One Redis client's commands: reads, and what client libraries send as they connect.

use std::time::Instant;

use shardwell_model::limits::CATCH_UP_TIMEOUT;
use shardwell_model::{Error, ErrorKind};
use shardwell_wire::messages::{Token, Work};
use shardwell_wire::serving::resp::{Frame, Replies};
use shardwell_wire::transport::handshake::is_token;
use tokio::time::timeout;

use super::Resp;
use super::lookup::Lookup;
use crate::sync::Counted;

const OK: Frame<'_> = Frame::SimpleString(b"OK");
/// Those that a service which took this for Redis would most likely send.
const WRITES: [&str; 12] = [
    "SET", "MSET", "SETEX", "SETNX", "DEL", "UNLINK", "EXPIRE", "APPEND", "INCR", "HSET",
    "FLUSHDB", "FLUSHALL",
];

enum Holder {
    Stranger,
    /// Of the node's own token.
    Owner,
    /// Of the read-only token with this id.
    Reader(u64),
}

/// An error's code, as Redis's clients know it, and its text.
struct Refusal(&'static str, String);

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let code = match error.kind {
            ErrorKind::Unauthorized => "NOPERM",
            ErrorKind::Moved => "LOADING",
            _ => "ERR",
        };
        Self(code, error.message)
    }
}

pub(super) struct Session<'a> {
    resp: &'a Resp,
    holder: Holder,
    pub(super) replies: Replies,
    /// The connection is to be closed after the replies.
    pub(super) is_over: bool,
}

impl<'a> Session<'a> {
    pub(super) fn new(resp: &'a Resp) -> Self {
        Self { resp, holder: Holder::Stranger, replies: Replies::default(), is_over: false }
    }

    pub(super) fn is_admitted(&self) -> bool {
        !matches!(self.holder, Holder::Stranger)
    }

    /// After bytes that are no command.
    pub(super) fn end(&mut self, why: &str) {
        self.replies.push_error("ERR", &format!("Protocol error: {why}"));
        self.is_over = true;
    }

    pub(super) async fn answer(&mut self, command: &[&[u8]]) {
        let [name, arguments @ ..] = command else { return };
        let name = String::from_utf8_lossy(name).to_ascii_uppercase();
        if let Err(Refusal(code, why)) = self.run(&name, arguments).await {
            self.replies.push_error(code, &why);
        }
    }

    async fn run(&mut self, name: &str, arguments: &[&[u8]]) -> Result<(), Refusal> {
        let is = |word: &[u8], known: &str| word.eq_ignore_ascii_case(known.as_bytes());
        match (name, arguments) {
            ("AUTH", [token] | [_, token]) => {
                self.admit(token).await?;
                self.replies.push(&OK);
            }
            ("HELLO", _) => self.hello(arguments).await?,
            ("QUIT", _) => {
                self.replies.push(&OK);
                self.is_over = true;
            }
            _ if !self.is_admitted() => return Err(needs_token()),
            ("GET", [_]) | ("MGET", [_, ..]) => self.read(arguments, name == "MGET").await?,
            ("PING", []) => self.replies.push(&Frame::SimpleString(b"PONG")),
            ("PING" | "ECHO", [text]) => self.replies.push(&Frame::BulkString(text)),
            ("SELECT", [b"0"]) => self.replies.push(&OK),
            ("SELECT", [_]) => return Err(Refusal("ERR", "there is only database 0".into())),
            ("CLIENT", [what, ..]) if is(what, "SETNAME") || is(what, "SETINFO") => {
                self.replies.push(&OK)
            }
            ("COMMAND", _) => self.replies.begin_array(0),
            ("INFO", _) => {
                let loading = u8::from(self.resp.follower.catalog().is_none());
                let info = format!("# Persistence\r\nloading:{loading}\r\n");
                self.replies.push(&Frame::BulkString(info.as_bytes()));
            }
            ("AUTH" | "GET" | "MGET" | "PING" | "ECHO" | "SELECT", _) => {
                return Err(Refusal("ERR", format!("wrong number of arguments for {name}")));
            }
            ("MULTI" | "EXEC", _) => {
                let why = "there are no transactions; in redis-py, use pipeline(transaction=False)";
                return Err(Refusal("ERR", why.into()));
            }
            _ if WRITES.contains(&name) => {
                return Err(Refusal(
                    "READONLY",
                    format!("{name} is refused: this is a read-only follower"),
                ));
            }
            _ => {
                return Err(Refusal(
                    "ERR",
                    format!("unknown command {name:?}; there are GET and MGET"),
                ));
            }
        }
        Ok(())
    }

    /// `HELLO [version [AUTH user token] [SETNAME name]]`.
    async fn hello(&mut self, arguments: &[&[u8]]) -> Result<(), Refusal> {
        let (is_resp3, mut options) = match arguments {
            [] => (self.replies.is_resp3, arguments),
            [b"2", options @ ..] => (false, options),
            [b"3", options @ ..] => (true, options),
            _ => return Err(Refusal("NOPROTO", "the versions are 2 and 3".into())),
        };
        loop {
            options = match options {
                [] => break,
                [word, _, token, rest @ ..] if word.eq_ignore_ascii_case(b"AUTH") => {
                    self.admit(token).await?;
                    rest
                }
                [word, _, rest @ ..] if word.eq_ignore_ascii_case(b"SETNAME") => rest,
                _ => return Err(Refusal("ERR", "HELLO takes AUTH and SETNAME".into())),
            };
        }
        if !self.is_admitted() {
            return Err(needs_token());
        }
        self.replies.is_resp3 = is_resp3;
        let text = |text: &'static str| Frame::BulkString(text.as_bytes());
        let fields = [
            ("server", text("shardwell")),
            ("version", text(env!("CARGO_PKG_VERSION"))),
            ("proto", Frame::Integer(2 + i64::from(is_resp3))),
            ("id", Frame::Integer(1)),
            ("mode", text("standalone")),
            ("role", text("master")),
            ("modules", Frame::Array(&[])),
        ];
        self.replies.begin_map(fields.len());
        for (key, value) in fields {
            self.replies.push(&text(key));
            self.replies.push(&value);
        }
        Ok(())
    }

    async fn admit(&mut self, given: &[u8]) -> Result<(), Refusal> {
        let wrong = |why: &str| Refusal("WRONGPASS", why.into());
        let unknown = || wrong("the token is wrong, or was revoked");
        let given = str::from_utf8(given).map_err(|_| unknown())?;
        self.holder = match Token::of(given) {
            Some(claimed) => {
                let token =
                    timeout(CATCH_UP_TIMEOUT / 2, self.resp.tokens.wait_for(claimed.id)).await;
                let token =
                    token.map_err(|_| Error::moved("the follower has yet to reach its source"))?;
                // The time of a comparison of hashes tells nothing of the token.
                token
                    .ok()
                    .filter(|token| token.verifier == claimed.verifier)
                    .ok_or_else(unknown)?;
                Holder::Reader(claimed.id)
            }
            // The answer is the same for a right token, so it teaches a listener nothing.
            None if self.resp.is_exposed => {
                return Err(wrong("without TLS, this port takes only read-only tokens"));
            }
            None if self.resp.token.as_ref().is_some_and(|token| is_token(given, token)) => {
                Holder::Owner
            }
            None => return Err(unknown()),
        };
        Ok(())
    }

    async fn read(&mut self, keys: &[&[u8]], is_array: bool) -> Result<(), Refusal> {
        let Resp { follower, peers, tokens, .. } = self.resp;
        let start = Instant::now();
        let _in_flight = Counted::new(&follower.counters.in_flight);
        let token = match self.holder {
            Holder::Reader(id) => Some(tokens.find(id)?),
            _ => None,
        };
        let before = self.replies.bytes.len();
        let rows = Lookup { follower, peers, token: token.as_ref() }.rows(keys).await;
        if let Ok(rows) = &rows {
            if is_array {
                self.replies.begin_array(keys.len());
            }
            rows.iter()
                .for_each(|row| self.replies.push(&row.map_or(Frame::Null, Frame::BulkString)));
        }
        let received = keys.iter().map(|key| key.len()).sum();
        let sizes = [keys.len(), received, self.replies.bytes.len() - before].map(|it| it as u64);
        let refused = rows.as_ref().err().map(|error| error.kind);
        follower.counters.count(Work::Pull, start.elapsed(), sizes, refused);
        Ok(rows.map(drop)?)
    }
}

fn needs_token() -> Refusal {
    Refusal("NOAUTH", "give a token with AUTH".into())
}
