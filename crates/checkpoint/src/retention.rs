//! Which checkpoints `keep` spares. It does no I/O.
//!
//! The newest few stay, and for each table that was not dropped, the newest that can restore it. A
//! table that was made anew under an old name, as after a restart, is another table. So that runs
//! from scratch do not pile up, an old one gives way once two later ones have caught up with it.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use crate::{Manifest, OriginId, Result, TableEntry};

/// One successor may be an accident: a dense table, say, has all its rows from the start.
const SUCCESSORS: usize = 2;
/// How much younger than a table its successor may be, since runs differ in length.
const AGE_SLACK_MICROS: u64 = 60 * 60 * 1_000_000;

type CanRestore<'a> = dyn FnMut(&Manifest) -> Result<bool> + 'a;

pub(crate) struct Retention<'a> {
    manifests: &'a BTreeMap<u64, Manifest>,
    kept: BTreeSet<u64>,
    /// The checkpoints that stay only for a table's sake, each with that table's name.
    pub(crate) spared: BTreeMap<u64, String>,
}

/// One table, across checkpoints.
struct History<'a> {
    /// As it was last saved.
    entry: &'a TableEntry,
    /// The checkpoints that hold it, newest first.
    holders: Vec<&'a Manifest>,
}

impl<'a> Retention<'a> {
    /// `pinned` checkpoints stay in any case. `can_restore` is costly, and is asked only about a
    /// checkpoint that is to stand in for one that goes.
    pub(crate) fn decide(
        manifests: &'a BTreeMap<u64, Manifest>,
        keep: u64,
        pinned: &[u64],
        can_restore: &mut CanRestore<'_>,
    ) -> Result<Self> {
        let mut retention = Self { manifests, kept: BTreeSet::new(), spared: BTreeMap::new() };
        for &number in manifests.keys().rev().take(keep as usize).chain(pinned) {
            retention.keep_chain(number);
        }
        let histories = histories(manifests);
        // The first pass finds what stays even if all is sound, so that the second asks about less.
        retention.protect(&histories, &mut |_| Ok(true))?;
        retention.protect(&histories, can_restore)?;
        Ok(retention)
    }

    pub(crate) fn keeps(&self, number: u64) -> bool {
        self.kept.contains(&number)
    }

    fn keeps_all(&self, manifests: &[&Manifest]) -> bool {
        manifests.iter().all(|manifest| self.keeps(manifest.stamp.number))
    }

    fn keep_chain(&mut self, mut number: u64) {
        while self.kept.insert(number)
            && let Some(parent) = self.manifests.get(&number).and_then(|child| child.parent)
        {
            number = parent.number;
        }
    }

    fn protect(
        &mut self,
        histories: &[History<'_>],
        can_restore: &mut CanRestore<'_>,
    ) -> Result<()> {
        let mut protected = HashMap::<&str, Vec<&History<'_>>>::new();
        for history in histories {
            let namesakes = protected.entry(stable_name(&history.entry.name)).or_default();
            if !self.keeps_all(&history.holders) && history.has_given_way(namesakes, can_restore)? {
                continue;
            }
            namesakes.push(history);
            // A damaged holder stays too, since the damage may be in another table.
            for (position, holder) in history.holders.iter().enumerate() {
                let number = holder.stamp.number;
                if !self.keeps(number) {
                    self.spared.insert(number, history.entry.name.clone());
                    self.keep_chain(number);
                }
                if self.keeps_all(&history.holders[position + 1..]) || can_restore(holder)? {
                    break;
                }
            }
        }
        Ok(())
    }
}

impl History<'_> {
    /// From its making to its last save.
    fn age(&self) -> u64 {
        self.holders[0].created.saturating_sub(self.entry.origin().created)
    }

