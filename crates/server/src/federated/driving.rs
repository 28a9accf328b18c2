//! What a driver asks of one federation: rounds, and arrays in both directions.

use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};
use prost::Message;
use shardwell_federated::{Rules, Source, check_model};
use shardwell_memory::Buffer;
use shardwell_model::Error;
use shardwell_wire::federated::fetch::Part;
use shardwell_wire::federated::put::Kind;
use shardwell_wire::federated::round_event::Event;
use shardwell_wire::federated::{Drive, Fetch, Plan, Put};

use super::arrays::{Blob, Staged, block_of, no_such_block};
use super::federation::Federation;
use super::spool::no_room;
use crate::memory::no_buffer;
use crate::sync::{blocking, lock};
use crate::transport::reply::copy;

impl Federation {
    pub(super) async fn drive(&self, drive: Drive, plan: &[u8]) -> Result<Option<Event>, Error> {
        if !plan.is_empty() {
            let plan = Plan::decode(plan).map_err(|error| Error::invalid(error.to_string()))?;
            self.with(|live, now| {
                if plan.extra == 0 && live.machine.is_choosing(plan.serial) {
                    live.extra = Arc::default();
                }
                // Without its extra arrays, the driver gets the offer again.
                if plan.extra == live.extra.id {
                    live.machine.handle_plan(plan, now)
                } else {
                    Ok(())
                }
            })?;
        }
        Ok(self.wait(drive.wait_millis, |live, now| live.machine.handle_drive(&drive, now)).await)
    }

    /// Nothing for an update whose attempt is over.
    pub(super) async fn fetch(&self, fetch: Fetch) -> Result<Option<Buffer<u8>>, Error> {
        let (snapshot, fixed) = self.with(|live, _| (live.snapshot.clone(), live.versions().fixed));
        let block = match fetch.part() {
            Part::Model => block_of(snapshot.model(), snapshot.version, &fetch),
            Part::State => block_of(&snapshot.strategy_state.bytes, snapshot.version, &fetch),
            Part::Fixed => block_of(&self.fixed, fixed, &fetch),
            Part::Extra => Err(no_such_block()),
            Part::Update => return self.fetch_update(fetch).await,
        };
        copy(block?).map(Some)
    }

    async fn fetch_update(&self, fetch: Fetch) -> Result<Option<Buffer<u8>>, Error> {
        let accumulator = self.accumulator.clone().lock_owned().await;
        if !self.with(|live, _| live.machine.is_collecting(fetch.version)) {
            return Ok(None);
        }
        blocking(move || {
            accumulator.spoilt.clone().map_or(Ok(()), Err)?;
            let spool = accumulator.aggregator.kept(&fetch.client).ok_or_else(no_such_block)?;
            let place = spool.place_of(&fetch).ok_or_else(no_such_block)?;
            let mut room = Buffer::dirty(place.len()).map_err(no_buffer)?;
            copy(spool.read(place, &mut room).map_err(no_room)?).map(Some)
        })
        .await
    }

    pub(super) async fn put(self: Arc<Self>, put: Put, block: Buffer<u8>) -> Result<(), Error> {
        let mut accumulator = self.accumulator.clone().lock_owned().await;
        blocking(move || {
            let Some(blob) = self.stage(put, &block)? else { return Ok(()) };
            if put.kind() != Kind::Extra {
                let settings = self.settings();
                let model = cast_slice(&blob.bytes[..4 * settings.layout().words()]);
                check_model(&settings, model).map_err(Error::invalid)?;
            }
            match put.kind() {
                Kind::Model => return self.replace(&blob.bytes),
                Kind::Extra => self.with(|live, _| {
                    if live.machine.is_choosing(put.serial) {
                        live.extra = blob.into();
                    }
                }),
                Kind::Conclusion => self.with(|live, _| {
                    if live.machine.is_collecting(put.serial) {
                        accumulator.conclusion = Some(blob);
                        live.machine.handle_conclusion(put.serial);
                    }
                }),
            }
            Ok(())
        })
        .await
    }

    /// Gives the bytes once they have all come.
    fn stage(&self, put: Put, block: &[u8]) -> Result<Option<Blob>, Error> {
        let settings = self.settings();
        let (model, side) = (4 * settings.layout().words(), Rules::most_side_bytes(&settings));
        let sizes = match put.kind() {
            Kind::Extra => 0..=side,
            Kind::Model => model..=model,
            Kind::Conclusion => model..=model + side,
        };
        let total = put.total as usize;
        if !sizes.contains(&total) {
            return Err(Error::invalid(format!(
                "its arrays have {total} bytes, and may have {sizes:?}"
            )));
        }
        let mut staged = lock(&self.staged);
        let begun = staged.take().filter(|it| (it.blob.id, it.blob.bytes.len()) == (put.id, total));
        let mut begun =
            begun.map_or_else(|| Staged::new(put.id, total, self.charge.budget()), Ok)?;
        if begun.receive(put.offset as usize, block)? {
            return Ok(Some(begun.blob));
        }
        *staged = Some(begun);
        Ok(None)
    }

    /// The accumulator must be locked, so that no update is measured against the wrong model.
    fn replace(&self, model: &[u8]) -> Result<(), Error> {
        let (ledger, settings, old) = self.with(|live, _| {
            (live.machine.begin_replacing(), live.machine.settings().clone(), live.snapshot.clone())
        });
        let ledger = ledger.ok_or_else(|| Error::unavailable("a round is being closed"))?;
        let saved = Buffer::concat(&[&old.state]).map_err(no_buffer).and_then(|mut state| {
            cast_slice_mut(&mut state[..old.model_words]).copy_from_slice(model);
            let new = old.followed_by(state, ledger.version());
            self.store.iter().try_for_each(|it| it.save_round(&settings, &ledger, &new.parts()))?;
            Ok(new)
        });
        self.with(|live, _| {
            live.machine.handle_replaced(saved.is_ok());
            saved.map(|new| live.snapshot = new.into())
        })
    }
}
