//! A table's description, which the versions of the state share for as long as it is unchanged.

use std::ops::Deref;
use std::sync::Arc;

use prost::bytes::{Buf, BufMut};
use prost::encoding::{DecodeContext, WireType};
use prost::{DecodeError, Message};

use super::Table;

/// It is encoded as its `Table` is. Copying it, or comparing it with a copy, touches only a pointer.
#[derive(Clone, Debug, Default)]
pub struct SharedTable(Arc<Table>);

impl SharedTable {
    /// Copies the table first if another state has it too.
    pub fn make_mut(&mut self) -> &mut Table {
        Arc::make_mut(&mut self.0)
    }

    pub fn to_table(&self) -> Table {
        Table::clone(self)
    }
}

impl From<Table> for SharedTable {
    fn from(table: Table) -> Self {
        Self(Arc::new(table))
    }
}

impl Deref for SharedTable {
    type Target = Table;

    fn deref(&self) -> &Table {
        &self.0
    }
}

impl PartialEq for SharedTable {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || self.0 == other.0
    }
}

impl Message for SharedTable {
    fn encode_raw(&self, buffer: &mut impl BufMut) {
        self.0.encode_raw(buffer);
    }

    fn merge_field(
        &mut self,
        tag: u32,
        wire_type: WireType,
        buffer: &mut impl Buf,
        context: DecodeContext,
    ) -> Result<(), DecodeError> {
        self.make_mut().merge_field(tag, wire_type, buffer, context)
    }

    fn encoded_len(&self) -> usize {
        self.0.encoded_len()
    }

    fn clear(&mut self) {
        self.make_mut().clear();
    }
}
