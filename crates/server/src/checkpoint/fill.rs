//! Restores and copies. Both fill new tables beside the live ones, which they replace only when all
//! are whole.

use std::collections::HashSet;

use shardwell_checkpoint::{Chain, Inspection};
use shardwell_model::limits::MAX_TABLES;
use shardwell_model::{Error, ErrorKind, SlotSet, random_u64, wall_micros};
use shardwell_wire::messages::copy_tables::Copy;
use shardwell_wire::messages::progress::End;
use shardwell_wire::messages::request::Call;
use shardwell_wire::messages::{
    Checkpoint, CopyShare, CopyTables, Filling, LoadShare, Origin, Restore, Shape, State, Table,
    TableKind, Target,
};
use shardwell_wire::table::settings::{self, SparseSettings};

use super::Lead;
use super::turn::Turn;
use crate::sync::blocking;

/// A table to fill, and what its clock is to show.
type Plan = (Filling, u64);

impl Lead {
    pub(crate) async fn restore(self, call: Restore) -> Result<End, Error> {
        let storage = self.open(&call.url).await?;
        let mut turn = Turn::take(&self.coordinator).await;
        let url = call.url.clone();
        let task = self.task.clone();
        let state = self.coordinator.cluster.published().state.clone();
        let found = blocking(move || {
            let manifest = match shardwell_checkpoint::find(&storage, call.number) {
                Err(error) if call.missing_ok && error.kind == ErrorKind::NotFound => {
                    return Ok(None);
                }
                found => found?,
            };
            let all = || manifest.tables.iter().map(|table| table.name.clone()).collect();
            let mut names: Vec<String> = call.tables.map_or_else(all, |it| it.names);
            names.sort();
            names.dedup();
            let chain = Chain::open(&storage, manifest)?;
            let as_saved = names.iter().map(|name| plan_as_saved(&state, &chain, name));
            let targeted = call.targets.iter().map(|target| plan_target(&state, &chain, target));
            let plans = as_saved.chain(targeted).collect::<Result<Vec<_>, _>>()?;
            task.offer(chain.head().read_extra(&storage)?);
            let inspection = (!plans.is_empty()).then(|| Inspection::begin(&storage, &chain));
            Ok(Some((chain.head().clone(), plans, inspection)))
        });
        let Some((manifest, plans, inspection)) = found.await? else {
            return Ok(End::Checkpoint(Checkpoint::default()));
        };
        if let Some(inspection) = inspection {
            let number = manifest.stamp.number;
            let checkpoint_id = manifest.stamp.id;
            let share = |task, fillings| {
                Call::LoadShare(LoadShare {
                    task,
                    url: url.clone(),
                    number,
                    checkpoint_id,
                    fillings,
                })
            };
            let filled = self.fill(&mut turn, &plans, share).await;
            let sources = plans.iter().filter_map(|(filling, _)| filling.source.as_ref());
            let read: HashSet<_> = sources.map(|source| &source.name).collect();
            match &filled {
                Ok(()) if read.len() == manifest.tables.len() => inspection.pass(),
                Err(error) if error.kind == ErrorKind::Corrupt => inspection.fail(),
                _ => {}
            }
            filled?;
            tracing::info!("restored checkpoint {number}");
        }
        Ok(End::Checkpoint(manifest.summary()))
    }

    pub(crate) async fn copy(self, call: CopyTables) -> Result<End, Error> {
        let mut turn = Turn::take(&self.coordinator).await;
        let state = self.coordinator.cluster.published().state.clone();
        let plans = call.copies.iter().filter_map(|copy| plan_copy(&state, copy).transpose());
        let plans = plans.collect::<Result<Vec<_>, _>>()?;
        if !plans.is_empty() {
            let share = |task, fillings| Call::CopyShare(CopyShare { task, fillings });
            self.fill(&mut turn, &plans, share).await?;
        }
        Ok(End::Checkpoint(Checkpoint::default()))
    }

    /// `share` makes the call that starts each server's task, from the task's id.
    async fn fill(
        &self,
        turn: &mut Turn<'_>,
        plans: &[Plan],
        share: impl Fn(u64, Vec<Filling>) -> Call,
    ) -> Result<(), Error> {
        let cluster = &self.coordinator.cluster;
        let to_stage =
            |(filling, clock): &Plan| (filling.table.clone().unwrap_or_default(), *clock);
        let tables: Vec<_> = plans.iter().map(to_stage).collect();
        let names: HashSet<_> = tables.iter().map(|(table, _)| &table.name).collect();
        if names.len() < tables.len() || tables.len() > MAX_TABLES {
            return Err(Error::invalid(format!("name each table once, and at most {MAX_TABLES}")));
        }
        let filled = loop {
            let has_room = cluster.change(|machine, now| {
                machine.handle_give_up(|name| names.iter().any(|it| *it == name));
                machine.handle_tick(now);
                machine.handle_stage(tables.clone(), wall_micros())
            });
            if let Err(error) = has_room {
                break Err(error);
            }
            let stored = cluster.stored().await;
            let state = turn.steady().await;
            let id = random_u64();
            let staged = plans.iter().zip(&state.staged).map(|((filling, _), table)| Filling {
                table: Some(table.clone()),
                ..filling.clone()
            });
            let loaded = match stored {
                Ok(_) => self.on_servers(&state, id, share(id, staged.collect()), None).await,
                Err(error) => Err(Error::unavailable(error.message)),
            };
            match loaded {
                Ok(_) => {
                    break self.task.commit().and_then(|()| {
                        cluster.change(|machine, _| machine.handle_restored(wall_micros()))
                    });
                }
                Err(error) if turn.retries(&state, &error, &self.task.meter).await => {}
                Err(error) => break Err(error),
            }
        };
        if filled.is_err() {
            cluster.change(|machine, _| machine.handle_unstage());
        }
        let settled = cluster.settled(None).await;
        filled.and(settled).map(drop)
    }
}

