//! Takes each act once, and starts what it asks for.

use std::time::Duration;

use shardwell_model::Error;
use shardwell_wire::messages::act::Op;
use shardwell_wire::messages::job_usage::Standing;
use shardwell_wire::messages::verdict::Kind;
use shardwell_wire::messages::{Act, JobMode, Verdict};

use super::Reply;
use super::state::{Job, Pending, Wait};

/// The most that is kept of a rank's reason for leaving.
const MOST_REASON_BYTES: usize = 200;

fn printable(reason: &str) -> String {
    let mut text: String = reason.escape_debug().take(MOST_REASON_BYTES).collect();
    while text.len() > MOST_REASON_BYTES {
        text.pop();
    }
    text
}

impl Job {
    pub(super) fn act(&mut self, rank: usize, act: Act, payload: &[u8], now: Duration) -> Reply {
        self.standing_of(rank, act.member)?;
        let last = self.ranks[rank].replies.get(&act.caller).map_or(0, |it| it.0);
        match act.op {
            Some(op) if act.number > last => {
                self.reply(
                    rank,
                    Err(self.invalid("another call of this rank took this one's place")),
                    now,
                );
                self.ranks[rank].replies.insert(act.caller, (act.number, None));
                self.note_pace(rank, act.pace, now);
                self.begin(rank, act.caller, op, payload, now);
            }
            _ if act.number != last => return Err(self.invalid("the call is out of turn")),
            _ => {}
        }
        let state = &self.ranks[rank];
        state.replies.get(&act.caller).and_then(|it| it.1.clone()).unwrap_or_else(|| {
            let applying = matches!(state.pending, Some(Pending { wait: Wait::Applying, .. }));
            Ok((Verdict::of(if applying { Kind::Applying } else { Kind::Pending }), None))
        })
    }

    fn begin(&mut self, rank: usize, caller: u64, op: Op, payload: &[u8], now: Duration) {
        self.heard = now;
        self.ranks[rank].active = now;
        self.block(rank, caller, Wait::For(op.clone()));
        let led = self.leader.take_if(|(leader, _)| *leader == rank);
        if !matches!(op, Op::More(_)) {
            self.ranks[rank].download = None;
        }
        let running = self.ranks[rank].standing == Standing::Running;
        let begun = match op {
            Op::Conclude(conclusion) => led
                .map_or(Ok(()), |(_, op)| self.conclude(rank, op, &conclusion, now))
                .map(|()| Some(Kind::Done)),
            Op::Finish(_) | Op::Leave(_) if running => {
                self.answer(rank, Kind::Done, now);
                match op {
                    Op::Leave(why) => self.lose(rank, printable(&why), now),
                    _ => {
                        self.depart(rank, Standing::Finished, now);
                        self.regroup(now);
                    }
                }
                Ok(None)
            }
            Op::Finish(_) | Op::Leave(_) | Op::Withdraw(_) => Ok(Some(Kind::Done)),
            Op::More(part) => self.more(rank, part as usize, now).map(|()| None),
            Op::Barrier(_) | Op::Save(_) | Op::Restore(_) if !running => {
                self.tell_losses(rank).map(|()| None)
            }
            _ if !running => Err(self.invalid(format_args!("rank {rank} has finished"))),
            op => self.tell_losses(rank).and_then(|()| self.begin_running(rank, op, payload, now)),
        };
        match begun {
            Ok(Some(kind)) => self.answer(rank, kind, now),
            Ok(None) => {}
            Err(error) => self.reply(rank, Err(error), now),
        }
        self.meet(now);
    }

    /// Gives the verdict, if that is known at once.
    fn begin_running(
        &mut self,
        rank: usize,
        op: Op,
        payload: &[u8],
        now: Duration,
    ) -> Result<Option<Kind>, Error> {
        self.ranks[rank].era = self.era;
        self.has_begun |= matches!(op, Op::Check(_));
        match op {
            Op::Step(_) if !self.is_sync() => {
                return Err(self.invalid("only sync steps are committed"));
            }
            Op::Step(_) => self.ranks[rank].late = false,
            Op::Check(_) if self.settings.mode() != JobMode::Bounded => {
                return Ok(Some(Kind::Done));
            }
            // The others are training on those tables.
            Op::Restore(_) if self.is_catching_up(rank) => return Ok(Some(Kind::Skipped)),
            Op::Publish(publish) => return self.publish(rank, publish, payload, now),
            Op::Fetch(fetch) if fetch.rank as usize == rank || fetch.rank >= self.settings.size => {
                return Err(self.invalid(format_args!(
                    "rank {rank} can fetch only from another of the {} ranks, not from {}",
                    self.settings.size, fetch.rank
                )));
            }
            Op::Fetch(_) => self.deliver_to(rank, now),
            _ => {}
        }
        self.release_bounded(now);
        Ok(None)
    }

    /// Lets those go on that are no longer too far ahead.
    pub(super) fn release_bounded(&mut self, now: Duration) {
        if self.settings.mode() != JobMode::Bounded {
            return;
        }
        let position = |job: &Self, rank: usize| {
            job.ranks[rank].pace.steps.saturating_add(job.ranks[rank].excused)
        };
        // A rank at a barrier makes no steps until those with more batches have come too.
        let stepping = |&rank: &usize| {
            self.counts(rank)
                && !matches!(
                    self.waits_for(rank),
                    Some(Op::Barrier(_) | Op::Save(_) | Op::Restore(_))
                )
        };
        let Some(slowest) =
            (0..self.ranks.len()).filter(stepping).map(|rank| position(self, rank)).min()
        else {
            return;
        };
        for rank in 0..self.ranks.len() {
            if matches!(self.waits_for(rank), Some(Op::Check(_)))
                && position(self, rank).saturating_sub(slowest) <= self.settings.k
            {
                self.answer(rank, Kind::Done, now);
            }
        }
    }
}
