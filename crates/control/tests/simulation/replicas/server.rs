//! What a server puts round its roles, log and sessions. Each slot has a counter for each client.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Instant;

use shardwell_control::{Entry, Log, Roles, Sessions, Ticket};
use shardwell_model::SlotSet;
use shardwell_model::limits::REPLICATION_TIMEOUT;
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
    pub(super) roles: Roles,
    pub(super) log: Log<Record>,
    pub(super) rows: [Counters; SLOTS],
    sessions: Sessions<()>,
    log_index: u64,
    /// A version, and until when.
    pub(super) lease: (u64, u64),
    copied: BTreeMap<usize, (u64, u64)>,
    copying: Option<(Ticket, u64, usize, (u64, u64))>,
    /// By follower: since when it has been sent changes without an answer.
    pub(super) unanswered: BTreeMap<u64, u64>,
    /// Requests that wait for the followers, with what they read.
    waiting: Vec<(Ticket, u64, Request, [Counters; SLOTS])>,
    now: Instant,
}

impl Server {
    pub(super) fn new(node_id: u64, flaw: Option<Flaw>) -> Self {
        let (state, roles, log, rows, log_index, copied, copying, unanswered, waiting) =
            Default::default();
        let (sessions, lease, now) = (Sessions::new(0..SLOTS), (u64::MAX, 0), Instant::now());
        Self {
            node_id,
            flaw,
            state,
            roles,
            log,
            rows,
            sessions,
            log_index,
            lease,
            copied,
            copying,
            unanswered,
            waiting,
            now,
        }
    }

    pub(super) fn adopt(&mut self, state: Rc<State>) {
        let roles = Roles::new(&state, self.node_id);
        let void = roles.discarded_since(&self.roles);
        self.log.handle_roles(&self.roles, &roles, &SlotSet::all());
        self.sessions.handle_discarded(&void);
        void.iter().for_each(|slot| self.rows[slot] = Counters::default());
        self.unanswered.retain(|it, _| roles.chains.iter().any(|(chain, _)| chain.contains(it)));
        (self.state, self.roles, self.log_index) = (state, roles, self.log.index());
    }

    /// Says whether it was a read without a lease.
    pub(super) fn serve(&mut self, request: Request, millis: u64) -> bool {
        if !request.slots.is_subset(&self.roles.led) {
            return false;
        }
        let Request { client, sequence, slots, .. } = request;
        let is_leased = self.state.version >= self.lease.0 && millis < self.lease.1
            || self.flaw == Some(Flaw::NoLeases);
        if request.writes {
            let fresh = self.sessions.handle_write(client as u64, sequence, &slots, self.now);
            let fresh = if self.flaw == Some(Flaw::NoDeduplication) { slots } else { fresh };
            fresh.iter().for_each(|slot| self.rows[slot][client] += 1);
            let marks = (client as u64, fresh.iter().map(|slot| [slot as u64, sequence]).collect());
            self.emit(&fresh, self.record(&fresh, vec![marks]));
        } else if !is_leased {
            self.emit(&slots, Record::default());
        }
        let index = if request.writes || !is_leased { self.log.index() } else { 0 };
        self.waiting.push((self.log.ticket(), index, request, self.rows));
        !request.writes && !is_leased
    }

    fn record(&self, slots: &SlotSet, marks: Vec<Marks>) -> Record {
        Record(Rc::new((slots.iter().map(|slot| (slot, self.rows[slot])).collect(), marks)))
    }

    fn emit(&mut self, slots: &SlotSet, record: Record) {
        for (chain, theirs) in self.roles.chains.iter().filter(|(_, theirs)| theirs.meets(slots)) {
            self.log.append(&self.roles, chain, theirs.intersection(slots), record.clone());
        }
    }

    pub(super) fn take_answers(&mut self) -> Vec<(Request, [Counters; SLOTS])> {
        let mut answers = Vec::new();
        self.waiting.retain(|&(ticket, index, request, rows)| {
            let outcome = self.log.outcome(ticket, index);
            answers.extend((outcome == Some(Ok(()))).then_some((request, rows)));
            outcome.is_none()
        });
        answers
    }

    /// Says whether it took all of them.
    pub(super) fn follow(&mut self, primary: u64, entries: &[Entry<Record>], stable: u64) -> bool {
        for entry in entries {
            let fresh = match self.log.handle_entry(&self.roles, primary, entry, &SlotSet::all()) {
                Ok(fresh) => fresh,
                Err(_) if self.flaw == Some(Flaw::NoEpochs) => entry.slots,
                Err(_) => return false,
            };
            let (rows, marks) = &*entry.record.0;
            rows.iter()
                .filter(|it| fresh.contains(it.0))
                .for_each(|&(slot, row)| self.rows[slot] = row);
            for (session, pairs) in marks {
                for &[slot, sequence] in pairs.iter().filter(|it| fresh.contains(it[0] as usize)) {
                    self.sessions.handle_write(
                        *session,
                        sequence,
                        &SlotSet::from_iter([slot as usize]),
                        self.now,
                    );
                }
            }
        }
        self.log.handle_stable(primary, stable);
        true
    }

    /// One slot at a time.
    pub(super) fn copy(&mut self) {
        if let Some((ticket, index, slot, learner)) = self.copying {
            let Some(outcome) = self.log.outcome(ticket, index) else { return };
            self.copied.extend(outcome.ok().map(|()| (slot, learner)));
        }
        let next = self.roles.learners().find(|it| self.copied.get(&it.0) != Some(&(it.1, it.2)));
        self.copying = next.map(|(slot, learner, since)| {
            let slots = SlotSet::from_iter([slot]);
            let record = self.record(&slots, self.sessions.export(&slots));
            self.log.append(&self.roles, &[learner], slots, record);
            (self.log.ticket(), self.log.index(), slot, (learner, since))
        });
    }

    pub(super) fn report(&self, millis: u64) -> Heartbeat {
        let copied =
            self.roles.learners().filter(|it| self.copied.get(&it.0) == Some(&(it.1, it.2)));
        let failing = self
            .unanswered
            .iter()
            .filter(|&(_, since)| u128::from(millis - since) > REPLICATION_TIMEOUT.as_millis());
        Heartbeat {
            node_id: self.node_id,
            version: self.state.version,
            unswept: Vec::new(),
            known: Some(self.state.version),
            flushed: self.log.stable() >= self.log_index,
            copied: copied.map(|it| it.0).collect::<SlotSet>().to_bytes(),
            failing: failing.map(|(&node_id, _)| node_id).collect(),
        }
    }
}
