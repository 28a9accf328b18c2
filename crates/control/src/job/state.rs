//! What is known of one job.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use shardwell_model::Error;
use shardwell_wire::messages::act::Op;
use shardwell_wire::messages::job_usage::{Standing, Worker};
use shardwell_wire::messages::verdict::Kind;
use shardwell_wire::messages::{Decision, JobMode, JobSettings, JobUsage, Pace, TxnId, Verdict};

use super::mailbox::{Mailbox, Value};
use super::{Effect, Reply};

#[derive(Serialize, Deserialize)]
pub(super) enum Wait {
    For(Op),
    /// Its step is committed.
    Applying,
    /// For its value at this position of the queue to be fetched.
    Fetchers(String, u64),
}

#[derive(Serialize, Deserialize)]
pub(super) struct Pending {
    pub(super) caller: u64,
    pub(super) wait: Wait,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Rank {
    pub(super) standing: Standing,
    pub(super) member: u64,
    /// Unless the job is sync.
    pub(super) pace: Pace,
    /// A bounded rank's steps, with one that is committed and may not be applied yet. That must not
    /// let other ranks go on, but a successor must not make it again.
    #[serde(skip)]
    pub(super) committed_steps: u64,
    /// The steps that it missed while it was lost, which no bound holds against it.
    pub(super) excused: u64,
    /// It took another process's place, and has yet to make a step or restore. If the job goes on
    /// without lost ranks, this is set only when others run or have finished.
    pub(super) late: bool,
    pub(super) waited: Duration,

    /// The last beat's number, when the next is overdue, and whether its connection has closed.
    pub(super) beat: u64,
    pub(super) deadline: Duration,
    pub(super) disconnected: bool,
    /// When it last did anything, or stopped waiting, or was lost.
    pub(super) active: Duration,
    /// Others that ask for the rank, and the number of the last beat before each did.
    pub(super) claims: HashMap<u64, u64>,
    /// A rank hears only of losses in its own era or later. One that is restarted after a loss
    /// thus waits for the rest to be restarted too, and is not brought down by their ends.
    pub(super) era: u64,
    pub(super) why_lost: String,
    /// Lost ranks that it has yet to hear of, even if they are back.
    pub(super) untold: Vec<usize>,

    pub(super) pending: Option<Pending>,
    /// By caller: the number of its last act, and the reply once there is one.
    pub(super) replies: HashMap<u64, (u64, Option<Reply>)>,
    pub(super) upload: Vec<Arc<[u8]>>,
    pub(super) download: Option<Value>,
    /// How many of the job's `finals` it has been through.
    pub(super) finals: usize,
    /// Its steps that a checkpoint is known to hold. The next coordinator assumes none.
    #[serde(skip)]
    pub(super) saved_steps: u64,
}

/// A step that the servers are applying.
#[derive(Serialize, Deserialize)]
pub(super) struct Commit {
    pub(super) number: u64,
    pub(super) apply: Decision,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Job {
    pub(super) id: u64,
    pub(super) settings: JobSettings,
    pub(super) ranks: Vec<Rank>,
    /// Of a sync job.
    pub(super) steps: u64,
    pub(super) era: u64,
    /// A lost rank came back when nobody ran, so this may be a new run that the rest will join.
    pub(super) revived: bool,
    pub(super) heard: Duration,

    /// The ranks that a meeting needs, how many of them wait, and how many are lost. These counts
    /// keep the cost of an act independent of the job's size.
    pub(super) needed: usize,
    pub(super) blocked: usize,
    pub(super) lost: usize,
    pub(super) commits: u64,
    pub(super) commit: Option<Commit>,
    /// The rank that is saving or restoring for the others.
    pub(super) leader: Option<(usize, Op)>,
    /// What was saved or restored after all had finished, and how it went.
    pub(super) finals: Vec<(Op, Vec<u8>)>,
    pub(super) mailbox: Mailbox,
    /// A rank has begun a step that is not sync. It reports such steps only with its heartbeats.
    #[serde(skip)]
    pub(super) has_begun: bool,
    #[serde(skip)]
    pub(super) effects: Vec<Effect>,
}

impl Job {
    pub(super) fn new(id: u64, settings: JobSettings, now: Duration) -> Self {
        Self {
            id,
            ranks: (0..settings.size).map(|_| Rank { active: now, ..Rank::default() }).collect(),
            needed: settings.size as usize,
            settings,
            steps: 0,
            era: 0,
            revived: false,
            heard: now,
            blocked: 0,
            lost: 0,
            commits: 0,
            commit: None,
            leader: None,
            finals: Vec::new(),
            mailbox: Mailbox::default(),
            has_begun: false,
            effects: Vec::new(),
        }
    }

