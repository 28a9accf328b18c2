//! Rows that keep going to the disk and back are, in every way, like rows that never do.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use shardwell_cold::{ColdFile, Misses, Run};
use shardwell_memory::Budget;
use shardwell_model::{SlotSet, mix};
use shardwell_store::{
    Absent, Batch, Change, POSITIONS, Pass, Pins, RecordBuffer, Rows, Table, Tier, evict,
    fill_digests, fill_weights,
};
use shardwell_wire::table::settings::{Adam, Dtype, SparseSettings};

const SEED: u64 = 77;

struct Pair {
    table: Table,
    plain: Rows,
    tiered: Rows,
    tier: Arc<Tier>,
    file: ColdFile,
    turn: u64,
}

impl Pair {
    fn new(settings: &SparseSettings, folder: &std::path::Path) -> Self {
        let table = Table::new("t", settings).unwrap();
        let [plain, mut tiered] =
            [(); 2].map(|()| Rows::new(&table, SEED, &Budget::new(usize::MAX)));
        let tier = Arc::default();
        tiered.set_tier(&tier, true);
        Self {
            table,
            plain,
            tiered,
            tier,
            file: ColdFile::open(folder.join("cold"), 1).unwrap(),
            turn: 0,
        }
    }

    fn draw(&mut self, bound: u64) -> u64 {
        self.turn += 1;
        mix(self.turn) % bound
    }

    fn ids(&mut self) -> Vec<i64> {
        let mut ids = Vec::from_iter((0..self.draw(900)).map(|_| self.draw(4000) as i64 - 2000));
        ids.sort_unstable();
        ids.dedup();
        ids
    }

    fn read(&self, mut misses: Misses) -> Misses {
        assert!(self.file.read(&mut [&mut misses]).is_empty());
        misses
    }

    fn push(&mut self) {
        let ids = &self.ids();
        let values =
            &Vec::from_iter((0..ids.len() * self.table.dim()).map(|_| self.draw(99) as f32));
        let tallies = &vec![[1.0, self.draw(2) as f32]; ids.len()];
        let lack = self.tiered.pin(ids, 1).unwrap();
        let misses = self.read(lack.misses);
        self.tiered.install(&misses, 1).unwrap();
        let batch = Batch { ids, values, tallies, micros: self.turn };
        for rows in [&mut self.plain, &mut self.tiered] {
            assert!(rows.write(&self.table, Change::Push(None), batch).is_empty());
        }
    }

    /// Anything but another spill may happen while the runs are being written.
    fn spill(&mut self) {
        let newest = self.tier.generation.fetch_add(1, Relaxed) + 1;
        let most_bytes = 1 << (8 + self.draw(12));
        let pass = Pass {
            pins: Pins { oldest: newest, newest },
            uses: 1 + self.draw(3) as u8,
            most_bytes,
        };
        let mut runs = Vec::<Run>::new();
        let mut next = Some(0);
        while let Some(from) = next.filter(|_| runs.len() < 3) {
            let more;
            (more, next) = self.tiered.begin_spill(&self.file, from, pass).unwrap();
            runs.extend(more);
        }
        self.file.write(&runs).unwrap();
        self.change();
        runs.iter().for_each(|run| _ = self.tiered.end_spill(run).unwrap());
        while self.tiered.pack_spilled() {}
    }

    fn collect(&mut self) {
        let Some((_, extent)) = self.tiered.sparse_extents(2.0).next() else { return };
        let records = self.file.read_extent(&extent).unwrap();
        let runs = self.tiered.begin_move(&self.file, &extent, &records);
        self.file.write(&runs).unwrap();
        self.change();
        runs.iter().for_each(|run| self.tiered.end_move(run).unwrap());
        assert!(self.tiered.sparse_extents(2.0).all(|(_, other)| !Arc::ptr_eq(&other, &extent)));
    }

    fn change(&mut self) {
        let (kind, ids, all) = (self.draw(60), self.ids(), SlotSet::all());
        if kind > 12 {
            return self.push();
        }
        let before = self.turn.saturating_sub(60_000);
        let [plain, tiered] = [&mut self.plain, &mut self.tiered].map(|rows| {
            let mut gone = Vec::new();
            match kind {
                0 => rows.clear_slots(&SlotSet::range(ids.len()..1024)),
                1..5 => rows.remove(&ids),
                5..7 if self.table.settings.track_scores => _ = rows.shrink(&all, 0.9, 0.15),
                7..10 => gone = rows.expire(before, 200, &all),
                _ if self.table.is_timed() => gone = evict(&mut [rows], &all, 2500).remove(0),
                _ => {}
            }
            gone
        });
        assert_eq!(plain, tiered);
    }

