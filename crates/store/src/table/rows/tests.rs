//! A small request takes few steps, however large its table is.

use std::ops::Range;

use shardwell_memory::{Budget, Buffer};
use shardwell_model::{SLOTS, SlotSet, slot_of};
use shardwell_wire::table::settings::SparseSettings;

use super::{Absent, Batch, Change, RowImages, Rows, evict};
use crate::table::Table;
use crate::work;

const ROWS: i64 = 100_000;
const DIM: usize = 8;

fn timed_table() -> Table {
    let mut settings = SparseSettings::new(DIM as u32);
    settings.ttl = Some(1.0);
    Table::new("t", &settings).unwrap()
}

/// Each row holds its id, and is written at that time.
fn assign(rows: &mut Rows, table: &Table, ids: Range<i64>) {
    for id in ids {
        let batch =
            Batch { ids: &[id], values: &[id as f32; DIM], tallies: &[], micros: id as u64 };
        assert!(rows.write(table, Change::Assign, batch).is_empty());
    }
}

fn filled(table: &Table) -> Rows {
    let mut rows = Rows::new(table, 1, &Budget::new(usize::MAX));
    assign(&mut rows, table, 0..ROWS);
    rows
}

fn assert_holds(rows: &Rows, table: &Table, ids: Range<i64>) {
    let ids: Vec<_> = ids.collect();
    let mut weights = vec![0.0; ids.len() * DIM];
    assert_eq!(rows.read(table, &ids, Absent::Zeros, &mut weights), None);
    assert!(weights.chunks(DIM).zip(&ids).all(|(row, &id)| row == [id as f32; DIM]));
    assert_eq!(rows.count(), ids.len());
}

#[test]
fn small_removals_share_the_packing() {
    let table = timed_table();
    let ways: [fn(&mut Rows, i64); 3] = [
        |rows, end| rows.remove(&Vec::from_iter(end - 20..end)),
        |rows, end| drop(rows.expire(end as u64, usize::MAX, &SlotSet::all())),
        |rows, end| drop(evict(&mut [rows], &SlotSet::all(), (ROWS - end) as usize)),
    ];
    for remove_up_to in ways {
        let mut rows = filled(&table);
        let bytes = rows.bytes();
        for end in (20..=30_000).step_by(20) {
            assert!(work::of(|| remove_up_to(&mut rows, end)) <= 20 * 40);
        }
        assert!(rows.arena.end() <= 75_000 && rows.bytes() < bytes);
        assert_holds(&rows, &table, 30_000..ROWS);
    }
}

#[test]
fn rows_that_are_written_during_packing_survive_it() {
    let table = timed_table();
    let mut rows = filled(&table);
    let mut end = ROWS;
    for start in (0..60_000).step_by(20) {
        rows.expire(start as u64 + 20, usize::MAX, &SlotSet::all());
        assign(&mut rows, &table, end..end + 5);
        end += 5;
    }
    assert_holds(&rows, &table, 60_000..end);
    assert!(3 * rows.arena.end() < 5 * rows.count());
}

#[test]
fn eviction_does_not_pass_over_a_backups_rows() {
    let table = timed_table();
    let mut rows = filled(&table);
    let led = SlotSet::range(0..SLOTS / 2);
    let mut oldest = (0..ROWS).filter(|&id| led.contains(slot_of(id)));
    // The other slots' rows stay, and soon are all older than those that can go.
    for _ in 0..1000 {
        let most = rows.count_in(&led) - 20;
        let expected = Vec::from_iter(oldest.by_ref().take(20));
        let steps = work::of(|| assert_eq!(evict(&mut [&mut rows], &led, most), [expected]));
        assert!(steps <= 20 * 40);
    }
}

#[test]
fn a_copy_is_sorted_one_slot_at_a_time() {
    let table = timed_table();
    let all = SlotSet::all();
    let primary = filled(&table);
    let (mut ids, _) = primary.scan(0, usize::MAX);
    ids.sort_by_key(|&id| slot_of(id));
    let images = RowImages::new(&table, ids.len());
    let mut bytes = Buffer::dirty(images.bytes()).unwrap();
    primary.pack_images(images, &ids, &mut bytes);

    let mut copy = Rows::new(&table, 2, &Budget::new(usize::MAX));
    copy.unpack_images(&table, images, &bytes, &all, u64::MAX).unwrap();
    for _ in 0..SLOTS {
        assert!(work::of(|| assert!(copy.sort_next_slot(&all))) < 2 * ROWS as usize / SLOTS);
    }
    assert!(!copy.sort_next_slot(&all));
    assert_eq!(evict(&mut [&mut copy], &all, ROWS as usize - 500), [Vec::from_iter(0..500)]);
}

#[test]
fn a_scan_skips_what_removals_have_emptied() {
    let mut rows = filled(&timed_table());
    rows.remove(&Vec::from_iter(1..ROWS));
    assert!(work::of(|| assert_eq!(rows.scan(0, 10), (vec![0], None))) <= 256);
}

#[test]
fn the_budget_counts_all_that_a_table_reports() {
    let budget = Budget::new(usize::MAX);
    let plain = Table::new("t", &SparseSettings::new(DIM as u32)).unwrap();
    let mut rows = Rows::new(&plain, 1, &budget);
    assign(&mut rows, &plain, 0..ROWS);
    rows.remove(&[ROWS - 1]);

    let mut limited = timed_table();
    limited.settings.track_scores = true;
    let predicted = budget.used() + rows.bytes_for_times() + rows.bytes_for_scores();
    rows.configure(&limited, 0).unwrap();
    assert!(budget.used().abs_diff(predicted) < 32 << 10);
    assert!(budget.used().abs_diff(rows.bytes()) < 4 << 10);
    assert_eq!(rows.bytes_for_times() + rows.bytes_for_scores(), 0);
}
