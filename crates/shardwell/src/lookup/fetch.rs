//! The distinct ids of several lookups, and a row for each.

use std::sync::Arc;

use shardwell_memory::Buffer;

use super::Ahead;
use crate::cluster::Shared;
use crate::table::{Distinct, Reading};
use crate::{Cluster, Missing, Result, SparseTable};

/// About what finding one id among the distinct ones takes.
const NANOS_AN_ID: usize = 8;

/// What one lookup needs from the servers.
#[derive(Clone, Copy)]
pub struct Wanted<'a> {
    /// The table to read.
    pub table: &'a SparseTable,
    /// With their repeats.
    pub ids: &'a [i64],
    /// An id that is left out.
    pub padding: Option<i64>,
    /// What an id without a row reads as.
    pub missing: Missing,
}

/// What one lookup has got.
pub struct Fetched {
    /// Its ids.
    pub distinct: Arc<Distinct>,
    /// A row for each.
    pub rows: Buffer<f32>,
}

impl Fetched {
    pub(super) fn reading<'a>(&'a mut self, wanted: &Wanted<'a>) -> Reading<'a, f32> {
        let Wanted { table, missing, .. } = *wanted;
        Reading { table, distinct: &self.distinct, missing, out: &mut self.rows }
    }
}

impl Cluster {
    /// Takes what was pulled ahead, and pulls the rest in one round trip to each server.
    pub(crate) fn mend_rows(&self, wanted: &[Wanted<'_>]) -> Result<Vec<Fetched>> {
        let shared = self.shared();
        let mut ahead: Vec<_> = wanted.iter().map(|_| None).collect();
        shared.offers.all::<Ahead>().iter().try_for_each(|offer| offer.take(wanted, &mut ahead))?;
        let rest = wanted.iter().zip(&ahead).filter(|(_, ahead)| ahead.is_none());
        let rest: Vec<_> = rest.map(|(wanted, _)| *wanted).collect();
        let mut pulled = make_room(shared, &rest)?;
        if !rest.is_empty() {
            let readings = pulled.iter_mut().zip(&rest).map(|(room, wanted)| room.reading(wanted));
            self.pull_rows(readings.collect())?;
        }
        let mut pulled = pulled.into_iter();
        Ok(ahead.into_iter().filter_map(|ahead| ahead.or_else(|| pulled.next())).collect())
    }
}

/// Each lookup's distinct ids, with rows that have yet to be read.
pub(super) fn make_room(shared: &Shared, wanted: &[Wanted<'_>]) -> Result<Vec<Fetched>> {
    let routes = &shared.client.topology()?.routes;
    let nanos = wanted.iter().map(|wanted| wanted.ids.len() * NANOS_AN_ID).sum();
    let rooms = shared.cores.map(wanted.to_vec(), nanos, |wanted| {
        let distinct = Distinct::new(wanted.ids, wanted.padding, routes)?;
        let rows = Buffer::dirty(distinct.ids().len() * wanted.table.dim())?;
        Ok(Fetched { distinct: distinct.into(), rows })
    });
    rooms.into_iter().collect()
}
