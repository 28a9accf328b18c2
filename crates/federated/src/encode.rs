//! From a client's model, examples and metrics to what it sends.

use bytemuck::cast_slice_mut;
use shardwell_memory::{Buffer, OutOfMemory};
use shardwell_wire::federated::Upload;

use crate::update::{Decoder, Format, Parts, write_changes};
use crate::{Member, Rules};

/// An update's bytes, unless they are the model's own, or else what is wrong with it.
pub type Encoded = Result<Option<Buffer<u8>>, String>;

impl Rules {
    /// Takes out of `upload` what privacy keeps on the client.
    pub fn withhold(&self, upload: &mut Upload) {
        if self.is_private() {
            upload.metrics = self.disclosed(&upload.metrics);
            upload.examples = 1;
        }
    }

    /// Encodes the change from `base` to `model`, and takes out of `upload` what masks hide.
    /// The checks run here too, since rounding or masks would hide a flaw from the coordinator.
    pub fn encode(
        &self,
        base: &[f32],
        model: &Parts<'_>,
        upload: &mut Upload,
        member: Option<&Member>,
    ) -> Result<Encoded, OutOfMemory> {
        let format = Format::of(self);
        if !format.needs_base() {
            return Ok(Ok(None));
        }
        let mut decoder = Decoder::new(self, Format::plain(self.layout), base);
        let mut bytes = Buffer::<u8>::dirty(format.bytes())?;
        let written = decoder.inspect(model).expect("it is in memory").and_then(|norm| {
            if !format.is_masked {
                return write_changes(format, &mut decoder, model, &mut bytes);
            }
            let member = member.expect("a secure task has keys");
            member.mask(self, &mut decoder, model, norm, upload, cast_slice_mut(&mut bytes))
        });
        Ok(written.map(|()| Some(bytes)))
    }
}
