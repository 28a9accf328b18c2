//! Pages through a table.

use shardwell_wire::limits::BLOCK_BYTES;
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::{Cursor, Scan, request};

use crate::net::Purpose;
use crate::{Error, Result, SparseTable};

/// Batches of ids with their rows, from [`SparseTable::items`]. It ends after an error.
#[derive(Debug)]
pub struct Items {
    table: SparseTable,
    batch: usize,
    /// The server and the place in it, until the end.
    next: Option<(usize, Cursor)>,
}

impl Items {
    pub(crate) fn new(table: SparseTable, batch: usize) -> Result<Self> {
        if batch == 0 {
            return Err(Error::invalid("batch must be at least 1"));
        }
        Ok(Self { table, batch, next: Some((0, Cursor::default())) })
    }

    fn fill(&mut self, ids: &mut Vec<i64>, rows: &mut Vec<f32>) -> Result<()> {
        let client = self.table.cluster().client();
        let (patience, topology) = (client.begin()?, client.topology()?);
        let bytes_per_id = size_of::<i64>() + self.table.dim() * size_of::<f32>();
        while let Some((server, cursor)) = self.next.filter(|_| ids.len() < self.batch) {
            let wanted = (self.batch - ids.len()).min(BLOCK_BYTES / bytes_per_id);
            let scan = Scan { part: Some(self.table.about().part(wanted)), cursor: Some(cursor) };
            let call = request::Call::Scan(scan);
            let mut reply =
                client.ask(&topology.servers[server], call, Purpose::Read, &patience)?;
            let (answer, arrays) = (reply.take_answer()?, &reply.calls[0].arrays);
            let page = match answer {
                Answer::Page(page) if page.count as usize * bytes_per_id == arrays.len() => page,
                _ => return Err(Error::unexpected("a page of rows")),
            };
            let (new_ids, new_rows) = arrays.split_at(page.count as usize * size_of::<i64>());
            ids.extend_from_slice(bytemuck::cast_slice(new_ids));
            rows.extend_from_slice(bytemuck::cast_slice(new_rows));
            self.next = match page.next {
                Some(cursor) => Some((server, cursor)),
                None => {
                    (server + 1 < topology.servers.len()).then(|| (server + 1, Cursor::default()))
                }
            };
        }
        Ok(())
    }
}

impl Iterator for Items {
    type Item = Result<(Vec<i64>, Vec<f32>)>;

    fn next(&mut self) -> Option<Self::Item> {
        self.next?;
        let (mut ids, mut rows) = (Vec::new(), Vec::new());
        if let Err(error) = self.fill(&mut ids, &mut rows) {
            self.next = None;
            return Some(Err(error));
        }
        (!ids.is_empty()).then_some(Ok((ids, rows)))
    }
}
