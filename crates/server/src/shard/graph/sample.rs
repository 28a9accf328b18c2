//! Answers a sample, on all cores if it is large.

use shardwell_model::Error;
use shardwell_model::limits::MAX_DRAWS;
use shardwell_store::{Graph, Page};
use shardwell_wire::graph::gather::Ragged;
use shardwell_wire::messages::Found;
use shardwell_wire::messages::graph_read::Sample;

use super::read::{Reader, found};
use crate::shard::workers::spread;
use crate::transport::reply::Outcome;

/// The inputs that one thread samples for at a time.
const SHARE_INPUTS: usize = 256;

impl Reader<'_> {
    pub(super) fn sample(&self, sample: Sample, payload: &[u8]) -> Outcome {
        if sample.replace && sample.k.is_some_and(|k| k > MAX_DRAWS) {
            return Err(Error::invalid(format!("k is at most {MAX_DRAWS} with replacement")));
        }
        let key = &self.keys[0];
        let edges = self.edge_set().filter(|edges| !edges.blank);
        let wanted = match edges {
            Some(edges) if sample.labelled => [edges.has_ids, edges.has_times],
            _ => [false; 2],
        };
        let excluded = self.read.set.as_chunks().0;
        if sample.temporal.is_some() {
            if let Some(edge_type) =
                edges.filter(|it| !it.has_times).and_then(|it| it.edge_type.as_ref())
            {
                return Err(Error::invalid(format!("the edges of {edge_type} have no times")));
            }
            self.in_shares::<3>(sample, payload, |graph, inputs, page, out| {
                graph.sample_labelled(key, sample, excluded, wanted, inputs, page, out);
            })
        } else if wanted[0] || !excluded.is_empty() {
            self.in_shares::<2>(sample, payload, |graph, inputs, page, out| {
                graph.sample_labelled(key, sample, excluded, wanted, inputs, page, out);
            })
        } else {
            self.in_shares(sample, payload, |graph, inputs, page, out| {
                graph.sample(key, sample, inputs, page, out);
            })
        }
    }

    fn in_shares<const N: usize>(
        &self,
        sample: Sample,
        payload: &[u8],
        draw: impl Fn(&Graph, &[[i64; N]], &mut Page, &mut Ragged<i64>) + Sync,
    ) -> Outcome {
        let inputs = self.inputs(payload)?;
        let share = |inputs, page: &mut Page| {
            let mut out = Ragged::default();
            draw(&self.graph.read(), self.led(inputs)?, page, &mut out);
            Ok::<_, Error>(out)
        };
        if sample.k.is_some() && inputs.len() > SHARE_INPUTS && self.read.skip == 0 {
            // `most_inputs` has seen to it that all fits.
            let shares = spread(inputs.chunks(SHARE_INPUTS).collect(), |inputs| {
                share(inputs, &mut Page { skip: 0, most: usize::MAX, unfinished: false })
            });
            return found(Found::default(), shares.into_iter().collect::<Result<_, _>>()?);
        }
        let mut page = self.page();
        let out = share(inputs, &mut page)?;
        found(Found { unfinished: page.unfinished, ..Found::default() }, vec![out])
    }
}
