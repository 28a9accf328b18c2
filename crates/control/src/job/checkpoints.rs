//! Saves and restores, which one rank leads while the others wait.
//!
//! Two rules keep a restart from losing work in silence. A save never gives a checkpoint from
//! before its caller's steps. A restarted rank's restore undoes only steps that will be made again.

use std::time::Duration;

use prost::Message;
use shardwell_model::{Error, ErrorKind};
use shardwell_wire::messages::act::{Conclusion, Op};
use shardwell_wire::messages::job_usage::Standing;
use shardwell_wire::messages::progress::End;
use shardwell_wire::messages::verdict::Kind;
use shardwell_wire::messages::{Progress, Verdict};

use super::state::{Job, Rank};

impl Job {
    /// Answers the waits of finished ranks, once no rank is left to wait for.
    pub(super) fn meet_finished(&mut self, now: Duration) {
        for rank in 0..self.ranks.len() {
            let Some(op) = self.waits_for(rank).cloned() else { continue };
            let from = self.ranks[rank].finals;
            if matches!(op, Op::Barrier(_)) {
                self.answer(rank, Kind::Done, now);
            } else if let Some(at) = (from..self.finals.len()).find(|&at| self.finals[at].0 == op) {
                self.ranks[rank].finals = at + 1;
                let verdict = Verdict { outcome: self.finals[at].1.clone(), ..Verdict::default() };
                self.reply(rank, Ok((verdict, None)), now);
            } else if self.leader.is_none() {
                self.appoint(rank, op, now);
            }
        }
    }

    /// A rank that comes back makes more steps, which the checkpoints so far do not hold.
    pub(super) fn forget_finals(&mut self) {
        if !self.finals.is_empty() {
            self.finals.clear();
            self.ranks.iter_mut().for_each(|rank| rank.finals = 0);
        }
    }

    /// Begins the restore that `ranks` wait for. If it would undo a finished rank's steps, it first
    /// waits for that rank to be restarted too, and fails if that does not happen.
    pub(super) fn meet_to_restore(&mut self, ranks: &[usize], op: Op, now: Duration) {
        let is_unsaved = |&rank: &usize| {
            let state = &self.ranks[rank];
            state.standing == Standing::Finished && state.pace.steps > state.saved_steps
        };
        let unsaved = (0..self.ranks.len()).find(is_unsaved);
        let (Some(finished), true) = (unsaved, self.is_restarting()) else {
            return self.appoint(ranks[0], op, now);
        };
        let since = ranks.iter().map(|&rank| self.ranks[rank].active).max().unwrap_or(now);
        let last_heard = self.ranks[finished].deadline.max(since);
        let deadline = (last_heard + self.heartbeat_timeout()).min(since + self.stall_timeout());
        // A finished rank that is in a call waits for these very ranks.
        if now > deadline || self.ranks[finished].pending.is_some() {
            let error = self.invalid(format_args!(
                "rank {finished} has finished, and this restore would undo its last steps; start \
                 all ranks again, or call job.save before a rank ends"
            ));
            ranks.iter().for_each(|&rank| self.reply(rank, Err(error.clone()), now));
        }
    }

    pub(super) fn appoint(&mut self, rank: usize, op: Op, now: Duration) {
        let counts = if self.is_sync() { 1 } else { self.ranks.len() };
        let all_steps = (0..counts).map(|rank| self.steps_of(rank)).collect();
        self.reply(rank, Ok((Verdict { all_steps, ..Verdict::of(Kind::Lead) }, None)), now);
        self.leader = Some((rank, op));
    }

    /// Tells the ranks that wait how the leader's save or restore went. An error is the leader's too.
    pub(super) fn conclude(
        &mut self,
        leader: usize,
        op: Op,
        conclusion: &Conclusion,
        now: Duration,
    ) -> Result<(), Error> {
        if let Some(&least) = conclusion.steps.iter().min() {
            // A job of another size cannot tell whose steps were whose.
            let own = conclusion.steps.len() == self.ranks.len();
            self.steps = least;
            for (at, rank) in self.ranks.iter_mut().enumerate() {
                rank.committed_steps = 0;
                rank.pace.steps = if own { conclusion.steps[at] } else { least };
                rank.excused = 0;
            }
        }
        let outcome = self.note_outcome(&op, &conclusion.outcome);
        if self.ranks[leader].standing == Standing::Finished {
            self.finals.push((op, outcome?));
            self.ranks[leader].finals = self.finals.len();
            return Ok(());
        }
        let reply = outcome.map(|outcome| (Verdict { outcome, ..Verdict::default() }, None));
        for rank in 0..self.ranks.len() {
            if self.counts(rank) && self.waits_for(rank) == Some(&op) {
                self.reply(rank, reply.clone(), now);
            }
        }
        reply.map(drop)
    }

    /// Records which steps a checkpoint now holds, and returns the outcome for the other ranks.
    fn note_outcome(&mut self, op: &Op, outcome: &[u8]) -> Result<Vec<u8>, Error> {
        let Ok(Progress { end: Some(End::Checkpoint(mut checkpoint)), .. }) =
            Progress::decode(outcome)
        else {
            return Ok(outcome.to_vec());
        };
        if checkpoint.number > 0 {
            for rank in 0..self.ranks.len() {
                self.ranks[rank].saved_steps = self.steps_of(rank);
            }
        } else if let Op::Restore(url) = op
            && self.is_restarting()
            && (self.has_begun || (0..self.ranks.len()).any(|rank| self.steps_of(rank) > 0))
        {
            let why = self.invalid(format_args!(
                "the tables hold steps from before the restart, and {url:?} has no checkpoint to go \
                 back to; save one before the first step, or leave out the restore and go on from \
                 job.steps"
            ));
            return Err(Error::new(ErrorKind::NotFound, why.message));
        }
        // Each rank keeps its reply, so with every rank's steps they would grow as the size squared.
        checkpoint.steps.clear();
        let end = Some(End::Checkpoint(checkpoint));
        Ok(Progress { end, ..Progress::default() }.encode_to_vec())
    }

    /// Whether a loss stopped the job, and a rank that has come back has yet to make a step.
    fn is_restarting(&self) -> bool {
        let is_back = |rank: &Rank| rank.standing == Standing::Running && rank.late;
        !self.settings.go_on && self.ranks.iter().any(is_back)
    }
}
