//! The coordinator's side of one attempt: it passes keys and shares on, and gathers what unmasks
//! the sum. Its caller decides when a stage ends, and who has dropped out by then.

use std::collections::BTreeMap;

use chacha20::ChaCha20Rng;
use rand::seq::SliceRandom;
use shardwell_wire::federated::exchange::Step;
use shardwell_wire::federated::turn::{self, Roster, Survivors};
use shardwell_wire::federated::{PublicKeys, Shares};

use super::graph::Graph;
use super::{SEALED_BYTES, SHARE_BYTES, Secret, Secrets};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Stage {
    Keys,
    Shares,
    Updates,
    Unmasking,
}

#[derive(Clone, Default)]
pub(super) struct Seat {
    pub(super) keys: PublicKeys,
    /// For its neighbours, once it has dealt them.
    sealed: Option<Shares>,
    /// Its update is in the sum.
    pub(super) survives: bool,
    /// Of its seed if it survives, and otherwise of its key. It is absent if that is not needed.
    pub(super) revealed: Option<Vec<Vec<u8>>>,
    has_revealed: bool,
}

pub(crate) struct Exchange {
    pub(crate) stage: Stage,
    threshold: usize,
    graph: Graph,
    positions: BTreeMap<String, u32>,
    seats: Vec<Seat>,
    survivors: u32,
    /// The shares that are still needed.
    lacking: usize,
}

impl Exchange {
    pub(crate) fn new(threshold: u32) -> Self {
        Self {
            stage: Stage::Keys,
            threshold: threshold as usize,
            graph: Graph::default(),
            positions: BTreeMap::new(),
            seats: Vec::new(),
            survivors: 0,
            lacking: 0,
        }
    }

    fn seat(&self, name: &str) -> Option<&Seat> {
        self.positions.get(name).map(|&position| &self.seats[position as usize])
    }

    /// Whether a client has done its part of the stage.
    pub(crate) fn has_heard(&self, name: &str) -> bool {
        self.seat(name).is_some_and(|seat| match self.stage {
            Stage::Keys => true,
            Stage::Shares => seat.sealed.is_some(),
            Stage::Updates => false,
            Stage::Unmasking => seat.has_revealed,
        })
    }

