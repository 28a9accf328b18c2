//! The bytes of a connection. Each frame is read both as a request and as a reply, and a `Found`
//! answers the last `GraphRead` before it.
#![no_main]

use bytemuck::Pod;
use prost::Message;
use shardwell_fuzz::Aligned;
use shardwell_model::{SLOTS, SlotSet};
use shardwell_store::Table;
use shardwell_store::serving::{Queries, TopK};
use shardwell_wire::federated::command::Action;
use shardwell_wire::federated::participant_call;
use shardwell_wire::federated::{Command, ParticipantCall, Settings};
use shardwell_wire::graph::gather::{ABSENT, Gather, Input};
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::request::Call;
use shardwell_wire::messages::{
    self, Edit, Found, GraphRead, Hello, Reply, Request, Schema, Shape, State, change,
};
use shardwell_wire::table::dense;
use shardwell_wire::table::settings::{self, SparseSettings};
use shardwell_wire::transport::frame::{self, Lengths, PREFIX_BYTES};
use shardwell_wire::transport::handshake::{Dialler, Listener};

const TOKENS: [Option<&str>; 2] = [None, Some("token")];

#[derive(Default)]
struct Seen {
    schema: Schema,
    settings: Option<SparseSettings>,
    read: Option<(GraphRead, Vec<Input>)>,
    answers: Vec<(Found, Aligned)>,
}

impl Seen {
    fn call(&mut self, call: Call, payload: &[u8]) {
        match call {
            Call::Hello(_) | Call::Proof(_) => listen(&call),
            Call::Open(it) => self.table(&it.name, it.settings, it.shape, it.schema),
            Call::SaveShare(it) => self.tables(it.tables),
            Call::LoadShare(it) => self.tables(it.fillings.into_iter().filter_map(|it| it.source)),
            Call::GraphWrite(it) => self.edit(it.edit, &it.slots, payload),
            Call::Command(Command { action: Some(Action::Open(open)), .. }) => {
                let old = Settings::decode(payload).unwrap_or_default();
                drop(open.settings.map(|settings| settings.merged(&open.unnamed, &old, 1)));
            }
            Call::ParticipantCall(ParticipantCall {
                action: Some(participant_call::Action::Upload(upload)),
            }) => drop(upload.check()),
            Call::Search(it) => search(&it, payload),
            Call::GraphRead(read) => {
                let inputs = payload.chunks_exact(16).map(bytemuck::pod_read_unaligned);
                self.read = Some((read, inputs.collect()));
            }
            Call::Replicate(batch) => {
                for event in batch.entries.into_iter().filter_map(|it| it.change?.event) {
                    if let change::Event::GraphWrite(it) = event {
                        self.edit(it.edit, &it.slots, payload);
                    }
                }
            }
            _ => {}
        }
    }

    fn answer(&mut self, answer: Answer, payload: &[u8]) {
        match answer {
            Answer::Challenge(_) | Answer::Welcome(_) | Answer::Refusal(_) => dial(&answer),
            Answer::State(state) => self.state(state),
            Answer::HeartbeatReply(it) => self.state(it.state.unwrap_or_default()),
            Answer::Changed(it) => self.tables(it.table),
            Answer::Found(found) => self.answers.push((found, Aligned::new(payload))),
            _ => {}
        }
    }

    fn state(&mut self, mut state: State) {
        let whole = state.owners().is_some();
        // A whole map is longer than an input.
        if let (Some(map), false) = (&mut state.map, whole) {
            map.slots = map.slots.iter().cycle().take(SLOTS).cloned().collect();
        }
        let owned: usize = state.shares().iter().map(SlotSet::len).sum();
        assert_eq!(owned, state.owners().map_or(0, |owners| owners.len()));
        state.servers.first().map(|server| state.describe_loss(server.node_id));
        self.tables(state.all_tables().cloned());
    }

    fn tables(&mut self, tables: impl IntoIterator<Item = messages::Table>) {
        tables.into_iter().for_each(|it| self.table(&it.name, it.settings, it.shape, it.schema));
    }

    fn table(
        &mut self,
        name: &str,
        new: Option<SparseSettings>,
        shape: Option<Shape>,
        schema: Option<Schema>,
    ) {
        let _ = settings::check_name(name);
        if let Some(new) = new {
            let _ = Table::new(name, &new).map(|table| table.width());
            let _ = self.settings.replace(new).map(|old| settings::check_change(&old, &new));
        }
        if let Some(Shape { sizes }) = shape {
            let made = dense::settings(&sizes, new.and_then(|it| it.optimizer));
            for settings in made.into_iter().chain(new) {
                let Ok(blocks) = dense::Blocks::new(name, &sizes, &settings) else { continue };
                let last = blocks.id(blocks.count().saturating_sub(1));
                assert_eq!(blocks.numbers(last).end, blocks.size);
                assert!(blocks.numbers(blocks.id(blocks.count())).is_empty());
            }
        }
        if let Some((Ok(all), more)) = schema.map(|more| (self.schema.extended(&more), more)) {
            assert_eq!(all.extended(&more).as_ref(), Ok(&all));
            self.schema = all;
        }
    }

