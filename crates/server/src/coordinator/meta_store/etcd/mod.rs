//! A cluster's keys in etcd, under the URL's prefix.
//!
//! | key | value |
//! |---|---|
//! | `coordinator` | The byte 1, and the `Member` that holds the lease. |
//! | `state` | The byte 2, and a [`Head`]. In format 1 it is the byte 1, and the whole `State`. |
//! | `state.N` | A piece. The head's pieces, joined, are a [`Journal`]'s records, each after its length. |
//!
//! A record may take several requests. It counts once the last of them has moved the head.

mod gateway;

use std::ops::Range;

use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD, Engine};
use prost::Message;
use serde_json::{Value, json};
use shardwell_model::limits::ELECTION_LEASE;
use shardwell_wire::messages::{Member, State};

use self::gateway::Gateway;
use super::{LeadershipLease, MetaStore, StoreError};
use crate::config::EtcdConfig;
use crate::stored_state::Journal;

/// The first bytes of values.
const MEMBER_FORMAT: u8 = 1;
const WHOLE_STATE_FORMAT: u8 = 1;
const HEAD_FORMAT: u8 = 2;
const PIECE_BYTES: usize = 16 << 10;
/// By default, etcd takes 128 operations and 1.5 MiB in a request.
const PIECES_PER_WRITE: usize = 32;
const PIECES_PER_READ: u64 = 64;
/// Above the number of any piece.
const NO_PIECE: u64 = u64::MAX;

/// The numbers of the pieces that count. It is stored as two little-endian `u64`s.
type Head = Range<u64>;

/// What the holder of the lease knows of the keys.
#[derive(Default)]
pub(super) struct Keys {
    /// Of the coordinator's key. Each write checks and raises it, so one that was held up cannot
    /// undo a later one.
    revision: i64,
    head: Head,
    /// Empty if the next state must be written whole.
    journal: Journal,
}

pub(crate) struct Etcd {
    gateway: Gateway,
    leader_key: String,
    state_key: String,
}

/// The gateway writes 64-bit numbers as text, and leaves zeros out.
fn number(value: &Value) -> i64 {
    value.as_str().and_then(|text| text.parse().ok()).unwrap_or(0)
}

fn value_of(pair: &Value) -> Result<Option<Vec<u8>>, StoreError> {
    if pair.is_null() {
        return Ok(None);
    }
    let text = pair["value"].as_str().unwrap_or_default();
    BASE64_STANDARD.decode(text).map(Some).map_err(|_| foreign())
}

fn foreign() -> StoreError {
    let why = "etcd: a key under the URL's prefix is of a newer release, or of another program";
    StoreError::Refused(why.into())
}

fn encode_head(head: &Head) -> String {
    let bytes = [&[HEAD_FORMAT][..], &head.start.to_le_bytes(), &head.end.to_le_bytes()];
    BASE64_STANDARD.encode(bytes.concat())
}

fn decode_head(value: &[u8]) -> Option<Head> {
    let (&[start, end], []) = value.strip_prefix(&[HEAD_FORMAT])?.as_chunks() else { return None };
    Some(u64::from_le_bytes(start)..u64::from_le_bytes(end))
}

impl Etcd {
    pub(crate) fn new(config: &EtcdConfig) -> Result<Self, String> {
        let gateway = Gateway::new(config)?;
        Ok(Self {
            leader_key: gateway.key("coordinator"),
            state_key: gateway.key("state"),
            gateway,
        })
    }

    fn piece_key(&self, number: u64) -> String {
        self.gateway.key(&format!("state.{number:020}"))
    }

    fn pieces(&self, numbers: Range<u64>) -> Value {
        json!({ "key": self.piece_key(numbers.start), "range_end": self.piece_key(numbers.end) })
    }

    /// Whether the lease still ran.
    async fn keep_alive(&self, lease: i64) -> Result<bool, StoreError> {
        let renewed =
            self.gateway.call("lease/keepalive", json!({ "ID": lease.to_string() })).await?;
        match renewed.get("result") {
            Some(result) => Ok(number(&result["TTL"]) > 0),
            None => Err(StoreError::Absent(format!("etcd: {}", renewed["error"]["message"]))),
        }
    }