    /// All that a save, a scan, a pull or a comparison sees of some rows.
    fn seen(&self, rows: &Rows, page: usize) -> impl PartialEq + use<> {
        let (mut ids, mut next) = (Vec::new(), Some(0));
        while let Some(from) = next {
            let more;
            (more, next) = rows.scan(from, page);
            assert!(more.len() <= page);
            ids.extend(more);
        }
        ids.sort_unstable();
        assert_eq!(ids.len(), rows.count());
        let mut records = RecordBuffer::default();
        let misses = self.read(rows.begin_export(&self.table, &ids, &mut records));
        records.fill(&misses);
        let words = records
            .words
            .chunks(self.table.width())
            .map(|row| bytemuck::cast_slice::<_, u32>(row).to_vec());
        let image = |(at, words)| {
            (
                records.ids[at],
                (words, records.micros.get(at).copied(), records.scores.get(at).copied()),
            )
        };
        let images = BTreeMap::from_iter(words.enumerate().map(image));

        let asked = Vec::from_iter(-2100..2100);
        let (mut weights, mut found) =
            (vec![0.0; asked.len() * self.table.dim()], vec![9; asked.len()]);
        let (misses, _) = rows.begin_read(&self.table, &asked, Absent::Initial, &mut weights);
        fill_weights(&self.table, &self.read(misses), &mut weights);
        assert_eq!(
            rows.begin_read(
                &self.table,
                &ids,
                Absent::Zeros,
                &mut vec![0.0; ids.len() * self.table.dim()]
            )
            .1,
            None
        );
        rows.contains(&asked, &mut found);
        let (mut digests, misses) =
            rows.begin_digests(&self.table, 12345..POSITIONS / 3, &SlotSet::range(9..900));
        fill_digests(&self.read(misses), &mut digests);
        digests.sort_unstable();
        (ids, images, weights, found, digests, rows.waiting())
    }
}

fn listed(rows: &mut Rows, checkpoint: u64) -> Vec<i64> {
    let cut = rows.begin_epoch(checkpoint, checkpoint.checked_sub(1));
    let (mut ids, mut next) = (Vec::new(), Some(0));
    while let Some(from) = next {
        next = rows.list(&cut, from, |id| ids.push(id));
    }
    ids.sort_unstable();
    ids
}

#[test]
fn cold_rows_are_like_hot_ones() {
    let plain = SparseSettings::new(3).with_optimizer(Adam::default());
    let mut rich = plain;
    (rich.max_rows, rich.track_scores, rich.admit_after) = (Some(2500), true, 2);
    rich.set_dtype(Dtype::Bfloat16);
    for settings in [plain, rich] {
        let folder = tempfile::tempdir().unwrap();
        let mut pair = Pair::new(&settings, folder.path());
        let mut most_cold = 0;
        for round in 0..12 {
            for _ in 0..20 {
                match pair.draw(8) {
                    0 => pair.collect(),
                    1..5 => pair.spill(),
                    _ => pair.change(),
                }
                most_cold = most_cold.max(pair.tiered.cold_count());
            }
            let page = 50 + pair.draw(2000) as usize;
            assert!(pair.seen(&pair.plain, page) == pair.seen(&pair.tiered, page), "round {round}");
            assert_eq!(listed(&mut pair.plain, round), listed(&mut pair.tiered, round));
        }
        assert!(most_cold > 500, "only {most_cold} rows were ever cold");

        // The log's places and images make the same rows again.
        let reopened = ColdFile::open(pair.file.path().into(), 1).unwrap();
        let mut again = Rows::new(&pair.table, SEED, &Budget::new(usize::MAX));
        for stretch in [0..POSITIONS / 7, POSITIONS / 7..POSITIONS] {
            let (places, bytes) = pair.tiered.pack_places(stretch, &SlotSet::all());
            again.unpack_places(&reopened, places, &bytes, &SlotSet::all(), u64::MAX).unwrap();
        }
        assert_eq!(again.count(), pair.tiered.cold_count());
        let ids = again.cold_ids(usize::MAX);
        let [left, right] = [&again, &pair.tiered].map(|rows| {
            let mut out = RecordBuffer::default();
            let misses = pair.read(rows.begin_export(&pair.table, &ids, &mut out));
            out.fill(&misses);
            format!("{out:?}")
        });
        assert_eq!(left, right);

        pair.tiered.clear();
        assert_eq!(pair.file.space().held, 0);
    }
}

#[test]
fn a_pass_meets_each_row_once_while_rows_come_and_go_from_the_disk() {
    let folder = tempfile::tempdir().unwrap();
    let mut pair =
        Pair::new(&SparseSettings::new(1).with_optimizer(Adam::default()), folder.path());
    let all = &Vec::from_iter(-2000..90_000);
    let batch = Batch { ids: all, values: &vec![1.0; all.len()], ..Batch::default() };
    pair.tiered.write(&pair.table, Change::Add, batch);
    let (mut met, mut next, mut hand) = (Vec::new(), Some(0), 0);
    while let Some(from) = next {
        for _ in 0..2 {
            let newest = pair.tier.generation.fetch_add(1, Relaxed) + 1;
            let pass = Pass { pins: Pins { oldest: newest, newest }, uses: 9, most_bytes: 1 << 20 };
            let (runs, onward) = pair.tiered.begin_spill(&pair.file, hand, pass).unwrap();
            hand = onward.unwrap_or(0);
            pair.file.write(&runs).unwrap();
            runs.iter().for_each(|run| _ = pair.tiered.end_spill(run).unwrap());
            while pair.tiered.pack_spilled() {}
        }
        pair.push();
        next = pair.tiered.visit(from, |id| met.push(id));
    }
    met.sort_unstable();
    assert!(met == *all && pair.tiered.cold_count() > 80_000);
}
