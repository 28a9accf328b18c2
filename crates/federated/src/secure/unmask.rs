//! From the sum of the masked updates to that of the updates.

use std::collections::BTreeSet;

use bytemuck::cast_slice_mut;
use multiversion::multiversion;
use vsss_rs::Gf256;
use x25519_dalek::StaticSecret;

use super::exchange::Seat;
use super::graph::Graph;
use super::masks::{Mask, Streams, agree};
use super::words::{self, COUNT, EXAMPLES, TABLE, UNCLIPPED, WEIGHT};
use super::{Secret, metric_table};
use crate::Rules;
use crate::metrics::{Sums, Totals};
use crate::update::{CHUNK, Piece};

const UNSOUND: &str = "the masks did not cancel, so some client has not followed the protocol";

/// Enough shares of all that is needed.
pub(crate) struct Secrets {
    pub(super) ticket: u64,
    pub(super) graph: Graph,
    pub(super) seats: Vec<Seat>,
}

impl Secrets {
    /// Those that take the others out of the sum.
    fn masks(&self) -> Option<Vec<Mask>> {
        let mut masks = Vec::new();
        for (position, seat) in (0..).zip(&self.seats) {
            let Some(shares) = &seat.revealed else { continue };
            let secret = Secret::try_from(Gf256::combine_bytes(shares).ok()?).ok()?;
            if seat.survives {
                masks.push(Mask::own(&secret, self.ticket, position).negated());
                continue;
            }
            let key = StaticSecret::from(secret);
            for other in self.graph.neighbours(position) {
                if let Seat { survives: true, keys, .. } = &self.seats[other as usize] {
                    masks.push(Mask::pairwise(
                        &agree(&key, &keys.masking)?,
                        self.ticket,
                        position,
                        other,
                    ));
                }
            }
        }
        Some(masks)
    }

    /// Leaves the weighted sums of the changes in `sums`, and gives the totals, the sums of the
    /// metrics with these names, and the examples.
    pub(crate) fn unmask(
        &self,
        rules: &Rules,
        sums: &mut Vec<f64>,
        names: &BTreeSet<String>,
    ) -> Result<(Totals, Sums, u64), String> {
        let mut streams = Streams::new(&self.masks().ok_or(UNSOUND)?);
        let units = words::units(rules);
        for piece in Piece::all(rules.layout, CHUNK) {
            let sums = &mut sums[piece.numbers.clone()];
            streams.apply(cast_slice_mut(sums));
            from_fixed(sums, piece.pick(units).recip());
        }
        let tail = cast_slice_mut::<_, u64>(&mut sums[rules.layout.numbers()..]);
        streams.apply(tail);
        let survivors = self.seats.iter().filter(|seat| seat.survives).count() as u64;
        if tail[COUNT] != survivors || tail[WEIGHT] < survivors {
            return Err(UNSOUND.into());
        }
        let metrics = metric_table::read(names.clone(), self.ticket, &mut tail[TABLE..]);
        let examples = tail[EXAMPLES];
        let totals =
            Totals { weights: [tail[WEIGHT] as f64; 2], unclipped: tail[UNCLIPPED] as i64 as f64 };
        sums.truncate(rules.layout.numbers());
        Ok((totals, metrics, examples))
    }
}

#[multiversion(targets = "simd")]
fn from_fixed(sums: &mut [f64], step: f64) {
    sums.iter_mut().for_each(|sum| *sum = sum.to_bits() as i64 as f64 * step);
}
