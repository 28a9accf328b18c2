//! The coordinator's queue of decisions: which may be delivered now, and which must wait.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use shardwell_model::limits::{SESSION_LIFETIME, TASK_LIFETIME};
use shardwell_model::{Error, ErrorKind, SlotSet};
use shardwell_wire::messages::{Commit, Decision, TxnId};

/// Tells a graph's queue from a job's in a job snapshot.
const GRAPH_BIT: u64 = 1 << 63;

/// Whose decision it is. Decisions wait only for earlier commits of the same job or graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// A job's own: a sync step with its number, or else an abort.
    Job { job: u64, step: Option<u64> },
    /// An async or bounded step, which need not wait for other ranks' steps.
    Rank { job: u64 },
    /// A graph's write. They are delivered one at a time, so every server sees the same order.
    Graph { id: u64 },
}

impl Origin {
    fn queue(self) -> u64 {
        match self {
            Self::Job { job, .. } | Self::Rank { job } => job,
            Self::Graph { id } => id | GRAPH_BIT,
        }
    }
}

/// A decision that is to be taken to its slots now.
#[derive(Clone, Debug)]
pub struct Delivery {
    pub number: u64,
    pub origin: Origin,
    pub decision: Decision,
}

impl Delivery {
    /// What a job's abort misses only holds memory. Any other decision must reach all of its slots,
    /// however long that takes.
    pub fn is_best_effort(&self) -> bool {
        self.decision.ranks == 0 && matches!(self.origin, Origin::Job { .. })
    }
}

/// How far a client's transaction has come.
#[derive(Clone, Debug, PartialEq)]
pub enum Standing {
    /// The decision with this number is under way, or waits its turn.
    Pending(u64),
    /// The same, but it or one before it is taking longer than it should.
    Overdue(u64),
    /// With the number of a graph's nodes that were new.
    Ended(Result<u64, Error>),
}

struct Queued {
    delivery: Delivery,
    /// How long the servers may take over it.
    allowance: Duration,
    started: Option<Duration>,
    /// Why it cannot be delivered for now.
    failure: Option<Error>,
    /// Its client was told to ask again, so the outcome must be kept for it.
    is_polled: bool,
}

impl Queued {
    fn is_commit(&self) -> bool {
        self.delivery.decision.ranks > 0
    }

    /// The transaction, unless this is a job's own decision.
    fn txn(&self) -> Option<TxnId> {
        match self.delivery.origin {
            Origin::Job { .. } => None,
            Origin::Rank { .. } | Origin::Graph { .. } => {
                self.delivery.decision.txns.first().copied()
            }
        }
    }
}

#[derive(Default)]
pub struct Commits {
    /// By number, which is the order in which they were decided.
    queued: BTreeMap<u64, Queued>,
    last_number: u64,
    /// The numbers of those that clients asked for.
    numbers: HashMap<TxnId, u64>,
    /// Outcomes that a client may yet ask for, each with the time at which it is forgotten.
    ended: HashMap<TxnId, (Result<u64, Error>, Duration)>,
    /// Graphs' commits after this number wait for a save.
    paused_after: Option<u64>,
}

impl Commits {
    /// Queues a decision, and returns its number.
    pub fn push(&mut self, origin: Origin, decision: Decision, allowance: Duration) -> u64 {
        self.last_number += 1;
        let number = self.last_number;
        let delivery = Delivery { number, origin, decision };
        let queued = Queued { delivery, allowance, started: None, failure: None, is_polled: false };
        self.numbers.extend(queued.txn().map(|txn| (txn, number)));
        self.queued.insert(number, queued);
        number
    }

    /// Decides a transaction as asked, unless it has been decided: the first request stands.
    pub fn handle_commit(&mut self, origin: Origin, commit: &Commit) {
        let txn = commit.txn.unwrap_or_default();
        let allowance = Duration::from_millis(commit.work_millis);
        if let Some(&number) = self.numbers.get(&txn) {
            // A predecessor's snapshot does not hold the allowance.
            self.queued.entry(number).and_modify(|it| it.allowance = it.allowance.max(allowance));
        }
        if self.is_decided(txn) {
            return;
        }
        let decision = Decision {
            txns: vec![txn],
            ranks: u32::from(!commit.abort),
            slots: if commit.abort { SlotSet::all().to_bytes() } else { commit.slots.clone() },
            expired: commit.abort,
            gone: None,
        };
        self.push(origin, decision, allowance);
    }

    pub fn is_decided(&self, txn: TxnId) -> bool {
        self.numbers.contains_key(&txn) || self.ended.contains_key(&txn)
    }

