//! Finds the rows that can be cold: a table's in one stripe, or one class of a graph's features.

use shardwell_store::Rows;

use super::Cold;
use crate::shard::stripes::Stripes;

/// The least of all is the default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Owner {
    /// Of the table or the graph.
    pub(super) id: u64,
    pub(super) stripe: usize,
    pub(super) class: Option<usize>,
}

impl Owner {
    pub(crate) fn table(id: u64, stripe: usize) -> Self {
        Self { id, stripe, class: None }
    }

    pub(crate) fn feature(graph_id: u64, class: usize) -> Self {
        Self { id: graph_id, stripe: 0, class: Some(class) }
    }
}

impl Cold {
    /// Works under the owner's lock, unless it has been dropped and has taken its rows with it.
    pub(super) fn with_rows<T>(
        &self,
        stripes: &Stripes,
        owner: Owner,
        work: impl FnOnce(&mut Rows) -> T,
    ) -> Option<T> {
        match owner.class {
            None => stripes.write(owner.stripe).tables.get_mut(&owner.id).map(work),
            Some(class) => self.graphs.get(owner.id)?.write().class_rows(class).map(work),
        }
    }

    /// Holds one lock at a time.
    pub(super) fn for_each_rows(&self, stripes: &Stripes, mut visit: impl FnMut(Owner, &Rows)) {
        for index in 0..stripes.count() {
            stripes
                .read(index)
                .tables
                .iter()
                .for_each(|(&id, rows)| visit(Owner::table(id, index), rows));
        }
        for (id, graph) in
            self.graphs.ids().into_iter().filter_map(|id| Some((id, self.graphs.get(id)?)))
        {
            for (at, class) in graph.read().classes().iter().enumerate() {
                visit(Owner::feature(id, at), &class.rows);
            }
        }
    }
}
