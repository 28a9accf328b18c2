//! The batches that were pulled ahead on a connection.

use std::any::Any;
use std::sync::{Arc, Mutex, Weak};

use crate::threads::lock;

/// It does not know their type, since lookups are built on the connection.
#[derive(Default)]
pub(crate) struct Offers(Mutex<Vec<Weak<dyn Any + Send + Sync>>>);

impl Offers {
    /// It is on offer for as long as it lives.
    pub(crate) fn add(&self, batch: &Arc<impl Any + Send + Sync>) {
        let mut offers = lock(&self.0);
        offers.retain(|batch| batch.strong_count() > 0);
        offers.push(Arc::downgrade(batch) as _);
    }

    /// The newest first.
    pub(crate) fn all<T: Any + Send + Sync>(&self) -> Vec<Arc<T>> {
        let offers = lock(&self.0).clone();
        offers.iter().rev().filter_map(|batch| batch.upgrade()?.downcast().ok()).collect()
    }
}
