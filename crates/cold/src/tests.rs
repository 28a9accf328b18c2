use std::os::unix::fs::FileExt;

use super::*;

fn row(layout: Layout, id: i64) -> Vec<f32> {
    (0..layout.width).map(|at| id as f32 + at as f32 / 8.0).collect()
}

fn written(file: &ColdFile, layout: Layout, counts: &[usize]) -> Misses {
    let extent = file.allocate();
    let mut misses = Misses::new(layout);
    for &count in counts {
        let mut run = Run::new(layout, extent.clone(), count);
        for record in run.first..run.first + count {
            let id = -(record as i64);
            run.push(id, &row(layout, id));
            misses.list.push(Miss { id, at: 0, extent: extent.clone(), record });
        }
        file.write([&run]).unwrap();
    }
    misses
}

#[test]
fn rows_of_any_width_come_back_however_they_are_picked() {
    let folder = tempfile::tempdir().unwrap();
    let file = ColdFile::open(folder.path().join("cold"), 1).unwrap();
    for step in [1, 3, 97] {
        let shapes: [(usize, &[usize]); 4] =
            [(1, &[1, 60_000, 5]), (128, &[700, 1, 900]), (1021, &[1, 1, 200]), (196_610, &[1])];
        let mut all =
            shapes.map(|(width, counts)| written(&file, Layout { width, seed: 9 }, counts));
        for misses in &mut all {
            misses.list =
                std::mem::take(&mut misses.list).into_iter().rev().step_by(step).collect();
        }
        assert!(file.read(&mut all.each_mut()).is_empty());
        for misses in &all {
            assert!(misses.rows().all(|(miss, words)| words == row(misses.layout, miss.id)));
        }
    }
}

#[test]
fn a_flipped_bit_another_id_and_a_short_file_are_damage() {
    let folder = tempfile::tempdir().unwrap();
    let file = ColdFile::open(folder.path().join("cold"), 1).unwrap();
    let layout = Layout { width: 5, seed: 1 };
    let mut misses = written(&file, layout, &[10]);
    let raw = std::fs::File::options().write(true).open(file.path()).unwrap();
    raw.write_all_at(&[0x55], (EXTENT_BYTES + 3 * layout.record_bytes() + 20) as u64).unwrap();
    misses.list[7].id = 12;
    let positions = |damage: Vec<Damage>| Vec::from_iter(damage.iter().map(|it| it.position));
    assert_eq!(positions(file.read(&mut [&mut misses])), [3, 7]);
    raw.set_len(EXTENT_BYTES as u64).unwrap();
    assert_eq!(file.read(&mut [&mut misses]).len(), 10);
}

#[test]
fn an_extent_is_used_again_only_once_no_log_can_name_it() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("cold");
    let layout = Layout { width: 5, seed: 1 };
    let before = ColdFile::open(path.clone(), 1).unwrap();
    let kept = [(); 2].map(|()| written(&before, layout, &[1]));
    assert_eq!(kept[1].list[0].extent.number(), 2);

    let file = ColdFile::open(path, 1).unwrap();
    let spilled = file.allocate();
    assert_eq!((spilled.number(), file.claim(3).is_none()), (3, true));
    drop(file.claim(2).unwrap());
    file.end_claims();
    let mut taken = vec![file.allocate(), file.allocate()];
    file.release(file.retired_count(), 100, 99);
    taken.push(file.allocate());
    file.release(0, 200, 100);
    taken.push(file.allocate());
    assert_eq!(Vec::from_iter(taken.iter().map(|it| it.number())), [1, 4, 5, 2]);
}