    pub(super) fn is_sync(&self) -> bool {
        self.settings.mode() == JobMode::Sync
    }

    pub(super) fn is_dormant(&self) -> bool {
        self.ranks.iter().all(|rank| rank.standing != Standing::Running)
    }

    /// Whether the others wait for it.
    pub(super) fn counts(&self, rank: usize) -> bool {
        match self.ranks[rank].standing {
            Standing::Waiting | Standing::Running => true,
            Standing::Finished => false,
            Standing::Lost => !self.settings.go_on,
        }
    }

    /// Whether the rank has just come back to a job that went on without it.
    pub(super) fn is_catching_up(&self, rank: usize) -> bool {
        self.settings.go_on && self.ranks[rank].late
    }

    pub(super) fn steps_of(&self, rank: usize) -> u64 {
        if self.is_sync() { self.steps } else { self.ranks[rank].pace.steps }
    }

    pub(super) fn invalid(&self, why: impl std::fmt::Display) -> Error {
        Error::invalid(format!("job {:?}: {why}", self.settings.name))
    }

    pub(super) fn block(&mut self, rank: usize, caller: u64, wait: Wait) {
        self.ranks[rank].pending = Some(Pending { caller, wait });
        self.blocked += usize::from(self.ranks[rank].standing == Standing::Running);
    }

    pub(super) fn waits_for(&self, rank: usize) -> Option<&Op> {
        match &self.ranks[rank].pending {
            Some(Pending { wait: Wait::For(op), .. }) => Some(op),
            _ => None,
        }
    }

    /// Ends a rank's wait, if it has one. A step that was not committed is dropped.
    pub(super) fn reply(&mut self, rank: usize, mut reply: Reply, now: Duration) {
        let steps = self.steps_of(rank);
        let state = &mut self.ranks[rank];
        let Some(Pending { caller, wait }) = state.pending.take() else { return };
        self.blocked -= usize::from(state.standing == Standing::Running);
        reply.iter_mut().for_each(|(verdict, _)| verdict.steps = steps);
        state.replies.entry(caller).or_default().1 = Some(reply);
        state.active = now;
        self.effects.push(Effect::Wake(state.member));
        if let Wait::For(Op::Step(step)) = wait
            && !step.slots.is_empty()
        {
            let apply = Decision {
                txns: vec![TxnId { caller, number: step.txn }],
                slots: step.slots,
                ..Decision::default()
            };
            self.effects.push(Effect::Decision { job: self.id, apply, commit: None });
        }
    }

    pub(super) fn answer(&mut self, rank: usize, kind: Kind, now: Duration) {
        self.reply(rank, Ok((Verdict::of(kind), None)), now);
    }

    /// Says why ranks were lost for as long as `reason_bytes` lasts.
    pub(super) fn usage(&self, reason_bytes: &mut usize) -> JobUsage {
        let mut why_lost = |rank: &Rank| {
            if rank.standing != Standing::Lost || rank.why_lost.len() > *reason_bytes {
                return String::new();
            }
            *reason_bytes -= rank.why_lost.len();
            rank.why_lost.clone()
        };
        let worker = |(rank, it): (usize, &Rank)| Worker {
            standing: it.standing.into(),
            steps: if it.standing == Standing::Running {
                self.steps_of(rank)
            } else {
                it.pace.steps
            },
            waited_micros: it.waited.as_micros() as u64,
            why: why_lost(it),
        };
        JobUsage {
            settings: Some(self.settings.clone()),
            workers: self.ranks.iter().enumerate().map(worker).collect(),
        }
    }
}