    fn has_given_way(&self, namesakes: &[&Self], can_restore: &mut CanRestore<'_>) -> Result<bool> {
        // A table that was made before this one's last save is another saver's, not its successor.
        let has_caught_up = |other: &&&Self| {
            other.entry.origin().created > self.holders[0].created
                && other.entry.data.count >= self.entry.data.count
                && other.age().saturating_add(AGE_SLACK_MICROS) >= self.age()
        };
        let mut successors = 0;
        for successor in namesakes.iter().filter(has_caught_up) {
            successors += usize::from(can_restore(successor.holders[0])?);
            if successors == SUCCESSORS {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// Of the tables that were not dropped, the most recently saved first.
fn histories(manifests: &BTreeMap<u64, Manifest>) -> Vec<History<'_>> {
    let latest = manifests.values().next_back();
    let dropped: HashSet<_> = latest.iter().flat_map(|latest| &latest.dropped).collect();
    let mut positions = HashMap::<(&str, OriginId), usize>::new();
    let mut histories = Vec::new();
    for manifest in manifests.values().rev() {
        for entry in manifest.tables.iter().filter(|entry| !dropped.contains(&entry.origin().id)) {
            let key = (stable_name(&entry.name), entry.origin().id);
            let position = *positions.entry(key).or_insert(histories.len());
            if position == histories.len() {
                histories.push(History { entry, holders: Vec::new() });
            }
            histories[position].holders.push(manifest);
        }
    }
    histories
}

/// `shardwell.torch` calls a table that has no name `~<12 random digits>/<its module's path>`. The
/// digits differ from run to run.
fn stable_name(name: &str) -> &str {
    match name.split_at_checked(13) {
        Some((start, path)) if start.starts_with('~') && path.starts_with('/') => path,
        _ => name,
    }
}

#[cfg(test)]
mod tests {
    use shardwell_wire::table::settings::SparseSettings;

    use super::*;
    use crate::{Origin, Share, Stamp};

    const MINUTE: u64 = 60_000_000;
    const DAY: u64 = 24 * 60;

    /// A table's name, the minute of its making, and its rows.
    type Table = (&'static str, u64, u64);

    /// Full checkpoints, each with the minute of its saving.
    fn series(saves: &[(u64, &[Table])]) -> BTreeMap<u64, Manifest> {
        let entry = |&(name, made, count): &Table| {
            let origin = Origin { id: OriginId(made), created: made * MINUTE };
            let data = Share { count, ..Share::default() };
            TableEntry::new(name.into(), origin, SparseSettings::new(1), 0, data)
        };
        let manifest = |(number, &(saved, tables)): (u64, &(u64, &[Table]))| {
            let manifest = Manifest {
                stamp: Stamp { number, id: number },
                parent: None,
                created: saved * MINUTE,
                exact: false,
                steps: Vec::new(),
                extra: None,
                tables: tables.iter().map(entry).collect(),
                dropped: Vec::new(),
            };
            (number, manifest)
        };
        (1..).zip(saves).map(manifest).collect()
    }

    /// What stays with `keep=1`, and what had to be read for that.
    fn decide(manifests: &BTreeMap<u64, Manifest>, damaged: &[u64]) -> (Vec<u64>, Vec<u64>) {
        let mut read = BTreeSet::new();
        let mut can_restore = |manifest: &Manifest| {
            read.insert(manifest.stamp.number);
            Ok(!damaged.contains(&manifest.stamp.number))
        };
        let retention = Retention::decide(manifests, 1, &[], &mut can_restore).unwrap();
        (retention.kept.into_iter().collect(), read.into_iter().collect())
    }

    #[test]
    fn a_table_gives_way_only_to_two_sound_successors_that_have_caught_up() {
        let runs = |first_saved, rows| {
            let second = first_saved + 1;
            let third = first_saved + 3;
            series(&[
                (first_saved, &[("~000000000001/t", 1, 100)]),
                (second + 1, &[("~000000000002/t", second, rows)]),
                (third + 1, &[("~000000000003/t", third, rows)]),
            ])
        };
        assert_eq!(decide(&runs(2, 100), &[]).0, [2, 3]);
        assert_eq!(decide(&runs(2, 100), &[2]).0, [1, 2, 3]);
        assert_eq!(decide(&runs(2, 99), &[]).0, [1, 2, 3]);
        assert_eq!(decide(&runs(DAY, 100), &[]).0, [1, 2, 3]);
    }

    #[test]
    fn tables_that_live_side_by_side_do_not_succeed_one_another() {
        let savers = series(&[(4, &[("t", 1, 5)]), (5, &[("t", 2, 5)]), (6, &[("t", 3, 5)])]);
        assert_eq!(decide(&savers, &[]).0, [1, 2, 3]);
    }

    #[test]
    fn only_what_stands_in_for_a_deleted_checkpoint_is_read() {
        let both: &[Table] = &[("a", 1, 5), ("b", 2, 5)];
        let saves = [(3, both), (4, both), (5, &both[..1])];
        assert_eq!(decide(&series(&saves), &[]), (vec![2, 3], vec![2, 3]));
        assert_eq!(decide(&series(&saves), &[2]).0, [1, 2, 3]);
        assert_eq!(decide(&series(&saves[1..]), &[]), (vec![1, 2], vec![]));
    }
}
