//! Opens, lists and drops tables of any kind, at the coordinator.

use shardwell_wire::messages::{self, DropTable, Open, request};
use shardwell_wire::table::settings::check_name;

use super::Cluster;
use crate::transport::{Deadline, Purpose};
use crate::{Error, Result};

impl Cluster {
    /// The tables' names, in ascending order.
    pub fn tables(&self) -> Result<Vec<String>> {
        let deadline = self.begin_with_leases()?;
        let mut state = self.client().state(&deadline)?;
        if state.is_in_doubt() {
            // The coordinator answers any other call only once it knows that its state is current.
            let call = request::Call::ListJobs(messages::ListJobs::default());
            self.client().ask_coordinator(call, Purpose::Read, &deadline)?;
            state = self.client().state(&deadline)?;
        }
        let ready = state.tables.iter().filter(|table| table.filler == 0);
        Ok(ready.map(|table| table.name.clone()).collect())
    }

    /// Removes a table and frees its rows.
    pub fn drop_table(&self, name: &str) -> Result<()> {
        let call = request::Call::DropTable(DropTable { id: self.find(name)?.id });
        self.client().coordinate(call, Purpose::Write, &self.client().deadline()).map(drop)
    }

    /// The table that has this name now.
    pub(crate) fn find(&self, name: &str) -> Result<messages::Table> {
        self.open(Open { name: name.into(), ..Open::default() })
    }

    pub(crate) fn open(&self, open: Open) -> Result<messages::Table> {
        check_name(&open.name).map_err(Error::invalid)?;
        let may_create = open.settings.is_some() || open.schema.is_some();
        let purpose = if may_create { Purpose::Write } else { Purpose::Read };
        let deadline = self.begin_with_leases()?;
        let changed = self.client().coordinate(request::Call::Open(open), purpose, &deadline)?;
        changed.table.ok_or_else(|| Error::unexpected("a table"))
    }

    /// Begins a call whose outcome depends on which temporary tables this process holds.
    pub(crate) fn begin_with_leases(&self) -> Result<Deadline> {
        let deadline = self.begin()?;
        self.leases().flush(&deadline)?;
        Ok(deadline)
    }
}
