//! Admission, eviction, expiry, scores and deltas, against a plain model.

use std::collections::BTreeMap;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use shardwell_memory::Budget;
use shardwell_model::SlotSet;
use shardwell_store::{Batch, Change, RecordBuffer, Rows, Table, evict};
use shardwell_wire::table::settings::{Constant, Sgd, SparseSettings};

/// Wide enough that removing a few hundred rows packs the arena.
const DIM: usize = 64;

/// The first weight, the time and the occurrences.
type Model = BTreeMap<i64, (f32, u64, f32)>;

fn table(admit_after: u32) -> Table {
    let mut settings = SparseSettings::new(DIM as u32)
        .with_init(Constant { value: 0.0 })
        .with_optimizer(Sgd { lr: 1.0, ..Sgd::default() });
    (settings.admit_after, settings.ttl, settings.track_scores) = (admit_after, Some(1.0), true);
    Table::new("t", &settings).unwrap()
}

fn push(rows: &mut Rows, table: &Table, ids: &[i64], micros: u64) -> Vec<i64> {
    let (values, tallies) = (&vec![-1.0; ids.len() * DIM], &vec![[1.0, 0.0]; ids.len()]);
    rows.write(table, Change::Push(None), Batch { ids, values, tallies, micros })
}

/// Brings `copy`, which is as of the checkpoint before, up to this one.
fn save(rows: &mut Rows, table: &Table, checkpoint: u64, copy: &mut Model) {
    let cut = rows.begin_epoch(checkpoint, Some(checkpoint - 1));
    if cut.is_whole() {
        copy.clear();
    }
    let (mut ids, mut position, mut out) = (Vec::new(), Some(0), RecordBuffer::default());
    while let Some(from) = position {
        position = rows.list(&cut, from, |id| ids.push(id));
    }
    rows.removals(&cut).unwrap().iter().for_each(|id| _ = copy.remove(id));
    rows.export(table, &ids, &mut out);
    for (at, &id) in out.ids.iter().enumerate() {
        copy.insert(id, (out.words[at * DIM], out.micros[at], out.scores[at][0]));
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 16,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn deltas_follow_the_model(operations in prop::collection::vec((0..10, 0..1500i64, 0..900i64), 1..40)) {
        let (table, budget) = (table(2), Budget::new(usize::MAX));
        let mut rows = Rows::new(&table, 1, &budget);
        let (mut model, mut copy, mut waiting) = (Model::new(), Model::new(), Vec::new());
        let (mut clock, mut checkpoint) = (0, 0);
        for (kind, start, len) in operations {
            let ids: Vec<i64> = (start..start + len).collect();
            match kind {
                0 => {
                    rows.remove(&ids);
                    model.retain(|id, _| !ids.contains(id));
                    waiting.retain(|id| !ids.contains(id));
                }
                1 => {
                    evict(&mut [&mut rows], &shardwell_model::SlotSet::all(), len as usize);
                    let mut times: Vec<u64> = model.values().map(|row| row.1).collect();
                    times.sort_unstable();
                    times.truncate(times.len().saturating_sub(len as usize));
                    model.retain(|_, row| times.binary_search(&row.1).is_err());
                }
                2 => {
                    rows.expire(clock / 2, usize::MAX, &SlotSet::all());
                    model.retain(|_, row| row.1 >= clock / 2);
                }
                3 => {
                    rows.shrink(&SlotSet::all(), 0.5, 0.07);
                    model.values_mut().for_each(|row| row.2 /= 2.0);
                    model.retain(|_, row| row.2 >= 0.7);
                }
                _ => for id in ids {
                    clock += 1;
                    push(&mut rows, &table, &[id], clock);
                    if model.contains_key(&id) || waiting.contains(&id) {
                        waiting.retain(|&it| it != id);
                        let row = model.entry(id).or_default();
                        *row = (row.0 + 1.0, clock, row.2 + 1.0);
                    } else {
                        waiting.push(id);
                    }
                },
            }
            if start % 2 == 0 {
                checkpoint += 1;
                save(&mut rows, &table, checkpoint, &mut copy);
                prop_assert_eq!(&copy, &model);
            }
            prop_assert_eq!((rows.count(), rows.waiting()), (model.len(), waiting.len()));
        }
        drop(rows);
        prop_assert_eq!(budget.used(), 0);
    }
}

#[test]
fn deltas_go_on_when_the_epochs_run_out() {
    let (table, mut copy) = (table(1), Model::new());
    let mut rows = Rows::new(&table, 1, &Budget::new(usize::MAX));
    for turn in 1..600 {
        push(&mut rows, &table, &[turn as i64 % 7], turn);
        save(&mut rows, &table, turn, &mut copy);
        assert_eq!(copy.values().map(|row| row.0).sum::<f32>(), turn as f32);
    }
}

#[test]
fn a_clear_overtakes_a_save_and_a_failed_save_does_not() {
    let table = table(1);
    let mut rows = Rows::new(&table, 1, &Budget::new(usize::MAX));
    rows.begin_epoch(1, None);
    let cuts: Vec<_> = (2..20).map(|failed| rows.begin_epoch(failed, Some(1))).collect();
    assert!(cuts.iter().all(|cut| !cut.is_whole()));
    rows.clear();
    assert!(rows.removals(&cuts[17]).is_err());
    assert!(rows.begin_epoch(20, Some(19)).is_whole());
}

#[test]
fn a_full_table_reuses_the_memory_of_removed_rows() {
    let (table, budget) = (table(1), Budget::new(1 << 20));
    let (mut rows, ids) = (Rows::new(&table, 1, &budget), (0..10_000).collect::<Vec<_>>());
    let refused = push(&mut rows, &table, &ids, 1);
    assert_eq!((rows.count() + refused.len(), refused.is_empty()), (10_000, false));
    assert!(budget.used() <= budget.limit());
    let count = rows.count();
    rows.remove(&ids[..100]);
    assert_eq!((push(&mut rows, &table, &ids[..100], 4), rows.count()), (vec![], count));
}

#[test]
fn rows_do_not_share_their_overdraft() {
    let table = table(1);
    let budget = Budget::new(0).with_overdraft(1 << 20);
    let mut restored = Rows::new(&table, 1, &budget);
    let mut restoring = Rows::new(&table, 1, &budget);
    restored.end_import(None);
    assert_eq!(push(&mut restored, &table, &[1], 1), [1]);
    assert_eq!(push(&mut restoring, &table, &[1], 1), []);
}
