//! A step's gradients wait on the servers until all of them are there, and are then applied.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use shardwell_model::SlotSet;
use shardwell_model::limits::MAX_TABLES;
use shardwell_wire::messages::act::{self, Op, Plain};
use shardwell_wire::messages::commit::Scope;
use shardwell_wire::messages::verdict::Kind;
use shardwell_wire::messages::write::Action;
use shardwell_wire::messages::{Commit, JobMode, Rate, TxnId};

use super::Job;
use crate::table::{OwnedWrite, WriteOp, Writing};
use crate::{DenseTable, Error, ErrorKind, Push, Result, txn};

/// A dense gradient of this many numbers is sent at once, which saves copying it.
const UNCOPIED_NUMBERS: usize = 64 << 10;

/// One step of a job, from [`Job::step`]. Dropping it, or any error, discards all of it.
///
/// Gradients for one table add up, and must have one rate.
pub struct Step {
    job: Job,
    txn: TxnId,
    /// What has yet to be sent.
    held: Vec<OwnedWrite>,
    /// The slots in which some of it may be prepared.
    slots: SlotSet,
    rates: BTreeMap<String, Option<f64>>,
    failure: Option<Error>,
}

impl Job {
    /// Begins a step.
    pub fn step(&self) -> Step {
        let caller = self.caller();
        let txn = TxnId { caller: caller.id, number: caller.txns.fetch_add(1, SeqCst) + 1 };
        Step {
            job: self.clone(),
            txn,
            held: Vec::new(),
            slots: SlotSet::default(),
            rates: BTreeMap::new(),
            failure: None,
        }
    }
}

impl Step {
    /// Adds gradients for a sparse table's rows.
    pub fn push(&mut self, push: Push<'_>) -> Result<()> {
        self.guard(|step| {
            let prepared = OwnedWrite::new(step.job.0.cluster.client(), step.write_op(), &[push])?;
            step.note(&prepared.writings())?;
            step.held.push(prepared);
            Ok(())
        })
    }

    /// Adds a dense table's gradient, with the rate `lr` or else the table's.
    pub fn push_dense(
        &mut self,
        table: &DenseTable,
        gradient: &[f32],
        lr: Option<f64>,
    ) -> Result<()> {
        if gradient.len() < UNCOPIED_NUMBERS || self.mode() == JobMode::Geo {
            return self.push(table.gradient(gradient, lr));
        }
        self.guard(|step| step.prepare(&[Writing::new(&table.0, &table.distinct()?, gradient, lr)]))
    }

    /// Applies the step as the job's mode says.
    pub fn commit(self) -> Result<()> {
        self.commit_with(&[], false).map(drop)
    }

