//! Opens a federation: one that is open already, one from its checkpoint, or a new one.

use std::sync::Arc;
use std::time::Instant;

use shardwell_memory::{Buffer, Charge};
use shardwell_model::limits::{MAX_FEDERATIONS, STALL_TIMEOUT};
use shardwell_model::{Error, ErrorKind};
use shardwell_store::federated::{begin_state, check_model};
use shardwell_wire::federated::{Ledger, Open, Settings};
use shardwell_wire::transport::participant::tag_of;

use super::Federations;
use super::federation::Federation;
use super::spool::Spools;
use super::vault::Vault;
use crate::coordinator::SharedCoordinator;
use crate::lock;
use crate::node::Node;
use crate::shard::no_buffer;

pub(super) struct Founding {
    state: Buffer<f32>,
    received: usize,
    charge: Charge,
    touched: Instant,
}

impl Federations {
    /// Frees the first models whose drivers have stopped sending them. It never waits.
    pub(crate) fn forget_abandoned(&self) {
        if let Ok(mut founding) = self.founding.try_lock() {
            founding.retain(|_, it| it.touched.elapsed() < STALL_TIMEOUT);
        }
    }
}

/// The most that it will need: two states, the sums or a copy to save, and the buffers of updates.
fn reserve(node: &Node, settings: &Settings) -> Result<Charge, Error> {
    let (spools, mut charge) = (Spools::new(settings), node.budget.charge());
    let bytes =
        12 * settings.state_words() + 8 * settings.layout().words() + spools.buffers * spools.bytes;
    let why =
        format!("it needs {bytes} bytes, which the coordinator's --max-memory has no room for");
    charge.set(bytes).map(|()| charge).map_err(|_| Error::new(ErrorKind::MemoryFull, why))
}

/// Gives false while more of the first model is to come. It blocks.
pub(super) fn open(
    node: &Node,
    coordinator: &Arc<SharedCoordinator>,
    open: Open,
    block: &[u8],
) -> Result<bool, Error> {
    let (settings, all) = (open.settings.unwrap_or_default(), &coordinator.federations);
    settings.check().map_err(Error::invalid)?;
    let mut founding = lock(&all.founding);
    let begun = founding.remove(&open.id);
    let tag = tag_of(&settings.name);
    if open.only_resumes && (lock(&all.open).contains_key(&tag) || lock(&all.closed).contains(&tag))
    {
        return Ok(true);
    }
    if let Some(federation) = all.find(&settings.name) {
        return change(&federation, settings).map(|()| true).map_err(Error::invalid);
    }
    if lock(&all.open).len() >= MAX_FEDERATIONS {
        return Err(Error::invalid(format!("{MAX_FEDERATIONS} are open already; close one")));
    }
    let vault =
        || settings.checkpoint.as_ref().map(|url| Vault::open(url, &node.storage)).transpose();
    let (vault, ledger, state, charge) = if open.id == 0 {
        let Some(vault) = vault()? else { return Ok(true) };
        let charge = reserve(node, &settings)?;
        let Some((ledger, state)) = vault.load_round(&settings)? else { return Ok(true) };
        (Some(vault), ledger, state, charge)
    } else {
        let mut new = begun.map_or_else(|| Founding::new(node, &settings), Ok)?;
        if !new.receive(&settings, open.offset as usize, block)? {
            founding.insert(open.id, new);
            return Ok(false);
        }
        check_model(&settings, &new.state).map_err(Error::invalid)?;
        begin_state(&settings, &mut new.state);
        let (vault, ledger) = (vault()?, Ledger::default());
        vault.iter().try_for_each(|vault| vault.save_round(&settings, &ledger, &new.state))?;
        (vault, ledger, new.state, new.charge)
    };
    tracing::info!("federation {:?} is open, after round {}", settings.name, ledger.completed());
    let federation = Arc::new(Federation::new(settings, ledger, state, vault, charge)?);
    lock(&all.open).insert(tag, federation.clone());
    let coordinator = coordinator.clone();
    tokio::spawn(async move {
        let mut is_gone = federation.is_gone.subscribe();
        tokio::select! {
            _ = coordinator.while_in_office(federation.govern()) => { federation.is_gone.send_replace(true); }
            _ = async { is_gone.wait_for(|&is_gone| is_gone).await.is_ok() } => {}
        }
    });
    Ok(true)
}

fn change(federation: &Federation, settings: Settings) -> Result<(), String> {
    let old = federation.settings();
    settings.check_change(&old)?;
    if (old.upload, &old.checkpoint) != (settings.upload, &settings.checkpoint) {
        return Err("it is open with another upload or checkpoint; close it first".into());
    }
    federation.with(|live, now| live.machine.handle_settings(settings.into(), now));
    Ok(())
}

impl Founding {
    fn new(node: &Node, settings: &Settings) -> Result<Self, Error> {
        let charge = reserve(node, settings)?;
        let state = Buffer::dirty(settings.state_words()).map_err(no_buffer)?;
        Ok(Self { state, received: 0, charge, touched: Instant::now() })
    }

    /// Gives whether the model is whole.
    fn receive(&mut self, settings: &Settings, offset: usize, block: &[u8]) -> Result<bool, Error> {
        if offset > self.received || self.state.len() != settings.state_words() {
            return Err(Error::unavailable("the start of its model was lost"));
        }
        let model: &mut [u8] =
            bytemuck::cast_slice_mut(&mut self.state[..settings.layout().words()]);
        let (total, place) = (model.len(), model.get_mut(offset..offset + block.len()));
        place
            .ok_or_else(|| Error::invalid("its model is larger than its tensors"))?
            .copy_from_slice(block);
        (self.received, self.touched) = (self.received.max(offset + block.len()), Instant::now());
        Ok(self.received == total)
    }
}
