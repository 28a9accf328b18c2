//! A federation's settings, and then any messages among a coordinator, a driver and four clients.
//! Honest steps between them carry secure aggregation into each of its stages.
#![no_main]

use std::sync::Arc;
use std::time::Duration;

use bytemuck::{cast_slice, cast_slice_mut};
use prost::Message;
use shardwell_federated::{
    Admission, Aggregator, Format, Instruction, Member, Parts, Rounds, Source, Worth, begin_state,
    check_model,
};
use shardwell_fuzz::Aligned;
use shardwell_wire::federated::exchange::Step;
use shardwell_wire::federated::participant_call::Action;
use shardwell_wire::federated::round_event::Event;
use shardwell_wire::federated::{
    Ask, Drive, Ledger, ParticipantCall, Plan, Settings, Turn, Upload, turn,
};

const NAMES: [&str; 4] = ["a", "b", "c", "d"];

struct Update(Aligned);

impl Source for Update {
    fn read<'a>(
        &'a self,
        bytes: std::ops::Range<usize>,
        _: &'a mut [u8],
    ) -> std::io::Result<&'a [u8]> {
        Ok(&self.0.bytes()[bytes])
    }
}

struct World {
    machine: Rounds,
    aggregator: (u64, Aggregator<Update>),
    state: Vec<u64>,
    /// Each client's ticket, secrets and last step.
    members: [Option<(u64, Member, Step)>; NAMES.len()],
    now: Duration,
}

impl World {
    fn state(&self) -> &[f32] {
        &cast_slice(&self.state)[..self.machine.settings().state_words()]
    }

    fn drive(&mut self, drive: &Drive) {
        if let Some(Event::Offer(offer)) = self.machine.handle_drive(drive, self.now) {
            let join = offer.candidates.into_iter().map(|it| (it.name, String::new())).collect();
            self.machine
                .handle_plan(Plan { serial: offer.serial, join, ..Plan::default() }, self.now)
                .unwrap();
        }
    }

    fn upload(&mut self, name: &str, upload: &Upload, bytes: &[u8]) -> Option<()> {
        let rules = self.machine.rules_of(name, upload.ticket)?.clone();
        let bytes = Vec::from_iter(
            bytes.iter().chain(&[0]).copied().cycle().take(Format::of(&rules).bytes()),
        );
        let update = Update(Aligned::new(&bytes));
        let norm = rules.inspect(self.state(), &update).unwrap().ok()?;
        let serial = self.machine.serial();
        self.machine
            .handle_update(name, upload, self.now)
            .ok()
            .filter(|&it| it == Admission::Now)?;
        if std::mem::replace(&mut self.aggregator.0, serial) != serial {
            self.aggregator.1.clear();
        }
        let worth = Worth { examples: upload.examples, staleness: 1, norm };
        self.aggregator.1.add(&rules, cast_slice(&self.state), name, update, worth).ok()
    }

    /// The client's next step, on the coordinator's answer or on a `forged` one.
    fn step(&mut self, at: usize, forged: Option<turn::Step>) -> Option<()> {
        let name = NAMES[at];
        let Some((ticket, mut member, step)) = self.members[at].take() else {
            self.machine.handle_ask(name, &Ask::default(), self.now);
            let Instruction::Join { ticket, rules, .. } = self.machine.poll_instruction(name)?
            else {
                return None;
            };
            if !rules.settings.is_secure() {
                return self.submit(name, None);
            }
            let member = Member::new(ticket, rules.settings.threshold, [at as u8; 32]);
            let step = Step::Keys(member.keys());
            self.members[at] = Some((ticket, member, step));
            return None;
        };
        self.machine.handle_exchange(name, ticket, &step, self.now);
        let step = match (forged.or(self.machine.poll_turn(name, ticket, &step)), step) {
            (Some(turn::Step::Roster(roster)), Step::Keys(_)) => {
                Step::Sealed(member.deal(&roster).ok()?)
            }
            (Some(turn::Step::Sealed(sealed)), Step::Sealed(_)) => {
                member.receive(sealed).ok()?;
                self.submit(name, Some(&member)).map(|()| Step::IsReady(true))?
            }
            (Some(turn::Step::Survivors(survivors)), Step::IsReady(_)) => {
                let revealed = Step::Revealed(member.reveal(&survivors).ok()?);
                self.machine.handle_exchange(name, ticket, &revealed, self.now);
                return None;
            }
            (None, step) => step,
            _ => return None,
        };
        self.members[at] = Some((ticket, member, step));
        None
    }