    /// After an error, the client cannot go on in this attempt.
    pub(crate) fn handle(&mut self, name: &str, step: &Step) -> Result<(), &'static str> {
        let position = self.positions.get(name).copied();
        match (step, position) {
            (Step::Keys(keys), _)
                if [&keys.sealing, &keys.masking]
                    .iter()
                    .any(|it| it.len() != size_of::<Secret>()) =>
            {
                return Err("its keys are unsound");
            }
            (Step::Keys(keys), None) if self.stage == Stage::Keys => {
                self.positions.insert(name.into(), self.seats.len() as u32);
                self.seats.push(Seat { keys: keys.clone(), ..Seat::default() });
            }
            (Step::Keys(keys), Some(at)) if self.stage == Stage::Keys => {
                self.seats[at as usize].keys = keys.clone()
            }
            (Step::Keys(keys), Some(at)) if self.seats[at as usize].keys != *keys => {
                return Err("it lost its keys");
            }
            (Step::Sealed(sealed), Some(at)) if self.stage == Stage::Shares => {
                let is_sound =
                    |other| sealed.of.get(&other).is_some_and(|it| it.len() == SEALED_BYTES);
                if sealed.of.len() != self.graph.degree || !self.graph.neighbours(at).all(is_sound)
                {
                    return Err("its shares are unsound");
                }
                self.seats[at as usize].sealed.get_or_insert_with(|| sealed.clone());
            }
            (Step::Revealed(shares), Some(at)) if self.stage == Stage::Unmasking => {
                self.take_revealed(at, shares)
            }
            _ => {}
        }
        Ok(())
    }

    fn take_revealed(&mut self, holder: u32, shares: &Shares) {
        let seat = &mut self.seats[holder as usize];
        if !seat.survives || std::mem::replace(&mut seat.has_revealed, true) {
            return;
        }
        for owner in self.graph.neighbours(holder).chain([holder]) {
            let known = self.seats[owner as usize].revealed.as_mut();
            if let Some(known) = known.filter(|known| known.len() < self.graph.shares)
                && let Some(share) = shares.of.get(&owner).filter(|it| it.len() == SHARE_BYTES)
            {
                known.push(share.clone());
                self.lacking -= 1;
            }
        }
    }

    /// The answer to a client's step, once its stage has ended.
    pub(crate) fn poll(&self, name: &str, step: &Step) -> Option<turn::Step> {
        let position = *self.positions.get(name)?;
        let neighbours = self.graph.neighbours(position).map(|at| (at, &self.seats[at as usize]));
        Some(match step {
            Step::Keys(_) if self.stage > Stage::Keys => turn::Step::Roster(Roster {
                members: self.graph.members as u32,
                position,
                neighbours: neighbours.map(|(at, seat)| (at, seat.keys.clone())).collect(),
            }),
            Step::Sealed(_) if self.stage > Stage::Shares => {
                let sealed = |(at, seat): (u32, &Seat)| {
                    Some((at, seat.sealed.as_ref()?.of[&position].clone()))
                };
                turn::Step::Sealed(Shares { of: neighbours.filter_map(sealed).collect() })
            }
            Step::IsReady(_) if self.stage == Stage::Unmasking => {
                turn::Step::Survivors(Survivors {
                    count: self.survivors,
                    neighbours: neighbours
                        .filter(|(_, seat)| seat.survives)
                        .map(|it| it.0)
                        .collect(),
                })
            }
            _ => return None,
        })
    }

    /// Ends the stage of keys or of shares. Those that remain have done their part, and are at least
    /// as many as the threshold.
    pub(crate) fn go_on(&mut self, remains: impl Fn(&str) -> bool, random: &mut ChaCha20Rng) {
        if self.stage == Stage::Keys {
            let mut members =
                Vec::from_iter(self.positions.iter().filter(|(name, _)| remains(name)));
            members.shuffle(random);
            self.seats = members.iter().map(|(_, at)| self.seats[**at as usize].clone()).collect();
            self.positions = members.into_iter().map(|(name, _)| name.clone()).zip(0..).collect();
            self.graph = Graph::new(self.seats.len(), self.threshold);
            self.stage = Stage::Shares;
        } else {
            let gone = self.positions.iter().filter(|(name, _)| !remains(name));
            gone.for_each(|(_, &at)| self.seats[at as usize].sealed = None);
            self.stage = Stage::Updates;
        }
    }

    /// Returns false if the survivors' shares would give less than their sum, or more.
    pub(crate) fn begin_unmasking(&mut self, survives: impl Fn(&str) -> bool) -> bool {
        for (name, &position) in &self.positions {
            self.seats[position as usize].survives = survives(name);
        }
        let all = 0..self.seats.len() as u32;
        let survivors = Vec::from_iter(all.clone().filter(|&at| self.seats[at as usize].survives));
        for owner in all {
            let holders = self.graph.neighbours(owner).chain([owner]);
            let holders = holders.filter(|&at| self.seats[at as usize].survives).count();
            if holders > 0 && self.seats[owner as usize].sealed.is_some() {
                if holders < self.graph.shares {
                    return false;
                }
                self.seats[owner as usize].revealed = Some(Vec::new());
                self.lacking += self.graph.shares;
            }
        }
        self.survivors = survivors.len() as u32;
        self.stage = Stage::Unmasking;
        self.graph.hides(survivors.len(), self.threshold) && self.graph.connects(&survivors)
    }

    pub(crate) fn has_enough(&self) -> bool {
        self.lacking == 0
    }

    pub(crate) fn secrets(&self, ticket: u64) -> Secrets {
        let seat = |it: &Seat| Seat {
            keys: it.keys.clone(),
            sealed: None,
            revealed: it.revealed.clone(),
            ..*it
        };
        Secrets { ticket, graph: self.graph, seats: self.seats.iter().map(seat).collect() }
    }
}
