//! Any sequence of operations leaves the same rows as it leaves in a plain map.

use std::collections::BTreeMap;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use shardwell_memory::Budget;
use shardwell_store::{Absent, Batch, Change, Rows, Table};
use shardwell_wire::table::settings::{Constant, Sgd, SparseSettings};

#[derive(Clone, Debug)]
enum Operation {
    Write(Change, Vec<i64>, i8),
    Remove(Vec<i64>),
    Clear,
}

fn ids() -> impl Strategy<Value = Vec<i64>> {
    let id = prop_oneof![20 => -3000..3000i64, 1 => Just(i64::MIN), 1 => Just(i64::MAX)];
    prop::collection::vec(id, 0..1500)
}

fn operation() -> impl Strategy<Value = Operation> {
    let change = prop_oneof![Just(Change::Push(None)), Just(Change::Assign), Just(Change::Add)];
    prop_oneof![
        12 => (change, ids(), any::<i8>()).prop_map(|(c, ids, v)| Operation::Write(c, ids, v)),
        5 => ids().prop_map(Operation::Remove),
        1 => Just(Operation::Clear),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 24,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn rows_behave_as_a_map(
        dim in prop::sample::select(vec![1, 3, 16]),
        seed: u64,
        operations in prop::collection::vec(operation(), 1..12),
    ) {
        let settings = SparseSettings::new(dim as u32)
            .with_init(Constant { value: 1.0 })
            .with_optimizer(Sgd { lr: 1.0, ..Sgd::default() });
        let table = Table::new("t", &settings).unwrap();
        let mut rows = Rows::new(&table, seed, &Budget::new(usize::MAX));
        let mut model = BTreeMap::new();
        for operation in operations {
            match operation {
                Operation::Write(change, ids, value) => {
                    let value = f32::from(value);
                    let values = &vec![value; ids.len() * dim];
                    let refused = rows.write(&table, change, Batch { ids: &ids, values, ..Batch::default() });
                    prop_assert!(refused.is_empty());
                    for id in ids {
                        let row = model.entry(id).or_insert(1.0);
                        match change {
                            Change::Push(_) => *row -= value,
                            Change::Assign => *row = value,
                            Change::Add => *row += value,
                        }
                    }
                }
                Operation::Remove(ids) => {
                    rows.remove(&ids);
                    ids.iter().for_each(|id| _ = model.remove(id));
                }
                Operation::Clear => {
                    rows.clear();
                    model.clear();
                }
            }
            prop_assert_eq!(rows.count(), model.len());
        }

        let all: Vec<i64> = (-3000..3000).chain([i64::MIN, i64::MAX]).collect();
        let (mut weights, mut present) = (vec![9.0; all.len() * dim], vec![9; all.len()]);
        let first_absent = rows.read(&table, &all, Absent::Initial, &mut weights);
        rows.contains(&all, &mut present);
        prop_assert_eq!(first_absent, all.iter().copied().find(|id| !model.contains_key(id)));
        for ((id, row), present) in all.iter().zip(weights.chunks(dim)).zip(present) {
            prop_assert_eq!(row, vec![*model.get(id).unwrap_or(&1.0); dim]);
            prop_assert_eq!(present == 1, model.contains_key(id));
        }
        let (mut scanned, next) = rows.scan(0, usize::MAX);
        scanned.sort_unstable();
        prop_assert_eq!((scanned, next), (model.into_keys().collect(), None));
    }
}

#[test]
fn removed_rows_make_room_for_new_ones() {
    let table = Table::new("t", &SparseSettings::new(8)).unwrap();
    let mut rows = Rows::new(&table, 0, &Budget::new(usize::MAX));
    let sizes = [0, 1, 2].map(|round| {
        let ids: Vec<i64> = (round * 500..(round + 1) * 500).collect();
        rows.write(
            &table,
            Change::Add,
            Batch { ids: &ids, values: &[0.0; 500 * 8], ..Batch::default() },
        );
        rows.remove(&ids);
        rows.bytes()
    });
    assert_eq!(sizes, [sizes[0]; 3]);
}