    fn submit(&mut self, name: &str, member: Option<&Member>) -> Option<()> {
        let Instruction::Join { ticket, round, rules, .. } = self.machine.poll_instruction(name)?
        else {
            return None;
        };
        let mut upload = Upload {
            ticket,
            round,
            examples: 3,
            metrics: [("loss".into(), 0.5)].into(),
            ..Upload::default()
        };
        let model = cast_slice::<_, u8>(&self.state()[..rules.layout.words()]);
        let encoded = rules
            .encode(self.state(), &Parts::new(vec![model]), &mut upload, member)
            .unwrap()
            .ok()?;
        let bytes = encoded.as_deref().unwrap_or(model).to_vec();
        self.upload(name, &upload, &bytes)
    }

    /// Its tickets and rounds are counted from the current ones, so that they are easy to hit.
    fn call(&mut self, name: &str, action: Action, bytes: &[u8]) {
        let serial = self.machine.serial();
        match action {
            Action::Ask(ask) => self.machine.handle_ask(
                name,
                &Ask { done: ask.done.wrapping_add(serial), ..ask },
                self.now,
            ),
            Action::Upload(mut upload) => {
                upload.ticket = upload.ticket.wrapping_add(serial);
                upload.round = upload.round.wrapping_add(self.machine.completed());
                self.upload(name, &upload, bytes);
            }
            Action::Exchange(exchange) => exchange.step.iter().for_each(|step| {
                self.machine.handle_exchange(
                    name,
                    exchange.ticket.wrapping_add(serial),
                    step,
                    self.now,
                );
                self.machine.poll_turn(name, serial, step);
            }),
            Action::Fetch(_) => {}
        }
    }

    /// Whatever has been accepted must leave a sound model.
    fn close(&mut self) {
        self.machine.handle_conclusion(self.machine.serial());
        let Some(closing) = self.machine.poll_closing() else { return };
        if self.aggregator.0 != self.machine.serial() {
            self.aggregator.1.clear();
        }
        let old = self.state.clone();
        let words = self.machine.settings().state_words();
        let new = &mut cast_slice_mut(&mut self.state)[..words];
        let closed = self.aggregator.1.conclude(closing, &cast_slice(&old)[..words], new).unwrap();
        check_model(self.machine.settings(), self.state()).unwrap();
        self.machine.handle_closed(closed.map_err(shardwell_model::Error::invalid), self.now);
        assert!(self.machine.spending().is_none_or(|it| it.epsilon >= 0.0 && it.clip > 0.0));
    }
}

fn next<M: Message + Default>(input: &mut &[u8]) -> Option<M> {
    M::decode_length_delimited(input).ok()
}

fn run(mut input: &[u8]) -> Option<()> {
    let settings: Arc<Settings> = next(&mut input)
        .filter(|it: &Settings| it.check().is_ok() && it.state_words() < 2000)?
        .into();
    let mut state = vec![0; settings.state_words().div_ceil(2)];
    begin_state(&settings, &mut cast_slice_mut(&mut state)[..settings.state_words()]);
    let machine =
        Rounds::new(settings, Ledger::default(), NAMES.map(String::from), [0; 32], Duration::ZERO);
    let mut world = World {
        machine,
        aggregator: Default::default(),
        state,
        members: Default::default(),
        now: Duration::ZERO,
    };
    for _ in 0..200 {
        let byte = *input.split_off_first()? as usize;
        let at = byte % NAMES.len();
        match byte / NAMES.len() % 8 {
            0 | 1 => _ = world.step(at, None),
            2 => _ = world.step(at, next::<Turn>(&mut input)?.step),
            3 => world.call(NAMES[at], next::<ParticipantCall>(&mut input)?.action?, input),
            4 => world.drive(&Drive { round: world.machine.completed() + 1, ..next(&mut input)? }),
            5 if at == 0 => world
                .machine
                .begin_replacing()
                .into_iter()
                .for_each(|_| world.machine.handle_replaced(true)),
            5 => world.machine.handle_disconnect(NAMES[at], world.now),
            6 => world.machine.handle_revoke(NAMES[at], world.now),
            _ => world.now += Duration::from_secs(4u64.pow(at as u32)),
        }
        world.machine.handle_tick(world.now);
        world.close();
    }
    None
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    run(input);
});
