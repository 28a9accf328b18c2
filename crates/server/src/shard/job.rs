//! The snapshot of the jobs, which slot 0 keeps for an elected coordinator's successor.

use shardwell_model::{Error, SlotSet};
use shardwell_wire::messages::JobSnapshot;

use super::replication::Replication;
use super::replication::record::Record;
use super::stripes::Stripes;
use crate::transport::reply::{DONE, Outcome, copy};

/// Keeps a newer snapshot, or with serial 0 returns the one that is kept. From then on it refuses
/// coordinators of earlier terms.
pub(crate) fn keep_snapshot(
    stripes: &Stripes,
    replication: &Replication,
    header: JobSnapshot,
    payload: &[u8],
) -> Outcome {
    let slots = SlotSet::from_iter([0]);
    let mut stripe = stripes.write(0);
    stripe.check_leads(&slots)?;
    let (known, kept) = &mut stripe.job_snapshot;
    if header.term < known.term {
        return Err(Error::invalid("a later coordinator has taken over the jobs"));
    }
    if (header.term, header.serial) > (known.term, known.serial) {
        *known = header;
        if header.serial > 0 {
            *kept = payload.into();
        }
    }
    replication.emit(&stripe, &slots, 0, |_| Record::of_job_snapshot(&stripe));
    Ok((DONE, copy(if header.serial == 0 { &stripe.job_snapshot.1 } else { &[] })?))
}