    /// Reads the pieces as they were when the lease was won.
    async fn read_journal(&self, held: &mut LeadershipLease) -> Result<(), StoreError> {
        let Keys { revision, head, journal } = &mut held.keys;
        let damaged = |why: &str| {
            StoreError::Refused(format!("etcd: the state under the URL's prefix is damaged: {why}"))
        };
        let mut bytes = Vec::new();
        for start in head.clone().step_by(PIECES_PER_READ as usize) {
            let end = head.end.min(start.saturating_add(PIECES_PER_READ));
            let mut request = self.pieces(start..end);
            request["revision"] = revision.to_string().into();
            let found = self.gateway.call("kv/range", request).await?;
            let pairs = found["kvs"].as_array().map_or(&[][..], Vec::as_slice);
            if pairs.len() as u64 != end - start {
                return Err(damaged("some of its keys are missing"));
            }
            for pair in pairs {
                bytes.extend(value_of(pair)?.unwrap_or_default());
            }
            // Nothing else renews the lease until its holder leads.
            self.keep_alive(held.id).await?;
        }
        let mut rest = &bytes[..];
        while !rest.is_empty() || journal.state().is_none() {
            let length = prost::decode_length_delimiter(&mut rest).ok();
            let record = length.and_then(|length| rest.split_off(..length));
            let record = record.ok_or_else(|| damaged("a record is cut short"))?;
            journal.replay(record).map_err(|why| damaged(&why))?;
        }
        held.state = journal.state().cloned();
        Ok(())
    }

    /// The requests that add a record, or that begin a new journal with it, and the head after them.
    fn plan(&self, head: &Head, record: &[u8], is_first: bool) -> (Vec<Vec<Value>>, Head) {
        let mut bytes = Vec::new();
        prost::encode_length_delimiter(record.len(), &mut bytes).expect("a vector grows");
        bytes.extend(record);
        let put = |(piece, number)| {
            let value = BASE64_STANDARD.encode::<&[u8]>(piece);
            json!({ "request_put": { "key": self.piece_key(number), "value": value } })
        };
        let puts: Vec<_> = bytes.chunks(PIECE_BYTES).zip(head.end..).map(put).collect();
        let new = if is_first { head.end } else { head.start }..head.end + puts.len() as u64;
        let mut requests: Vec<_> = puts.chunks(PIECES_PER_WRITE).map(<[_]>::to_vec).collect();
        let last = requests.last_mut().expect("a record has a length");
        last.push(json!({ "request_put": { "key": self.state_key, "value": encode_head(&new) } }));
        if is_first {
            // Beyond the head lie the pieces of records that were never finished.
            let unused = [0..new.start, new.end..NO_PIECE];
            last.extend(unused.map(|old| json!({ "request_delete_range": self.pieces(old) })));
        }
        (requests, new)
    }

    async fn write(
        &self,
        held: &mut LeadershipLease,
        mut operations: Vec<Value>,
    ) -> Result<Written, StoreError> {
        let keys = &mut held.keys;
        let touch = json!({ "key": self.leader_key, "ignore_value": true, "ignore_lease": true });
        operations.push(json!({ "request_put": touch }));
        let revision = keys.revision.to_string();
        let request = json!({
            "compare": [{ "key": self.leader_key, "target": "MOD", "mod_revision": revision }],
            "success": operations,
            "failure": [
                { "request_range": { "key": self.leader_key } },
                { "request_range": { "key": self.state_key } },
            ],
        });
        let done = self.gateway.call("kv/txn", request).await?;
        if done["succeeded"] == true {
            keys.revision = number(&done["header"]["revision"]);
            return Ok(Written::Done);
        }
        let [leader, head] = [0, 1].map(|at| &done["responses"][at]["response_range"]["kvs"][0]);
        if number(&leader["lease"]) != held.id {
            return Ok(Written::Deposed);
        }
        let head = value_of(head)?.as_deref().and_then(decode_head).unwrap_or_default();
        *keys = Keys { revision: number(&leader["mod_revision"]), head, ..Keys::default() };
        Ok(Written::Overtaken)
    }
}