    /// `None` if it is unknown, or ended so long ago that it has been forgotten.
    pub fn standing(&self, txn: TxnId, now: Duration) -> Option<Standing> {
        if let Some((outcome, _)) = self.ended.get(&txn) {
            return Some(Standing::Ended(outcome.clone()));
        }
        let number = *self.numbers.get(&txn)?;
        let own = &self.queued[&number];
        let queue = own.delivery.origin.queue();
        let mut earlier = self.queued.range(..number).map(|(_, earlier)| earlier);
        let head = match own.started {
            Some(_) => own,
            None => earlier.find(|it| it.delivery.origin.queue() == queue).unwrap_or(own),
        };
        Some(if let Some(failure) = &head.failure {
            let why =
                format!("{failure}; the write is committed, but may not have been applied there");
            Standing::Ended(Err(Error::new(ErrorKind::OutcomeUnknown, why)))
        } else if head.started.is_some_and(|started| now - started > head.allowance) {
            Standing::Overdue(number)
        } else {
            Standing::Pending(number)
        })
    }

    /// The client is being told to ask again.
    pub fn handle_polled(&mut self, number: u64) {
        self.queued.entry(number).and_modify(|queued| queued.is_polled = true);
    }

    /// The decisions whose turn has come. None may leave before a job snapshot that holds it is safe.
    pub fn take_ready(&mut self, now: Duration) -> Vec<Delivery> {
        let mut busy = HashSet::new();
        let mut ready = Vec::new();
        for (&number, queued) in &mut self.queued {
            let origin = queued.delivery.origin;
            let is_first = !busy.contains(&origin.queue());
            let is_due = match origin {
                Origin::Job { .. } => is_first,
                Origin::Rank { .. } => true,
                Origin::Graph { .. } => {
                    !queued.is_commit()
                        || is_first && self.paused_after.is_none_or(|it| number <= it)
                }
            };
            if is_due && queued.started.is_none() {
                queued.started = Some(now);
                ready.push(queued.delivery.clone());
            }
            if queued.is_commit() {
                busy.insert(origin.queue());
            }
        }
        ready
    }

    /// A commit cannot be delivered for now. Its client stops waiting, but it stays in the queue.
    pub fn handle_failure(&mut self, number: u64, failure: Option<Error>) {
        self.queued.entry(number).and_modify(|queued| queued.failure = failure);
    }

    /// Every slot has taken the decision, or it was best effort. The outcome is an error if any
    /// server has said that the transaction expired.
    pub fn handle_delivered(&mut self, number: u64, outcome: Result<u64, Error>, now: Duration) {
        let queued = self.queued.remove(&number).expect("each is delivered once");
        assert!(queued.started.is_some(), "it was delivered out of turn");
        let Some(txn) = queued.txn() else { return };
        self.numbers.remove(&txn);
        // An abort that found nothing to drop came after the commit, and is simply forgotten.
        if outcome.is_err() {
            self.ended.insert(txn, (outcome, now + SESSION_LIFETIME));
        } else if queued.is_commit() && queued.is_polled {
            self.ended.insert(txn, (outcome, now + TASK_LIFETIME));
        }
    }

    pub fn handle_tick(&mut self, now: Duration) {
        self.ended.retain(|_, (_, until)| now < *until);
    }

    /// Holds back the graphs' commits that are decided from now on. Returns the last number so far.
    pub fn pause_graphs(&mut self) -> u64 {
        *self.paused_after.insert(self.last_number)
    }

    pub fn are_graphs_paused(&self) -> bool {
        self.paused_after.is_some()
    }

    pub fn resume_graphs(&mut self) {
        self.paused_after = None;
    }

    /// How far the commits up to `number` have come, which a save must wait for.
    pub fn standing_up_to(&self, number: u64, now: Duration) -> Standing {
        let mut standing = Standing::Ended(Ok(0));
        for queued in self.queued.range(..=number).map(|(_, it)| it).filter(|it| it.is_commit()) {
            if let Some(failure) = &queued.failure {
                return Standing::Ended(Err(failure.clone()));
            }
            if queued.started.is_some_and(|started| now - started > queued.allowance) {
                standing = Standing::Overdue(number);
            } else if standing != Standing::Overdue(number) {
                standing = Standing::Pending(number);
            }
        }
        standing
    }

    /// The decisions that clients asked for, in order, as a job snapshot holds them.
    pub fn export(&self) -> Vec<(u64, Decision)> {
        let asked = self.queued.values().filter(|queued| queued.txn().is_some());
        asked.map(|it| (it.delivery.origin.queue(), it.delivery.decision.clone())).collect()
    }

    /// Takes up a predecessor's decisions, which it may have delivered in part.
    pub fn import(&mut self, decisions: Vec<(u64, Decision)>) {
        for (queue, decision) in decisions {
            let origin = match queue & GRAPH_BIT {
                0 => Origin::Rank { job: queue },
                _ => Origin::Graph { id: queue & !GRAPH_BIT },
            };
            self.push(origin, decision, Duration::ZERO);
        }
    }
}
