//! What a program's exit status says of the writes that it left behind.

use std::process::Command;

use shardwell::{Cluster, JobOptions, Mode, Options, Push, Sgd, SparseSettings};
use shardwell_server::{Config, Role, Server};

const CASE: &str = "EXIT_TEST_CASE";

fn leave_behind(case: &str) {
    let server = Server::start(Config::local(Role::First { servers: 1 }, "t")).unwrap();
    let options = Options::default().with_token("t");
    let cluster = Cluster::connect(&server.address().to_string(), options).unwrap();
    let settings = SparseSettings::new(1).with_optimizer(Sgd::default());
    let table = cluster.sparse_table("t", settings).unwrap();
    if case == "geo" {
        let mut options = JobOptions::default();
        options.mode = Mode::Geo(100);
        let job = cluster.job("j", options).unwrap();
        let mut step = job.step();
        step.push(Push::new(&table, &[1], &[1.0])).unwrap();
        return step.commit().unwrap();
    }
    let gradient = if case == "sound" { 1.0 } else { f32::NAN };
    cluster.push_without_waiting(&[Push::new(&table, &[1], &[gradient])]).unwrap();
    match case {
        "handled" => assert!(cluster.close().is_err()),
        "exit" => std::process::exit(0),
        _ => {}
    }
}

#[test]
fn lost_writes_fail_the_process() {
    if let Ok(case) = std::env::var(CASE) {
        return leave_behind(&case);
    }
    for (case, status) in [("sound", 0), ("handled", 0), ("drop", 1), ("exit", 1), ("geo", 1)] {
        let done = Command::new(std::env::current_exe().unwrap()).env(CASE, case).output().unwrap();
        let errors = String::from_utf8_lossy(&done.stderr);
        let is_told = errors.contains("the exit status will not be 0");
        assert_eq!((done.status.code(), is_told), (Some(status), status == 1), "{case}: {errors}");
    }
}
