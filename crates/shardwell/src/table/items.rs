//! Pages through a table.

use shardwell_model::SlotSet;
use shardwell_model::limits::BLOCK_BYTES;
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::{Scan, request};

use super::SparseTable;
use crate::memory::LARGE_BYTES;
use crate::routing::{Request, Split, Topology};
use crate::transport::{Call, Purpose, Response};
use crate::{Error, Result, memory};

/// Batches of ids with their rows, from [`SparseTable::items`]. It ends after an error.
#[derive(Debug)]
pub struct Items {
    table: SparseTable,
    batch: usize,
    /// The rows in the batches so far.
    given: u64,
    /// Slots that are not done, with the position that their scan has reached.
    left: Vec<(SlotSet, u64)>,
}

impl Items {
    pub(crate) fn new(table: SparseTable, batch: usize) -> Result<Self> {
        if batch == 0 {
            return Err(Error::invalid("batch must be at least 1"));
        }
        Ok(Self { table, batch, given: 0, left: vec![(SlotSet::all(), 0)] })
    }
}

impl Iterator for Items {
    type Item = Result<(Vec<i64>, Vec<f32>)>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.left.is_empty() {
            return None;
        }
        let cluster = self.table.cluster().clone();
        let mut batch = Batch { items: self, ids: Vec::new(), rows: Vec::new(), is_sized: false };
        let filled = cluster
            .begin()
            .and_then(|deadline| cluster.client().scatter(&mut batch, Purpose::Read, &deadline));
        match filled {
            Ok(()) if batch.ids.is_empty() => None,
            Ok(()) => {
                batch.items.given += batch.ids.len() as u64;
                Some(Ok((batch.ids, batch.rows)))
            }
            Err(error) => {
                self.left.clear();
                Some(Err(error))
            }
        }
    }
}

/// One batch, which is filled a page at a time.
struct Batch<'a> {
    items: &'a mut Items,
    ids: Vec<i64>,
    rows: Vec<f32>,
    /// Whether the room for all of it has been taken.
    is_sized: bool,
}

impl Batch<'_> {
    /// Takes the room for all the rows that can still come, so that too many fail at once.
    fn reserve(&mut self) -> Result<()> {
        self.is_sized = true;
        let Items { table, batch, given, .. } = &*self.items;
        let left = table.len()?.saturating_sub(*given);
        let more = (left.min(*batch as u64) as usize).saturating_sub(self.ids.len());
        self.ids.try_reserve_exact(more)?;
        self.rows.try_reserve_exact(more * table.dim())?;
        Ok(())
    }

    fn bytes_per_id(&self) -> usize {
        size_of::<i64>() + self.items.table.dim() * size_of::<f32>()
    }
}

impl Split for Batch<'_> {
    type Tag = ();

    fn split(&mut self, topology: &Topology) -> Result<Vec<Request<'_, ()>>> {
        let &(slots, position) = self.items.left.last().expect("there is more");
        let (server, slots) = topology.split(slots).next().expect("every slot has a server");
        let wanted = (self.items.batch - self.ids.len()).min(BLOCK_BYTES / self.bytes_per_id());
        let part = Some(self.items.table.metadata().part(wanted));
        let call = Call::new(request::Call::Scan(Scan { part, slots: slots.to_bytes(), position }));
        Ok(vec![Request { server, tag: (), call }])
    }

    fn accept(&mut self, _: &Topology, _: usize, (): (), response: Response) -> Result<()> {
        let Response { answer, arrays } = response;
        let page = match answer {
            Answer::Page(page) if page.count as usize * self.bytes_per_id() == arrays.len() => page,
            _ => return Err(Error::unexpected("a page of rows")),
        };
        if self.ids.len() * self.bytes_per_id() >= LARGE_BYTES && !self.is_sized {
            self.reserve()?;
        }
        let (ids, rows) = arrays.split_at(page.count as usize * size_of::<i64>());
        memory::append(&mut self.ids, bytemuck::cast_slice(ids))?;
        memory::append(&mut self.rows, bytemuck::cast_slice(rows))?;

        // A server pages through one stripe, and leaves the other slots where they were.
        let left = &mut self.items.left;
        let (slots, position) = left.pop().expect("it was asked for");
        let paged = SlotSet::from_bytes(&page.slots);
        let rest =
            [Some((slots.difference(&paged), position)), page.next.map(|next| (paged, next))];
        left.extend(rest.into_iter().flatten().filter(|(slots, _)| !slots.is_empty()));
        Ok(())
    }

    fn has_more(&self) -> bool {
        self.ids.len() < self.items.batch && !self.items.left.is_empty()
    }
}
