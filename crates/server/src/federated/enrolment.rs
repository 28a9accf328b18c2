//! Enrols and revokes a federation's clients.

use shardwell_model::limits::MAX_CLIENTS;
use shardwell_model::{Error, ErrorKind};
use shardwell_wire::federated::Enrolments;
use shardwell_wire::table::settings::check_name_of;

use super::federation::Federation;
use super::participant::Enrolled;
use crate::sync::lock;

/// So many are remembered, in case they are sent again.
const KEPT_REVOCATIONS: usize = 256;

impl Federation {
    /// Gives the client's token. It blocks.
    pub(super) fn enroll(&self, name: &str, cluster_token: Option<&str>) -> Result<String, Error> {
        check_name_of("client", name).map_err(Error::invalid)?;
        let mut enrolments = lock(&self.enrolments);
        let old = enrolments.clients.get(name).cloned();
        if old.is_none() && enrolments.clients.len() >= MAX_CLIENTS {
            return Err(Error::invalid(format!("it is at its limit of {MAX_CLIENTS} clients")));
        }
        let mut new = old.clone().unwrap_or_else(shardwell_wire::federated::Enrolment::random);
        let token = new.issue(&self.settings().name, cluster_token);
        if old.as_ref() != Some(&new) {
            self.change(&mut enrolments, |it| _ = it.clients.insert(name.into(), new.clone()))?;
            self.with(|live, _| {
                live.machine.handle_enroll(name);
                live.participants
                    .insert(new.id, Enrolled::new(name, &new))
                    .inspect(|old| old.disconnect());
            });
        }
        Ok(token)
    }

    /// It blocks.
    pub(super) fn revoke(&self, name: &str, revocation: u64) -> Result<(), Error> {
        let mut enrolments = lock(&self.enrolments);
        if enrolments.revocations.contains(&revocation) {
            return Ok(());
        }
        let unknown = || Error::new(ErrorKind::NotFound, format!("{name:?} is not enrolled"));
        let id = enrolments.clients.get(name).ok_or_else(unknown)?.id;
        self.change(&mut enrolments, |it| {
            it.clients.remove(name);
            it.revocations.insert(0, revocation);
            it.revocations.truncate(KEPT_REVOCATIONS);
        })?;
        self.with(|live, now| {
            live.machine.handle_revoke(name, now);
            live.participants.remove(&id).inspect(|enrolled| enrolled.disconnect());
        });
        Ok(())
    }

    /// A change takes effect only once it is saved.
    fn change(
        &self,
        enrolments: &mut Enrolments,
        change: impl Fn(&mut Enrolments),
    ) -> Result<(), Error> {
        if let Some(store) = &self.store {
            let mut changed = enrolments.clone();
            change(&mut changed);
            store.save_clients(&changed)?;
        }
        change(enrolments);
        Ok(())
    }
}
