//! A client's side of one attempt. Its methods come in the protocol's order.

use std::collections::BTreeMap;

use chacha20::ChaCha20Rng;
use rand::{RngExt, SeedableRng};
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use shardwell_model::limits::MAX_CLIENTS;
use shardwell_wire::federated::turn::{Roster, Survivors};
use shardwell_wire::federated::{PublicKeys, Shares, Upload};
use vsss_rs::Gf256;
use x25519_dalek::{PublicKey, StaticSecret};

use super::graph::Graph;
use super::masks::{Mask, Streams, agree, derive};
use super::words::{self, COUNT, EXAMPLES, TABLE, UNCLIPPED, WEIGHT};
use super::{SHARE_BYTES, Secret, metric_table};
use crate::Rules;
use crate::update::{CHUNK, Decoder, Parts, Piece};

pub struct Member {
    ticket: u64,
    threshold: usize,
    random: ChaCha20Rng,
    sealing: StaticSecret,
    masking: StaticSecret,
    /// Of its own mask.
    seed: Secret,
    graph: Graph,
    position: u32,
    /// By position: what it has agreed with each for the shares, and its mask with each.
    neighbours: BTreeMap<u32, (Secret, Mask)>,
    /// By position, its own included: its share of each one's seed, and then of that one's key.
    held: BTreeMap<u32, Vec<u8>>,
}

/// Each key seals one message, so all can have the same nonce.
fn seal_of(shared: &Secret, ticket: u64, from: u32, to: u32) -> (LessSafeKey, Nonce) {
    let key = UnboundKey::new(&CHACHA20_POLY1305, &derive(shared, "shares", ticket, [from, to]));
    (
        LessSafeKey::new(key.expect("it is as long as a key")),
        Nonce::assume_unique_for_key([0; NONCE_LEN]),
    )
}

impl Member {
    /// `entropy` must be secret, and new.
    pub fn new(ticket: u64, threshold: u32, entropy: Secret) -> Self {
        let mut random = ChaCha20Rng::from_seed(entropy);
        let [sealing, masking, seed]: [Secret; 3] = random.random();
        Self {
            ticket,
            threshold: threshold as usize,
            random,
            sealing: sealing.into(),
            masking: masking.into(),
            seed,
            graph: Graph::default(),
            position: 0,
            neighbours: BTreeMap::new(),
            held: BTreeMap::new(),
        }
    }

    pub fn keys(&self) -> PublicKeys {
        let public = |secret| PublicKey::from(secret).as_bytes().to_vec();
        PublicKeys { sealing: public(&self.sealing), masking: public(&self.masking) }
    }

    /// Shares its secrets among its neighbours.
    pub fn deal(&mut self, roster: &Roster) -> Result<Shares, String> {
        let Roster { members, position, neighbours } = roster;
        let members = *members as usize;
        if !(self.threshold.max(2)..=MAX_CLIENTS).contains(&members) || !self.held.is_empty() {
            return Err(format!(
                "{members} clients take part, and the threshold is {}",
                self.threshold
            ));
        }
        self.graph = Graph::new(members, self.threshold);
        self.position = *position % members as u32;
        let mut split = |secret: &Secret| {
            Gf256::split_bytes(self.graph.shares, self.graph.degree + 1, secret, &mut self.random)
                .map_err(|error| format!("its secrets cannot be shared: {error}"))
        };
        let pairs = split(&self.seed)?.into_iter().zip(split(self.masking.as_bytes())?);
        let mut shares = pairs.map(|(of_seed, of_key)| [of_seed, of_key].concat());
        self.held.extend(shares.next().map(|own| (self.position, own)));
        let mut sealed = Shares::default();
        for (other, mut share) in self.graph.neighbours(self.position).zip(shares) {
            let agreed = neighbours.get(&other).and_then(|keys| {
                agree(&self.sealing, &keys.sealing).zip(agree(&self.masking, &keys.masking))
            });
            let (sealing, masking) = agreed.ok_or("a neighbour's keys are missing or unsound")?;
            let (key, nonce) = seal_of(&sealing, self.ticket, self.position, other);
            key.seal_in_place_append_tag(nonce, Aad::empty(), &mut share).expect("it is short");
            sealed.of.insert(other, share);
            let mask = Mask::pairwise(&masking, self.ticket, self.position, other);
            self.neighbours.insert(other, (sealing, mask));
        }
        Ok(sealed)
    }