    /// Adds `more` without copying it, and says whether the step was applied. With `skip` it is
    /// not, and in a sync job nor is any other rank's.
    #[doc(hidden)]
    pub fn commit_with(mut self, more: &[Writing<'_>], skip: bool) -> Result<bool> {
        self.guard(|_| Ok(()))?;
        let job = self.job.clone();
        let mode = self.mode();
        let held = std::mem::take(&mut self.held);
        let mut writings = Vec::new();
        if !skip {
            writings.extend(held.iter().flat_map(OwnedWrite::writings));
            writings.extend_from_slice(more);
        }
        if job.caller().ended.load(SeqCst) {
            return Err(Error::invalid(format!(
                "job {:?}: rank {} has finished",
                job.name(),
                job.rank()
            )));
        }
        if mode == JobMode::Sync {
            self.prepare(&writings)?;
            return self.arrive(skip);
        }
        if mode != JobMode::Async && !job.0.is_mine() {
            return Err(Error::invalid(format!(
                "only the process that joined job {:?} can make its steps",
                job.name()
            )));
        }
        let liveness = &job.0.liveness;
        // The coordinator must know that training has begun, even if no heartbeat follows.
        if liveness.troubled.swap(false, SeqCst) || job.steps() == 0 && job.0.is_mine() {
            job.act(Op::Check(Plain {}), &[])
                .inspect_err(|_| liveness.troubled.store(true, SeqCst))?;
        }
        match &job.caller().geo {
            Some(geo) => self.note(&writings).and_then(|()| geo.push(&job.0.cluster, &writings))?,
            None => self.prepare(&writings).and_then(|()| self.apply())?,
        }
        if mode == JobMode::Geo {
            liveness.unsent.fetch_add(u64::from(!skip), SeqCst);
        }
        liveness.add_steps(u64::from(!skip));
        match mode {
            JobMode::Bounded => drop(job.act(Op::Check(Plain {}), &[])?),
            JobMode::Geo if job.steps().is_multiple_of(job.0.settings.k) => {
                job.send_all()?;
                job.report_pace();
            }
            _ => {}
        }
        Ok(!skip)
    }

    fn mode(&self) -> JobMode {
        self.job.0.settings.mode()
    }

    fn write_op(&self) -> WriteOp {
        let mut op = WriteOp::new(Action::Push);
        op.txn = Some((self.job.0.enter.member, self.txn));
        op
    }

    /// After a failure, no more can be done with the step.
    fn guard(&mut self, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        match &self.failure {
            Some(error) => Err(error.clone().within("the step was discarded earlier")),
            None => work(self).inspect_err(|error| self.failure = Some(error.clone())),
        }
    }

    fn note(&mut self, writings: &[Writing<'_>]) -> Result<()> {
        self.job.0.cluster.check_tables(writings.iter().map(|writing| writing.table))?;
        for Writing { table, lr, .. } in writings {
            if self.rates.entry(table.name.clone()).or_insert(*lr) != lr {
                return Err(Error::invalid(format!(
                    "table {:?} has two rates in one step",
                    table.name
                )));
            }
        }
        Ok(())
    }

    fn prepare(&mut self, writings: &[Writing<'_>]) -> Result<()> {
        self.note(writings)?;
        let cluster = &self.job.0.cluster;
        for writing in writings {
            self.slots = self.slots.union(&writing.distinct.reach());
        }
        cluster.begin()?;
        let prepared = writings
            .chunks(MAX_TABLES)
            .try_for_each(|writings| cluster.write_rows(self.write_op(), writings));
        // A server refuses a rank that is lost, but only the coordinator can say why.
        prepared.map_err(|error| match error.kind() {
            ErrorKind::InvalidInput => self
                .job
                .act(Op::Withdraw(Plain {}), &[])
                .err()
                .filter(|cause| cause.kind() == ErrorKind::WorkerLost)
                .unwrap_or(error),
            _ => error,
        })
    }

    fn arrive(&mut self, skip: bool) -> Result<bool> {
        // From here on the coordinator decides what becomes of the gradients.
        let slots = std::mem::take(&mut self.slots).to_bytes();
        let rates = std::mem::take(&mut self.rates)
            .into_iter()
            .map(|(table, lr)| Rate { table, lr })
            .collect();
        let arrived =
            self.job.act(Op::Step(act::Step { txn: self.txn.number, slots, rates, skip }), &[]);
        match arrived {
            Ok((verdict, _)) => Ok(verdict.kind() == Kind::Done),
            Err(error) if error.kind() == ErrorKind::Unavailable => Err(error.in_doubt()),
            Err(error) => Err(error),
        }
    }

    fn apply(&mut self) -> Result<()> {
        let client = self.job.0.cluster.client();
        let slots = std::mem::take(&mut self.slots);
        let scope = Scope::Member(self.job.0.enter.member);
        let pace = self.job.0.is_mine().then(|| self.job.0.liveness.pace_after_step());
        let particulars = Commit { scope: Some(scope), pace, ..Commit::default() };
        txn::commit(client, self.txn, slots, particulars, Duration::ZERO).map(drop)
    }
}

impl Drop for Step {
    /// What this fails to free goes with the rank.
    fn drop(&mut self) {
        txn::abort(self.job.0.cluster.client(), self.txn, self.slots);
    }
}
