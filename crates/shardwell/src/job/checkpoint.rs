//! Saves and restores that all ranks call, and that one of them carries out while the rest wait.

use prost::Message;
use shardwell_wire::messages::act::{Conclusion, Op};
use shardwell_wire::messages::progress::End;
use shardwell_wire::messages::verdict::Kind;
use shardwell_wire::messages::{self, Progress, Verdict};

use super::Job;
use crate::{Checkpoint, Error, RestoreOptions, Result, SaveOptions, memory};

impl Job {
    /// Saves once, when every unfinished rank has called this: an exact cut between steps. After
    /// `finish`, it waits until all have finished. The options are those of the lowest rank there.
    pub fn save(&self, url: &str, options: SaveOptions<'_>) -> Result<Checkpoint> {
        self.send_all()?;
        let (verdict, _) = self.act(Op::Save(url.into()), &[])?;
        let summary = match verdict.kind() {
            Kind::Lead => {
                self.conclude(self.0.cluster.save_steps(url, options, verdict.all_steps), false)?.0
            }
            _ => outcome(&verdict)?,
        };
        Ok(Checkpoint::new(summary, memory::copied(options.extra)?))
    }

    /// Restores once, when every unfinished rank has called this, and brings back the steps.
    ///
    /// A rank that has come back to a job which went on without it gets `None`: the tables are live.
    pub fn restore(&self, url: &str, options: RestoreOptions<'_>) -> Result<Option<Checkpoint>> {
        self.send_all()?;
        let (verdict, _) = self.act(Op::Restore(url.into()), &[])?;
        let (summary, extra, steps) = match verdict.kind() {
            Kind::Skipped => return Ok(None),
            Kind::Lead => {
                let mut extra = Vec::new();
                let restored =
                    self.0.cluster.restore_summary(url, options).map(|(summary, its_extra)| {
                        extra = its_extra;
                        summary
                    });
                let (summary, steps) = self.conclude(restored, true)?;
                (summary, extra, steps)
            }
            _ => {
                let summary = outcome(&verdict)?;
                let only_extra = RestoreOptions {
                    tables: Some(&[]),
                    number: Some(summary.number),
                    ..RestoreOptions::default()
                };
                let extra = (summary.extra_bytes > 0)
                    .then(|| self.0.cluster.restore_summary(url, only_extra));
                (summary, extra.transpose()?.unwrap_or_default().1, verdict.steps)
            }
        };
        if summary.number == 0 {
            return Ok(None);
        }
        self.0.liveness.set_steps(steps);
        self.caller().geo.iter().for_each(|geo| geo.forget());
        Ok(Some(Checkpoint::new(summary, extra)))
    }

    /// Tells the others how it went, and gives this rank's steps too.
    fn conclude(
        &self,
        result: Result<messages::Checkpoint>,
        restored: bool,
    ) -> Result<(messages::Checkpoint, u64)> {
        let steps = result.iter().filter(|_| restored).flat_map(|it| it.steps.clone()).collect();
        let end = Some(
            result
                .clone()
                .map_or_else(|error| End::Failed(error.to_refusal().into()), End::Checkpoint),
        );
        let outcome = Progress { end, ..Progress::default() }.encode_to_vec();
        let told = self.act(Op::Conclude(Conclusion { outcome, steps }), &[]);
        Ok((result?, told?.0.steps))
    }
}

fn outcome(verdict: &Verdict) -> Result<messages::Checkpoint> {
    match Progress::decode(&*verdict.outcome).ok().and_then(|it| it.end) {
        Some(End::Checkpoint(summary)) => Ok(summary),
        Some(End::Failed(refusal)) => Err(refusal.into()),
        _ => Err(Error::unexpected("a checkpoint")),
    }
}