    /// Takes the shares of the neighbours that are still there.
    pub fn receive(&mut self, sealed: Shares) -> Result<(), String> {
        self.neighbours.retain(|other, _| sealed.of.contains_key(other));
        for (other, mut bytes) in sealed.of {
            let opened = self.neighbours.get(&other).and_then(|(sealing, _)| {
                let (key, nonce) = seal_of(sealing, self.ticket, other, self.position);
                key.open_in_place(nonce, Aad::empty(), &mut bytes).ok()
            });
            let share = opened.filter(|share| share.len() == 2 * SHARE_BYTES);
            self.held.insert(other, share.ok_or("a neighbour's shares cannot be opened")?.to_vec());
        }
        if self.held.len() < self.graph.shares.max(2) {
            return Err(format!("only {} of its neighbours are left", self.neighbours.len()));
        }
        Ok(())
    }

    /// Writes the masked update, and leaves only the metrics' names in `upload`. No two different
    /// results may be sent, since their difference would show.
    pub(crate) fn mask(
        &self,
        rules: &Rules,
        decoder: &mut Decoder<'_>,
        model: &Parts<'_>,
        norm: f64,
        upload: &mut Upload,
        out: &mut [u64],
    ) -> Result<(), String> {
        let own = Mask::own(&self.seed, self.ticket, self.position);
        let masks = Vec::from_iter(self.neighbours.values().map(|(_, mask)| *mask).chain([own]));
        let mut streams = Streams::new(&masks);
        let limit = words::limit(self.graph.members);
        let (weight, caps, units) =
            (rules.weight(upload.examples), rules.caps(norm), words::units(rules));
        let (numbers, tail) = out.split_at_mut(rules.layout.numbers());
        for piece in Piece::all(rules.layout, CHUNK) {
            let factor = weight as f64 * piece.pick(caps) * piece.pick(units);
            let changes = decoder.decode(model, &piece).expect("it is in memory");
            let out = &mut numbers[piece.numbers.clone()];
            if !words::quantize(changes, factor, limit, rules.is_private(), out) {
                let at =
                    changes.iter().position(|it| it.abs() * factor + 0.5 >= limit).unwrap_or(0);
                return Err(format!(
                    "its change to {:?} times its {weight} examples is over {:.1e}, and would overflow the secure sum; set max_examples or max_norm",
                    decoder.tensor_at(piece.numbers.start + at).name,
                    limit / piece.pick(units),
                ));
            }
            streams.apply(out);
        }
        if upload.examples as f64 >= limit {
            return Err("its examples would overflow the secure sum".into());
        }
        tail.fill(0);
        tail[COUNT] = 1;
        tail[WEIGHT] = weight;
        tail[EXAMPLES] = std::mem::replace(&mut upload.examples, 1);
        if rules.settings.privacy.is_some_and(|privacy| privacy.clip_quantile.is_some()) {
            tail[UNCLIPPED] = rules.vote(norm) as u64;
        }
        metric_table::write(&upload.metrics, weight, self.ticket, limit, &mut tail[TABLE..])?;
        upload.metrics.values_mut().for_each(|value| *value = 0.0);
        streams.apply(tail);
        Ok(())
    }

    /// It ends the member, since two answers could give both secrets of one neighbour.
    pub fn reveal(self, survivors: &Survivors) -> Result<Shares, String> {
        let survives =
            |other: &u32| *other == self.position || survivors.neighbours.contains(other);
        let seen = self.held.keys().filter(|other| survives(other)).count();
        let unseen = self.graph.members - 1 - self.graph.degree;
        let count = (survivors.count as usize).min(seen + unseen);
        if count < self.threshold {
            return Err(format!(
                "the sum has {count} updates, and the threshold is {}",
                self.threshold
            ));
        }
        let share = |(other, both): (&u32, &Vec<u8>)| {
            let (of_seed, of_key) = both.split_at(SHARE_BYTES);
            (*other, if survives(other) { of_seed } else { of_key }.to_vec())
        };
        Ok(Shares { of: self.held.iter().map(share).collect() })
    }
}
