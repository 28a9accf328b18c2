//! Pages through a table.

use shardwell_model::SlotSet;
use shardwell_model::limits::BLOCK_BYTES;
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::{Scan, request};

use crate::net::Purpose;
use crate::{Error, Result, SparseTable};

/// Batches of ids with their rows, from [`SparseTable::items`]. It ends after an error.
#[derive(Debug)]
pub struct Items {
    table: SparseTable,
    batch: usize,
    /// Slots that are not done, and how far they have come.
    left: Vec<(SlotSet, u64)>,
}

impl Items {
    pub(crate) fn new(table: SparseTable, batch: usize) -> Result<Self> {
        if batch == 0 {
            return Err(Error::invalid("batch must be at least 1"));
        }
        Ok(Self { table, batch, left: vec![(SlotSet::all(), 0)] })
    }

    fn fill(&mut self, ids: &mut Vec<i64>, rows: &mut Vec<f32>) -> Result<()> {
        let client = self.table.cluster().client();
        let patience = client.begin()?;
        let bytes_per_id = size_of::<i64>() + self.table.dim() * size_of::<f32>();
        while let Some((slots, position)) = self.left.pop_if(|_| ids.len() < self.batch) {
            let wanted = (self.batch - ids.len()).min(BLOCK_BYTES / bytes_per_id);
            let (answer, arrays) = client.routed(&patience, |topology, patience| {
                let (server, slots) =
                    topology.split(slots).next().expect("every slot has a server");
                let scan = Scan {
                    part: Some(self.table.about().part(wanted)),
                    slots: slots.to_bytes(),
                    position,
                };
                let mut reply = client.ask(
                    &topology.servers[server],
                    request::Call::Scan(scan),
                    Purpose::Read,
                    patience,
                )?;
                Ok((reply.take_answer()?, std::mem::take(&mut reply.calls[0].arrays)))
            })?;
            let page = match answer {
                Answer::Page(page) if page.count as usize * bytes_per_id == arrays.len() => page,
                _ => return Err(Error::unexpected("a page of rows")),
            };
            let (new_ids, new_rows) = arrays.split_at(page.count as usize * size_of::<i64>());
            ids.extend_from_slice(bytemuck::cast_slice(new_ids));
            rows.extend_from_slice(bytemuck::cast_slice(new_rows));
            let paged = SlotSet::from_bytes(&page.slots);
            let rest =
                [Some((slots.difference(&paged), position)), page.next.map(|next| (paged, next))];
            self.left.extend(rest.into_iter().flatten().filter(|(slots, _)| !slots.is_empty()));
        }
        Ok(())
    }
}

impl Iterator for Items {
    type Item = Result<(Vec<i64>, Vec<f32>)>;

    fn next(&mut self) -> Option<Self::Item> {
        self.left.last()?;
        let (mut ids, mut rows) = (Vec::new(), Vec::new());
        if let Err(error) = self.fill(&mut ids, &mut rows) {
            self.left.clear();
            return Some(Err(error));
        }
        (!ids.is_empty()).then_some(Ok((ids, rows)))
    }
}
