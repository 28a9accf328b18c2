//! No finite input leaves an infinity or a NaN in a row.

use shardwell_memory::Budget;
use shardwell_model::mix;
use shardwell_store::{Absent, Batch, Change, RecordBuffer, Rows, Table};
use shardwell_wire::table::settings::{
    Adagrad, Adam, AdamW, Constant, Dtype, Ftrl, Optimizer, RowwiseAdagrad, Sgd, SparseSettings,
};

const DIM: usize = 9;
const SIZES: [f32; 8] = [0.0, 1e-45, 1e-20, 1.0, 1.8e19, 6e20, 3e38, f32::MAX];

/// Every optimizer, with each of its unbounded settings drawn from `size`.
fn optimizers(mut size: impl FnMut() -> f64) -> [Optimizer; 9] {
    let [lr, weight_decay, eps, first, second] = std::array::from_fn(|_| size());
    let initial_accumulator_value = first;
    let sgd = Sgd { lr, weight_decay, ..Sgd::default() };
    let adam = Adam { lr, weight_decay, eps, ..Adam::default() };
    [
        sgd.into(),
        Sgd { momentum: first, dampening: second, ..sgd }.into(),
        Sgd { momentum: first.max(0.9), nesterov: true, ..sgd }.into(),
        Adagrad { lr, weight_decay, eps, initial_accumulator_value, ..Adagrad::default() }.into(),
        RowwiseAdagrad { lr, weight_decay, eps, lr_decay: second, ..Default::default() }.into(),
        adam.into(),
        Adam { beta1: 0.0, beta2: 0.0, amsgrad: true, maximize: true, ..adam }.into(),
        AdamW { lr, weight_decay, eps, ..AdamW::default() }.into(),
        Ftrl { lr, l1: weight_decay, l2: second, beta: eps, initial_accumulator_value }.into(),
    ]
}

fn table(optimizer: impl Into<Optimizer>, dtype: Dtype) -> (Table, Rows) {
    let mut settings = SparseSettings::new(DIM as u32)
        .with_init(Constant { value: 0.0 })
        .with_optimizer(optimizer)
        .with_dtype(dtype);
    settings.track_scores = true;
    let table = Table::new("t", &settings).unwrap();
    (table, Rows::new(&table, 1, &Budget::new(usize::MAX)))
}

fn batch(values: &[f32]) -> Batch<'_> {
    Batch { ids: &[1], values, tallies: &[[1.0, 3e38]], micros: 0 }
}

fn weights(table: &Table, rows: &Rows) -> [f32; DIM] {
    let mut weights = [0.0; DIM];
    rows.read(table, &[1], Absent::Zeros, &mut weights);
    weights
}

#[test]
fn any_finite_writes_leave_finite_rows() {
    let mut draws = (0..).map(mix);
    let mut size = || SIZES[draws.next().unwrap() as usize % SIZES.len()];
    for _ in 0..100 {
        for optimizer in optimizers(|| size().into()) {
            for dtype in [Dtype::Float32, Dtype::Float16, Dtype::Bfloat16] {
                let (table, mut rows) = table(optimizer, dtype);
                for turn in 0..12 {
                    let values: [f32; DIM] = std::array::from_fn(|_| size() - size());
                    match turn % 4 {
                        0 => rows.push_mean(&table, None, &[batch(&values); 3], 2),
                        1 => drop(rows.write(&table, Change::Add, batch(&values))),
                        _ => drop(rows.write(&table, Change::Push(None), batch(&values))),
                    }
                    let mut row = RecordBuffer::default();
                    rows.export(&table, &[1], &mut row);
                    let state = &row.words[table.state_words()];
                    let numbers = [&weights(&table, &rows), state, &row.scores[0]].concat();
                    assert!(numbers.iter().all(|it| it.is_finite()), "{optimizer:?}: {numbers:?}");
                }
            }
        }
    }
}

#[test]
fn a_weight_saturates_with_its_sign_and_comes_back() {
    let (table, mut rows) = table(Sgd { lr: 1.0, ..Sgd::default() }, Dtype::Float32);
    for (gradient, expected) in [(3e38, -3e38), (3e38, f32::MIN), (f32::MIN, 0.0)] {
        rows.write(&table, Change::Push(None), batch(&[gradient; DIM]));
        assert_eq!(weights(&table, &rows), [expected; DIM]);
    }
}

#[test]
fn an_adaptive_step_stays_as_long_as_its_rate() {
    let adaptive: [Optimizer; 4] = [
        Adagrad { lr: 1.0, ..Adagrad::default() }.into(),
        RowwiseAdagrad { lr: 1.0, ..RowwiseAdagrad::default() }.into(),
        Adam { lr: 1.0, ..Adam::default() }.into(),
        Ftrl { lr: 1.0, ..Ftrl::default() }.into(),
    ];
    for optimizer in adaptive {
        let (table, mut rows) = table(optimizer, Dtype::Float32);
        rows.write(&table, Change::Push(None), batch(&[3e38; DIM]));
        assert!((weights(&table, &rows)[0] + 1.0).abs() < 1e-3, "{optimizer:?}");
    }
}

#[test]
fn a_mean_is_right_when_its_sum_overflows() {
    let (table, mut rows) = table(Sgd { lr: 1.0, ..Sgd::default() }, Dtype::Float32);
    let large = batch(&[3e38; DIM]);
    let opposite = batch(&[-3e38; DIM]);
    rows.push_mean(&table, None, &[large, large, opposite, opposite], 4);
    assert_eq!(weights(&table, &rows), [0.0; DIM]);
    rows.push_mean(&table, None, &[large, large], 2);
    assert_eq!(weights(&table, &rows), [-3e38; DIM]);
}