    fn edit(&self, edit: Option<Edit>, slots: &[u8], payload: &[u8]) {
        let edit = edit.unwrap_or_default();
        let _ = edit.list.as_ref().map(|key| self.schema.resolve("graph", key));
        let Ok(bounds) = edit.bounds(payload) else { return };
        let some = SlotSet::from_bytes(slots);
        let mut count = 0;
        for slots in [some, SlotSet::all().difference(&some)] {
            let (part, stretches) = edit.select(payload, &bounds, &slots);
            part.bounds(Aligned::new(&stretches.concat()).bytes()).unwrap();
            count += part.count;
        }
        assert!(edit.is_broadcast() || count == edit.count);
    }

    /// Asks the servers in turn, as a client does.
    fn gather<T: Pod + Default>(&self, servers: usize) {
        let Some((read, inputs)) = &self.read else { return };
        let mut gather =
            Gather::<T>::new(read.clone(), inputs.clone(), |it| it % servers, servers).unwrap();
        let waiting = |gather: &Gather<T>| (0..servers).find(|&it| gather.request(it).is_some());
        for (turn, (found, payload)) in self.answers.iter().enumerate() {
            // Without inputs, the first server is asked all the same.
            let Some(server) = waiting(&gather).or((turn == 0).then_some(0)) else { break };
            if gather.accept(server, found.clone(), payload.bytes()).is_err() {
                return assert_eq!(&gather.into_inputs().unwrap(), inputs);
            }
        }
        if waiting(&gather).is_none() {
            let all = gather.finish().unwrap();
            let counts = all.counts.iter().filter(|&&it| it != ABSENT && read.has_items());
            let items: usize = counts.map(|&it| it as usize).sum();
            assert_eq!((all.counts.len(), all.items.len()), (inputs.len(), items));
            assert!(all.columns.iter().all(|it| it.is_empty() || it.len() == items));
            assert!(all.weights.is_empty() || all.weights.len() == items);
        }
    }
}

/// Searches rows that are made of the payload too.
fn search(search: &messages::Search, payload: &[u8]) {
    let Ok(queries) = Queries::new(search, payload) else { return };
    let dim = search.part.as_ref().unwrap().dim as usize;
    let rows = payload.chunks_exact(4 * dim).take(20);
    let mut top = TopK::new(&queries);
    for (id, row) in (0..).zip(rows.map(bytemuck::pod_collect_to_vec::<u8, f32>)) {
        top.feed(&[id], &row);
    }
    assert!(top.into_reply().unwrap().0.iter().all(|&count| count <= search.k));
}

/// No proof can be right, since the nonce is new.
fn listen(call: &Call) {
    for token in TOKENS {
        let _ = Listener::handle_hello(token, call.clone());
        let hello = Hello { oldest_protocol: 0, newest_protocol: u32::MAX, ..Hello::default() };
        let (listener, _) = Listener::handle_hello(token, Call::Hello(hello)).unwrap();
        assert!(listener.handle_proof(call.clone(), 1).is_err());
    }
}

fn dial(answer: &Answer) {
    for token in TOKENS {
        let (mut dialler, _) = Dialler::start(token);
        let _ = dialler.handle_challenge(answer.clone());
        assert!(dialler.handle_welcome(answer.clone()).is_err());
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut seen = Seen::default();
    let mut rest = input;
    while let Some((&prefix, more)) = rest.split_first_chunk::<PREFIX_BYTES>() {
        let _ = Lengths::parse(prefix, Lengths::HANDSHAKE).map_err(|error| error.to_string());
        let Ok(lengths) = Lengths::parse(prefix, Lengths::MOST) else { break };
        let Some((header, more)) = more.split_at_checked(lengths.padded_header_bytes()) else {
            break;
        };
        let payload;
        (payload, rest) = more.split_at(lengths.payload_bytes.min(more.len()));
        let payload = Aligned::new(payload);
        if let Ok(Request { call: Some(call), .. }) = frame::decode(header, lengths) {
            seen.call(call, payload.bytes());
        }
        if let Ok(Reply { answer: Some(answer), .. }) = frame::decode(header, lengths) {
            seen.answer(answer, payload.bytes());
        }
    }
    for servers in [1, 2] {
        seen.gather::<i64>(servers);
        seen.gather::<u8>(servers);
    }
});
