//! A server: the state machines that ship, around rows that are a counter for each client.

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use shardwell_control::replication::{
    Barrier, Entry, Primary, ReadCheck, ReadLease, Roles, SlotCopy, Tenure,
};
use shardwell_control::txn::Sessions;
use shardwell_model::SlotSet;
use shardwell_wire::messages::{Heartbeat, State};

use super::{Counters, Flaw, Request, SLOTS};

/// By slot, the counters; and by session, pairs of a slot and a sequence.
#[derive(Clone, Default)]
pub(super) struct Record(Rc<(Vec<Row>, Vec<Marks>)>);
type Row = (usize, Counters);
type Marks = (u64, Vec<[u64; 2]>);

pub(super) struct Server {
    node_id: u64,
    flaw: Option<Flaw>,
    pub(super) state: Rc<State>,
    roles: Arc<Roles>,
    tenure: Tenure,
    pub(super) primary: Primary<Record>,
    pub(super) rows: [Counters; SLOTS],
    sessions: Sessions<()>,
    pub(super) lease: ReadLease,
    /// The copy that has been sent, and what shows that the learner has it.
    copying: Option<(SlotCopy, Barrier)>,
    /// Requests that wait for the secondaries, if at all, with what they read.
    waiting: Vec<(Option<Barrier>, Request, [Counters; SLOTS])>,
    /// All that it held before the writes which it has neither answered nor put in its log.
    pub(super) unwritten: Option<Record>,
    /// Sessions never expire here.
    start: Instant,
}

fn all() -> SlotSet {
    SlotSet::range(0..SLOTS)
}

impl Server {
    pub(super) fn new(node_id: u64, flaw: Option<Flaw>) -> Self {
        Self {
            node_id,
            flaw,
            state: Rc::default(),
            roles: Arc::default(),
            tenure: Tenure::default(),
            primary: Primary::default(),
            rows: Default::default(),
            sessions: Sessions::new(0..SLOTS),
            lease: ReadLease::default(),
            copying: None,
            waiting: Vec::new(),
            unwritten: None,
            start: Instant::now(),
        }
    }

    /// All that it holds.
    pub(super) fn log(&self) -> Record {
        self.record(&all(), self.sessions.export(&all()))
    }

    pub(super) fn replay(&mut self, log: &Record) {
        self.apply(log, &all());
    }

    /// The slots of which it has rows, or that it holds.
    pub(super) fn kept(&self) -> SlotSet {
        match self.roles.version {
            0 => (0..SLOTS).filter(|&slot| self.rows[slot] != Counters::default()).collect(),
            _ => self.roles.held,
        }
    }

    pub(super) fn is_learning(&self) -> bool {
        !self.roles.learning.is_empty()
    }

    pub(super) fn adopt(&mut self, state: Rc<State>) {
        let roles = Arc::new(Roles::new(&state, self.node_id));
        let discarded = match self.roles.version {
            0 => roles.discarded_after_replay().intersection(&all()),
            _ => roles.discarded_since(&self.roles),
        };
        self.primary.log.handle_roles(&self.roles, &roles, &SlotSet::all());
        self.sessions.handle_discarded(&discarded);
        let emptied = discarded.difference(&roles.catching_up);
        emptied.iter().for_each(|slot| self.rows[slot] = Counters::default());
        self.unwritten = None;
        self.tenure = self.primary.log.tenure();
        self.primary.handle_adopted(roles.clone(), Vec::new());
        self.state = state;
        self.roles = roles;
    }

    /// Says whether it was a read without a lease.
    pub(super) fn serve(&mut self, request: Request, now: Duration) -> bool {
        let Request { client, sequence, slots, writes } = request;
        if !slots.is_subset(&self.roles.led) {
            return false;
        }
        let asks_backups = !writes
            && self.lease.check(&self.roles, &self.roles, now) == ReadCheck::AskBackups
            && self.flaw != Some(Flaw::NoLeases);
        if writes {
            self.unwritten = self.unwritten.take().or_else(|| Some(self.log()));
            let fresh = self.sessions.handle_write(client as u64, sequence, &slots, self.start);
            let fresh = if self.flaw == Some(Flaw::NoDeduplication) { slots } else { fresh };
            fresh.iter().for_each(|slot| self.rows[slot][client] += 1);
            let marks = (client as u64, fresh.iter().map(|slot| [slot as u64, sequence]).collect());
            self.emit(fresh, self.record(&fresh, vec![marks]));
        } else if asks_backups {
            self.emit(slots, Record::default());
        }
        let barrier = (writes || asks_backups).then(|| self.primary.log.barrier(self.tenure));
        self.waiting.push((barrier, request, self.rows));
        asks_backups
    }

    fn record(&self, slots: &SlotSet, marks: Vec<Marks>) -> Record {
        Record(Rc::new((slots.iter().map(|slot| (slot, self.rows[slot])).collect(), marks)))
    }

    fn emit(&mut self, slots: SlotSet, record: Record) {
        for (chain, slots) in self.roles.chains_of(slots) {
            self.primary.log.append(&self.roles, chain, slots, record.clone());
        }
    }

    pub(super) fn take_answers(&mut self) -> Vec<(Request, [Counters; SLOTS])> {
        let mut answers = Vec::new();
        self.waiting.retain(|&(barrier, request, rows)| {
            let outcome = barrier.map_or(Some(Ok(())), |barrier| self.primary.log.outcome(barrier));
            answers.extend((outcome == Some(Ok(()))).then_some((request, rows)));
            outcome.is_none()
        });
        self.unwritten.take_if(|_| !answers.is_empty());
        answers
    }

    /// Says whether it took all of them.
    pub(super) fn follow(&mut self, primary: u64, entries: &[Entry<Record>], stable: u64) -> bool {
        for entry in entries {
            let fresh =
                match self.primary.log.handle_entry(&self.roles, primary, entry, &SlotSet::all()) {
                    Ok(fresh) => fresh,
                    Err(_) if self.flaw == Some(Flaw::NoEpochs) => entry.slots,
                    Err(_) => return false,
                };
            self.apply(&entry.record, &fresh);
            self.unwritten = None;
        }
        self.primary.log.handle_stable(primary, stable);
        true
    }

    fn apply(&mut self, record: &Record, slots: &SlotSet) {
        let (rows, marks) = &*record.0;
        rows.iter()
            .filter(|it| slots.contains(it.0))
            .for_each(|&(slot, row)| self.rows[slot] = row);
        for (session, pairs) in marks {
            for &[slot, sequence] in pairs.iter().filter(|it| slots.contains(it[0] as usize)) {
                let slot = SlotSet::from_iter([slot as usize]);
                self.sessions.handle_write(*session, sequence, &slot, self.start);
            }
        }
    }

    /// Sends one slot at a time.
    pub(super) fn copy(&mut self) {
        if let Some((copy, barrier)) = self.copying {
            match self.primary.log.outcome(barrier) {
                None => return,
                Some(Ok(())) => self.primary.handle_copied(copy),
                Some(Err(_)) => {}
            }
        }
        self.copying = self.primary.next_copy().map(|mut copy| {
            copy.slots = copy.slots.chunks(1)[0];
            assert!(copy.is_wanted(&self.roles));
            let record = self.record(&copy.slots, self.sessions.export(&copy.slots));
            self.primary.log.append(&self.roles, &[copy.learner], copy.slots, record);
            (copy, self.primary.log.barrier(self.tenure))
        });
    }

    pub(super) fn heartbeat(&self) -> Heartbeat {
        Heartbeat { node_id: self.node_id, ..self.primary.heartbeat() }
    }
}
