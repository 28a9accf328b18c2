//! What happens once every rank that counts is waiting: a step, a barrier, a save, or a deadlock.

use std::collections::HashMap;
use std::time::Duration;

use shardwell_model::{Error, ErrorKind, SlotSet};
use shardwell_wire::messages::act::Op;
use shardwell_wire::messages::verdict::Kind;
use shardwell_wire::messages::{Decision, TxnId, Verdict};

use super::Effect;
use super::state::{Commit, Job, Pending, Wait};

fn same_meeting(left: &Op, right: &Op) -> bool {
    match (left, right) {
        (Op::Step(_), Op::Step(_)) | (Op::Largest(_), Op::Largest(_)) => true,
        (Op::Barrier(_) | Op::Save(_) | Op::Restore(_), _) => left == right,
        _ => false,
    }
}

impl Job {
    pub(super) fn meet(&mut self, now: Duration) {
        if self.blocked < self.needed || self.commit.is_some() || self.leader.is_some() {
            return;
        }
        if self.needed == 0 {
            return self.meet_finished(now);
        }
        let ranks: Vec<_> = (0..self.ranks.len()).filter(|&rank| self.counts(rank)).collect();
        let first = self.waits_for(ranks[0]).cloned();
        let agreed = |op: &Op| {
            ranks.iter().all(|&rank| self.waits_for(rank).is_some_and(|it| same_meeting(it, op)))
        };
        match first.filter(agreed) {
            Some(Op::Step(_)) => self.step(&ranks, now),
            Some(Op::Largest(_)) => {
                let number = |&rank: &usize| match self.waits_for(rank) {
                    Some(&Op::Largest(number)) => number,
                    _ => unreachable!("all agree"),
                };
                // Unlike `max`, this keeps a NaN.
                let larger = |most: f64, it: f64| if it > most || it.is_nan() { it } else { most };
                let verdict = Verdict {
                    largest: ranks.iter().map(number).fold(f64::NEG_INFINITY, larger),
                    ..Verdict::default()
                };
                ranks.iter().for_each(|&rank| self.reply(rank, Ok((verdict.clone(), None)), now));
            }
            Some(Op::Barrier(_)) => {
                ranks.iter().for_each(|&rank| self.answer(rank, Kind::Done, now))
            }
            Some(op @ Op::Restore(_)) => self.meet_to_restore(&ranks, op, now),
            Some(op) => self.appoint(ranks[0], op, now),
            None => self.untangle(&ranks, now),
        }
    }

    /// Everybody waits, and not for the same thing.
    fn untangle(&mut self, ranks: &[usize], now: Duration) {
        // A restarted script begins with a barrier that the others passed long ago.
        let repeats = |&&rank: &&usize| {
            self.is_catching_up(rank) && matches!(self.waits_for(rank), Some(Op::Barrier(_)))
        };
        if let Some(&rank) = ranks.iter().find(repeats) {
            return self.answer(rank, Kind::Done, now);
        }
        let mut places: Vec<(usize, String)> = Vec::new();
        for &rank in ranks {
            let place = match self.waits_for(rank) {
                Some(Op::Step(_) | Op::Check(_)) => "in a step".into(),
                Some(Op::Barrier(_)) => "in a barrier".into(),
                Some(Op::Largest(_)) => "in clip_grad_norm_".into(),
                Some(Op::Save(url)) => format!("to save to {url:?}"),
                Some(Op::Restore(url)) => format!("to restore from {url:?}"),
                Some(Op::Fetch(fetch)) => {
                    format!("to fetch {:?} from rank {}", fetch.name, fetch.rank)
                }
                _ => "for its value to be fetched".into(),
            };
            if places.len() < 4 && places.iter().all(|(_, known)| *known != place) {
                places.push((rank, place));
            }
        }
        let places: Vec<_> =
            places.iter().map(|(rank, place)| format!("rank {rank} waits {place}")).collect();
        let is_stepping = |&rank: &usize| {
            matches!(self.waits_for(rank), Some(Op::Step(_) | Op::Check(_) | Op::Largest(_)))
        };
        let remedy = match ranks.iter().any(is_stepping) {
            true => "; if a rank has fewer batches, let it take empty steps, or finish",
            false => "",
        };
        let places = places.join(", while ");
        let error = self.invalid(format_args!("no rank can go on: {places}{remedy}"));
        ranks.iter().for_each(|&rank| self.reply(rank, Err(error.clone()), now));
    }

    fn step(&mut self, ranks: &[usize], now: Duration) {
        let mut txns = Vec::new();
        let mut slots = SlotSet::default();
        let mut skip = false;
        let mut rates = HashMap::new();
        let mut clash = None;
        for &rank in ranks {
            let Some(Pending { caller, wait: Wait::For(Op::Step(step)) }) =
                &self.ranks[rank].pending
            else {
                unreachable!("all agree")
            };
            txns.extend(
                (!step.slots.is_empty()).then_some(TxnId { caller: *caller, number: step.txn }),
            );
            slots = slots.union(&SlotSet::from_bytes(&step.slots));
            skip |= step.skip;
            for rate in &step.rates {
                let (first, lr) = *rates.entry(&rate.table).or_insert((rank, rate.lr()));
                if lr != rate.lr() && clash.is_none() {
                    let table = &rate.table;
                    let other = rate.lr();
                    clash = Some(self.invalid(format_args!("table {table:?} has the rate {lr} on rank {first} and {other} on rank {rank}, so the step was discarded")));
                }
            }
        }
        if skip || clash.is_some() {
            let reply = clash.map_or(Ok((Verdict::of(Kind::Skipped), None)), Err);
            return ranks.iter().for_each(|&rank| self.reply(rank, reply.clone(), now));
        }
        self.steps += 1;
        for &rank in ranks {
            self.ranks[rank].pending.iter_mut().for_each(|pending| pending.wait = Wait::Applying);
        }
        if slots.is_empty() {
            return self.end_step(Ok(()), now);
        }
        self.commits += 1;
        let apply = Decision {
            txns,
            ranks: ranks.len() as u32,
            slots: slots.to_bytes(),
            ..Decision::default()
        };
        self.commit = Some(Commit { number: self.commits, apply: apply.clone() });
        self.effects.push(Effect::Decision { job: self.id, apply, commit: Some(self.commits) });
    }

    pub(super) fn applied(&mut self, number: u64, result: Result<(), Error>, now: Duration) {
        if self.commit.take_if(|commit| commit.number == number).is_some() {
            let doubt = |why| {
                let why =
                    format!("{why}; the step is committed, but may not have been applied there");
                Error::new(ErrorKind::OutcomeUnknown, why)
            };
            self.end_step(result.map_err(doubt), now);
            self.meet(now);
        }
    }

    fn end_step(&mut self, result: Result<(), Error>, now: Duration) {
        for rank in 0..self.ranks.len() {
            if matches!(self.ranks[rank].pending, Some(Pending { wait: Wait::Applying, .. })) {
                self.reply(rank, result.clone().map(|()| (Verdict::default(), None)), now);
            }
        }
    }
}
