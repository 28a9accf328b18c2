//! Requests that no client of ours would send, straight to a server's socket.

use std::io::{Read, Write as _};
use std::net::TcpStream;
use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::{Config as Cases, RngSeed, TestRunner};
use shardwell_model::ErrorKind;
use shardwell_server::{Config, Role, Server};
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::request::Call;
use shardwell_wire::messages::{Contains, Measure, Open, Part, Pull, Reply, Request, Scan, Write};
use shardwell_wire::table::settings::{Constant, Sgd, SparseSettings};
use shardwell_wire::transport::frame::{self, Lengths};
use shardwell_wire::transport::handshake::Dialler;

struct Peer(TcpStream);

impl Peer {
    fn new(server: &Server) -> Self {
        let mut peer = Self(TcpStream::connect(server.address()).unwrap());
        peer.0.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        let (mut dialler, hello) = Dialler::start(Some("t"));
        let proof = dialler.handle_challenge(peer.ask(hello, &[]).0).unwrap();
        dialler.handle_welcome(peer.ask(proof, &[]).0).unwrap();
        peer
    }

    fn ask(&mut self, call: Call, payload: &[u8]) -> (Answer, Vec<u8>) {
        let request = Request::new(0, call);
        self.0.write_all(&[&frame::encode(&request, payload.len()), payload].concat()).unwrap();
        let mut prefix = [0; frame::PREFIX_BYTES];
        self.0.read_exact(&mut prefix).unwrap();
        let lengths = Lengths::parse(prefix, Lengths::MOST).unwrap();
        let mut header = vec![0; lengths.padded_header_bytes() + lengths.payload_bytes];
        self.0.read_exact(&mut header).unwrap();
        let payload = header.split_off(lengths.padded_header_bytes());
        (frame::decode::<Reply>(&header, lengths).unwrap().answer.unwrap(), payload)
    }

    fn push(&mut self, sequence: u64, ids: &[i64]) -> Option<ErrorKind> {
        let parts = vec![part(ids.len())];
        let write = Write { parts, session: 7, sequence, ..Write::default() };
        reason(&self.ask(Call::Write(write), &payload(ids, &vec![1.0; ids.len()])).0)
    }

    fn pull(&mut self, ids: &[i64]) -> Vec<f32> {
        let pull = Pull { parts: vec![part(ids.len())], ..Pull::default() };
        let (_, rows) = self.ask(Call::Pull(pull), &payload(ids, &[]));
        rows.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect()
    }
}

fn reason(answer: &Answer) -> Option<ErrorKind> {
    if let Answer::Refusal(refusal) = answer { Some(refusal.kind()) } else { None }
}

fn part(count: usize) -> Part {
    Part { table: "t".into(), dim: 1, count: count as u32, table_id: 1, ..Part::default() }
}

fn payload(ids: &[i64], values: &[f32]) -> Vec<u8> {
    let ids: &[u8] = bytemuck::cast_slice(ids);
    [ids, frame::padding(ids.len()), bytemuck::cast_slice(values)].concat()
}

/// A server with a table "t" of counters.
fn start() -> (Server, Peer) {
    let server = Server::start(Config::local(Role::First { servers: 1 }, "t")).unwrap();
    server.wait(&shardwell_server::Phase::Joining, Duration::from_secs(60));
    let mut peer = Peer::new(&server);
    let settings = SparseSettings::new(1)
        .with_init(Constant { value: 0.0 })
        .with_optimizer(Sgd { lr: 1.0, ..Sgd::default() });
    let open = Call::Open(Open { name: "t".into(), settings: Some(settings), ..Open::default() });
    assert_eq!(reason(&peer.ask(open, &[]).0), None);
    (server, peer)
}

// The ids 0, i64::MIN, 1 and 2 are in ascending order of slot.

#[test]
fn a_resend_that_is_split_otherwise_applies_once() {
    let (_server, mut peer) = start();
    let ids = [0, i64::MIN, 1, 2];
    for sent in [&ids[1..3], &ids, &ids] {
        assert_eq!(peer.push(1, sent), None);
    }
    assert_eq!(peer.pull(&ids), [-1.0; 4]);
}

#[test]
fn another_order_changes_nothing() {
    let (_server, mut peer) = start();
    assert_eq!(peer.push(2, &[2, 1, 0]), Some(ErrorKind::InvalidInput));
    assert_eq!(peer.push(0, &[0]), Some(ErrorKind::InvalidInput));
    assert_eq!(peer.pull(&[0, 1, 2]), [0.0; 3]);
}

fn any_call() -> impl Strategy<Value = (Call, Vec<u8>)> {
    let size = || prop_oneof![8 => 0..3u32, 1 => any::<u32>()];
    let part = (
        prop::sample::select(vec!["t", "t", "t", "u", ""]),
        size(),
        size(),
        0..4,
        any::<Option<f64>>(),
        prop::array::uniform3(prop::bool::weighted(0.2)),
    )
        .prop_map(|(table, dim, count, missing, lr, [tallied, state, tuned])| Part {
            table: table.into(),
            dim,
            count,
            missing,
            lr,
            tallied,
            table_id: 1,
            size: None,
            state,
            exponent: count as i32,
            tuned: tuned.then(SparseSettings::default),
        });
    let arrays =
        (prop::collection::vec(-3..3i64, 0..3), prop::collection::vec(prop::num::f32::ANY, 0..3));
    (0..5, prop::collection::vec(part, 0..3), 0..7, size(), arrays).prop_map(
        |(kind, parts, action, number, (ids, values))| {
            let sequence = number.into();
            let slots = number.to_le_bytes().to_vec();
            let write = Write {
                parts: parts.clone(),
                action,
                sequence,
                slots: slots.clone(),
                precision: (number % 4) as i32,
                ..Write::default()
            };
            let call = match kind {
                0 => Call::Pull(Pull {
                    parts,
                    precision: action,
                    watches: true,
                    since: (action % 2 == 1).then(Default::default),
                }),
                1 => Call::Contains(Contains { parts }),
                2 => Call::Write(write),
                3 => Call::Write(Write { txn: Some(Default::default()), ..write }),
                _ => Call::Scan(Scan {
                    part: parts.into_iter().next(),
                    slots,
                    position: sequence << 40,
                }),
            };
            (call, payload(&ids, &values))
        },
    )
}

#[test]
fn no_request_panics() {
    let (server, mut peer) = start();
    let cases = Cases {
        cases: 1500,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Cases::default()
    };
    // A panic shows as an internal error, or as a connection that ends without an answer.
    let answered = TestRunner::new(cases).run(&any_call(), |(call, payload)| {
        prop_assert_ne!(
            reason(&Peer::new(&server).ask(call, &payload).0),
            Some(ErrorKind::Internal)
        );
        Ok(())
    });
    answered.unwrap();
    assert!(matches!(peer.ask(Call::Measure(Measure::default()), &[]).0, Answer::Usage(_)));
}