enum Written {
    Done,
    /// An earlier write, whose answer was lost, took effect.
    Overtaken,
    Deposed,
}

#[async_trait]
impl MetaStore for Etcd {
    fn is_shared(&self) -> bool {
        true
    }

    async fn leader(&self) -> Result<Option<(Member, i64)>, StoreError> {
        let found = self.gateway.call("kv/range", json!({ "key": self.leader_key })).await?;
        let pair = &found["kvs"][0];
        let Some(value) = value_of(pair)? else { return Ok(None) };
        let message = value.strip_prefix(&[MEMBER_FORMAT]).ok_or_else(foreign)?;
        Ok(Some((Member::decode(message).map_err(|_| foreign())?, number(&pair["lease"]))))
    }

    async fn campaign(&self, member: &Member) -> Result<Option<LeadershipLease>, StoreError> {
        let grant = json!({ "TTL": ELECTION_LEASE.as_secs() });
        let id = number(&self.gateway.call("lease/grant", grant).await?["ID"]);
        let value = BASE64_STANDARD.encode([vec![MEMBER_FORMAT], member.encode_to_vec()].concat());
        let request = json!({
            "compare": [{ "key": self.leader_key, "target": "CREATE", "create_revision": "0" }],
            "success": [
                { "request_put": { "key": self.leader_key, "value": value, "lease": id.to_string() } },
                { "request_range": { "key": self.state_key } },
            ],
        });
        let done = self.gateway.call("kv/txn", request).await?;
        if done["succeeded"] != true {
            return Ok(None);
        }
        let keys = Keys { revision: number(&done["header"]["revision"]), ..Keys::default() };
        let mut held = LeadershipLease { id, state: None, keys };
        match value_of(&done["responses"][1]["response_range"]["kvs"][0])?.as_deref() {
            None => {}
            // The journal stays empty, so the next write replaces this with format 2.
            Some([WHOLE_STATE_FORMAT, message @ ..]) => {
                held.state = Some(State::decode(message).map_err(|_| foreign())?);
            }
            Some(value) => {
                held.keys.head = decode_head(value).ok_or_else(foreign)?;
                self.read_journal(&mut held).await?;
            }
        }
        Ok(Some(held))
    }

    async fn renew(&self, lease: i64) -> Result<bool, StoreError> {
        // A member of etcd that is cut off may go on renewing for a while. A read needs a quorum.
        Ok(self.keep_alive(lease).await?
            && self.leader().await?.is_some_and(|(_, held)| held == lease))
    }

    async fn revoke(&self, lease: i64) {
        let _ = self.gateway.call("lease/revoke", json!({ "ID": lease.to_string() })).await;
    }

    async fn store(&self, held: &mut LeadershipLease, state: &State) -> Result<bool, StoreError> {
        // A successor would drop the staged tables.
        let state = State { staged: Vec::new(), ..state.clone() };
        'record: loop {
            let journal = &mut held.keys.journal;
            if journal.is_long() {
                *journal = Journal::default();
            }
            let record = journal.record(&state);
            let is_first = journal.state().is_none();
            let (requests, head) = self.plan(&held.keys.head, &record, is_first);
            for (index, operations) in requests.into_iter().enumerate() {
                if index > 0 {
                    self.keep_alive(held.id).await?;
                }
                match self.write(held, operations).await? {
                    Written::Done => {}
                    Written::Overtaken => continue 'record,
                    Written::Deposed => return Ok(false),
                }
            }
            held.keys.head = head;
            held.keys.journal.advance(state, record.len());
            return Ok(true);
        }
    }

    async fn forget(&self) -> Result<(), StoreError> {
        let [leader, head] = [&self.leader_key, &self.state_key].map(|key| json!({ "key": key }));
        let deletions = [leader, head, self.pieces(0..NO_PIECE)]
            .map(|keys| json!({ "request_delete_range": keys }));
        self.gateway.call("kv/txn", json!({ "success": deletions })).await.map(drop)
    }
}