fn find_sparse<'a>(state: &'a State, name: &str) -> Result<(&'a Table, SparseSettings), Error> {
    let table = state.table(name).ok_or_else(|| Error::no_table(name))?;
    match table.kind() {
        TableKind::Sparse => Ok((table, table.settings.unwrap_or_default())),
        _ => Err(Error::invalid(format!("{name:?} is not a sparse table"))),
    }
}

/// The settings under which the table `name` has the initial values of `source`.
fn settings_as(name: &str, source: &Table) -> Result<SparseSettings, Error> {
    let settings = source.settings.unwrap_or_default();
    if name == source.name {
        return Ok(settings);
    }
    let table = shardwell_store::Table::new(&source.name, &settings).map_err(Error::invalid)?;
    Ok(table.settings_for_copy())
}

fn plan_as_saved(state: &State, chain: &Chain, name: &str) -> Result<Plan, Error> {
    chain.bytes(name, &SlotSet::all())?;
    let entry = chain.entry(name)?;
    let origin = entry.origin();
    let table = Table {
        name: name.into(),
        settings: Some(entry.settings),
        shape: entry.shape.clone().map(|sizes| Shape { sizes }),
        schema: entry.schema.clone(),
        origin: Some(Origin { id: origin.id.0, created_micros: origin.created }),
        temporary: state.table(name).is_some_and(|live| live.temporary),
        ..Table::default()
    };
    let filling = Filling { source: Some(table.clone()), table: Some(table), ..Filling::default() };
    Ok((filling, entry.clock))
}

fn plan_target(state: &State, chain: &Chain, target: &Target) -> Result<Plan, Error> {
    let Target { name, warm, same_optimizer, .. } = target;
    let (saved, clock) = plan_as_saved(state, chain, &target.source)?;
    let source = saved.source.unwrap_or_default();
    let (live, live_settings) = find_sparse(state, name)?;
    let mut settings = settings_as(name, &source)?;
    let unfit = |why| {
        Error::invalid(format!("table {name:?} does not fit the checkpoint's, which has {why}"))
    };
    if source.kind() != TableKind::Sparse {
        return Err(unfit("no rows by id".into()));
    }
    if settings.dim != live_settings.dim {
        return Err(unfit(format!("dim {}, not {}", settings.dim, live_settings.dim)));
    }
    if *warm {
        settings.optimizer = live_settings.optimizer;
    } else if *same_optimizer {
        settings::tuned(&settings, live_settings.optimizer).map_err(unfit)?;
    }
    let table = Table {
        name: name.clone(),
        settings: Some(settings),
        temporary: live.temporary,
        origin: source.origin,
        ..Table::default()
    };
    let state_from = if *warm { live.id } else { 0 };
    Ok((
        Filling { table: Some(table), source: Some(source), weights_only: *warm, state_from },
        clock,
    ))
}

/// Returns `None` if there is nothing to do.
fn plan_copy(state: &State, copy: &Copy) -> Result<Option<Plan>, Error> {
    let name = &copy.name;
    settings::check_name(name).map_err(Error::invalid)?;
    let (source, source_settings) = find_sparse(state, &copy.source)?;
    if source.lost > 0 {
        return Err(Error::lost(&source.name, source.lost));
    }
    let replaces_source = *name == source.name;
    // A temporary table of that name is from an earlier try of this copy.
    if !replaces_source && state.table(name).is_some_and(|live| !live.temporary) {
        return Err(Error::invalid(format!("table {name:?} exists")));
    }
    let mut settings = settings_as(name, source)?;
    if let Some(tuned) = copy.tuned {
        if copy.unless_fit && settings::tuned(&source_settings, tuned.optimizer).is_ok() {
            return Ok(None);
        }
        settings.optimizer = tuned.optimizer;
        settings::check(&settings).map_err(Error::invalid)?;
    }
    let table = Table {
        name: name.clone(),
        settings: Some(settings),
        temporary: source.temporary || !replaces_source,
        fences: replaces_source,
        origin: replaces_source.then(|| state.origin_of(source)),
        ..Table::default()
    };
    let filling = Filling {
        table: Some(table),
        source: Some(source.clone()),
        weights_only: copy.tuned.is_some(),
        state_from: 0,
    };
    Ok(Some((filling, wall_micros().wrapping_sub(source.paused_micros as u64))))
}
