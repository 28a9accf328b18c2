//! Finds the rows of Redis keys, here and on the followers with which this one splits the rows.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytemuck::{cast_slice, cast_slice_mut};
use shardwell_memory::Buffer;
use shardwell_model::limits::{BLOCK_BYTES, FAILURE_TIMEOUT};
use shardwell_model::{Error, ErrorKind, slot_of};
use shardwell_store::serving::RowFormat;
use shardwell_wire::messages::request::Call;
use shardwell_wire::messages::{FetchRows, Followed, Token};
use shardwell_wire::serving::resp::parse_key;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::cluster::peers::Peers;
use crate::memory::no_buffer;
use crate::serving::catalog::Catalog;
use crate::serving::copy::TableCopy;
use crate::serving::follower::Follower;
use crate::serving::tokens::check_table;
use crate::shard::serving::feed::Weights;
use crate::sync::bug;
use crate::transport::peer::PeerError;
use crate::transport::reply::copy;

/// Followers that split the rows take up a new table within about this of one another.
const SWITCH_PATIENCE: Duration = Duration::from_secs(1);

pub(super) struct Lookup<'a> {
    pub(super) follower: &'a Follower,
    pub(super) peers: &'a Arc<Peers>,
    /// The read-only token that asks, if one does.
    pub(super) token: Option<&'a Token>,
}

/// The keys' rows, as float32.
pub(super) struct Rows {
    bytes: Buffer<u8>,
    /// For each key: where its row is, or an empty stretch.
    places: Vec<Range<usize>>,
}

impl Rows {
    pub(super) fn iter(&self) -> impl Iterator<Item = Option<&[u8]>> {
        self.places.iter().map(|place| (!place.is_empty()).then(|| &self.bytes[place.clone()]))
    }

    /// Notes the rows of `keys`, which lie one after another from `start` on.
    fn place(&mut self, keys: &[Key], start: usize, row_bytes: usize, found: &[u8]) {
        for (turn, (key, &found)) in keys.iter().zip(found).enumerate() {
            let start = start + turn * row_bytes;
            self.places[key.position()] = start..start + row_bytes * usize::from(found != 0);
        }
    }
}

/// A table's number, a slot and a position in the command, which sort in that order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Key(u64);

impl Key {
    fn new(table: usize, slot: usize, position: usize) -> Self {
        Self((table << 48 | slot << 32 | position) as u64)
    }

    fn table(self) -> usize {
        (self.0 >> 48) as usize
    }

    fn slot(self) -> usize {
        usize::from((self.0 >> 32) as u16)
    }

    fn position(self) -> usize {
        self.0 as u32 as usize
    }
}

impl Lookup<'_> {
    pub(super) async fn rows(&self, keys: &[&[u8]]) -> Result<Rows, Error> {
        let mut start = None;
        loop {
            let catalog = self.follower.ready_catalog()?;
            match self.rows_in(&catalog, keys).await {
                Err(error)
                    if error.kind == ErrorKind::Moved
                        && start.get_or_insert_with(Instant::now).elapsed() < SWITCH_PATIENCE =>
                {
                    sleep(Duration::from_millis(5)).await;
                }
                rows => return rows,
            }
        }
    }

    async fn rows_in(&self, catalog: &Catalog, texts: &[&[u8]]) -> Result<Rows, Error> {
        let mut tables: Vec<&Arc<TableCopy>> = Vec::new();
        let mut ids = Vec::with_capacity(texts.len());
        let mut keys = Vec::with_capacity(texts.len());
        let mut table = 0;
        let mut bytes = 0;
        for (position, text) in texts.iter().enumerate() {
            let (name, id) = parse_key(text).map_err(Error::invalid)?;
            if tables.get(table).is_none_or(|last| last.name != name) {
                table = tables.iter().position(|known| known.name == name).unwrap_or(tables.len());
                if table == tables.len() {
                    tables.push(self.table(catalog, name)?);
                }
            }
            bytes += tables[table].layout.dim * size_of::<f32>();
            ids.push(id);
            keys.push(Key::new(table, slot_of(id), position));
        }
        if bytes > BLOCK_BYTES {
            let why = format!(
                "{bytes} bytes of rows are over the limit of {BLOCK_BYTES} for one command"
            );
            return Err(Error::invalid(why));
        }
        keys.sort_unstable();

        let split = &self.follower.split;
        let mut rows = Rows {
            bytes: Buffer::dirty(bytes).map_err(no_buffer)?,
            places: vec![0..0; keys.len()],
        };
        let mut asked = JoinSet::new();
        let mut start = 0;
        let group = |key: &Key| (key.table(), split.owner(key.slot()));
        for keys in keys.chunk_by(|left, right| group(left) == group(right)) {
            let (table, owner) = group(&keys[0]);
            let table = tables[table];
            let ids: Vec<_> = keys.iter().map(|key| ids[key.position()]).collect();
            let row_bytes = table.layout.dim * size_of::<f32>();
            if owner == split.position {
                let out = cast_slice_mut(&mut rows.bytes[start..][..ids.len() * row_bytes]);
                let mut found = vec![0; ids.len()];
                table.fetch(&ids, &self.follower.share, RowFormat::Float32, out, &mut found)?;
                rows.place(keys, start, row_bytes, &found);
            } else {
                let fetching = self.fetch(owner, table, copy(cast_slice(&ids))?);
                let keys = keys.to_vec();
                asked.spawn(async move { (keys, start, row_bytes, fetching.await) });
            }
            start += ids.len() * row_bytes;
        }
        while let Some(answered) = asked.join_next().await {
            let (keys, start, row_bytes, reply) = answered.map_err(|_| bug())?;
            let reply = reply?;
            if reply.len() != keys.len() * (row_bytes + 1) {
                return Err(bug());
            }
            let (fetched, found) = reply.split_at(keys.len() * row_bytes);
            rows.bytes[start..][..fetched.len()].copy_from_slice(fetched);
            rows.place(&keys, start, row_bytes, found);
        }
        Ok(rows)
    }

    fn table<'a>(&self, catalog: &'a Catalog, name: &str) -> Result<&'a Arc<TableCopy>, Error> {
        self.token.map_or(Ok(()), |token| check_table(token, name))?;
        let served = catalog.named(name)?;
        if served.description.shape.is_some() {
            return Err(Error::invalid(format!("table {name:?} is dense, and has no rows by id")));
        }
        Ok(&served.copy)
    }

    /// Asks another follower. It names the table's id, so both read the same restore or checkpoint.
    fn fetch(
        &self,
        owner: usize,
        table: &TableCopy,
        ids: Buffer<u8>,
    ) -> impl Future<Output = Result<Buffer<u8>, Error>> + use<> {
        let peers = self.peers.clone();
        let other = self.follower.split.members[owner].clone();
        let call = Call::FetchRows(FetchRows {
            table: Some(Followed { name: table.name.clone(), id: table.id }),
            dtype: RowFormat::Float32.name().into(),
            words: table.layout.dim as u32,
        });
        async move {
            let error = match timeout(FAILURE_TIMEOUT, peers.ask(&other, call, 0, ids)).await {
                Ok(Ok((_, reply))) => return Ok(reply),
                Ok(Err(PeerError::Refused(error))) => error,
                Ok(Err(error)) => Error::unavailable(error.to_string()),
                Err(_) => Error::unavailable("no answer"),
            };
            Err(error.within(format_args!("the follower at {}", other.address)))
        }
    }
}
