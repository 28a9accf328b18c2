//! Ends a rank that its program has not ended: by the exit status, or when its handle is dropped.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use shardwell_wire::messages::act::{Op, Plain};

use super::{Job, Shared};
use crate::exit::{self, Writer};
use crate::threads::lock;
use crate::{Error, Options, Result};

impl Job {
    /// Keeps the rank until the process exits. It then finishes if the status is 0, and is given up
    /// if not. That works even after the connection is closed.
    #[doc(hidden)]
    pub fn end_at_exit(&self) {
        let writer = Arc::new(self.clone());
        *lock(&self.caller().watched) = Arc::downgrade(&writer);
        exit::watch(writer);
    }

    /// Has the rank given up at exit for this reason, whatever the status. It works until then.
    #[doc(hidden)]
    pub fn fail_at_exit(&self, why: &str) {
        lock(&self.caller().failure).get_or_insert_with(|| why.into());
    }

    /// Undoes `end_at_exit`.
    pub(super) fn forget_exit(&self) {
        let watched = lock(&self.caller().watched).upgrade();
        if let Some(writer) = watched {
            exit::forget(&*writer);
        }
    }
}

impl Shared {
    /// The steps of a geo rank that this process has made, and not sent.
    fn unsent_steps(&self) -> u64 {
        if self.is_mine() { self.liveness.unsent.load(SeqCst) } else { 0 }
    }

    fn name_rank(&self) -> String {
        format!("rank {} of job {:?}", self.enter.rank, self.settings.name)
    }
}

impl Writer for Job {
    fn options(&self) -> &Options {
        &self.0.cluster.client().options
    }

    fn settle(&self, status: i32) -> Result<()> {
        if status != 0 || self.has_failed() || self.0.unsent_steps() == 0 {
            return Ok(());
        }
        self.send_all().map_err(|error| {
            self.fail_at_exit("could not send its last steps");
            error.within(format_args!("{} could not send its last steps", self.0.name_rank()))
        })
    }

    fn has_failed(&self) -> bool {
        lock(&self.caller().failure).is_some()
    }

    fn end(&self, status: i32) -> Result<()> {
        let failure = lock(&self.caller().failure).take();
        if status == 0
            && failure.is_none()
            && self.0.is_mine()
            && let Ok(mut acts) = self.caller().acts.try_lock()
        {
            self.tell(&mut acts, Op::Finish(Plain {}));
            self.mark_ended();
        }
        self.abandon(&failure.unwrap_or_else(|| format!("exited with status {status}")));
        Ok(())
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        let steps = self.unsent_steps();
        if steps > 0 {
            let rank = self.name_rank();
            let why =
                format!("{rank} was dropped without finish, and {steps} of its steps are lost");
            exit::report_loss(&Error::invalid(why));
        }
    }
}
