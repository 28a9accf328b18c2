//! The `shardwell` command: arguments in, output and an exit status out.

mod arguments;
mod checkpoint;
mod failure;
mod graph;
mod layout;
mod logging;
mod run;
mod serve;
mod status;

use std::ffi::OsString;
use std::io::Write;

use clap::Parser;
use shardwell::internal::Internal;
use shardwell::{Cluster, Options};
use shardwell_launch::Program;

use crate::arguments::{Arguments, Command};
use crate::failure::Failure;

/// Runs the command, and gives its exit status. `arguments` leaves out the program's name.
pub fn main(program: &Program, arguments: Vec<OsString>) -> u8 {
    let words = std::iter::once("shardwell".into()).chain(arguments.iter().cloned());
    let command = match Arguments::try_parse_from::<_, OsString>(words) {
        Ok(parsed) => parsed.command,
        Err(error) => {
            let _ = error.print();
            return error.exit_code() as u8;
        }
    };
    let result = match command {
        Command::Run(run) => run::run(program, run, &arguments),
        Command::Serve(serve) => serve::serve(*serve),
        Command::Status { target, json } => status::status(&target.address, json),
        Command::Stop { target } => stop(&target.address),
        Command::Drain { target, server } => drain(&target.address, &server),
        Command::Graph(arguments::Graph::Load(load)) => graph::load(load),
        Command::Checkpoint(command) => checkpoint::checkpoint(command),
    };
    result.map_or_else(Failure::report, |()| 0)
}

fn drain(address: &str, server: &str) -> Result<(), Failure> {
    Ok(Cluster::connect(address, Options::from_env())?.drain(server)?)
}

fn stop(address: &str) -> Result<(), Failure> {
    match &Cluster::stop_at(address, Options::from_env())?[..] {
        [] => Ok(()),
        errors => {
            let lines: Vec<_> = errors.iter().map(ToString::to_string).collect();
            Err(Failure::new(format!("stopped all but these:\n{}", lines.join("\n"))))
        }
    }
}

/// Prints a result. A reader that has left, as `head` does, is no failure.
fn print(text: &str) -> Result<(), Failure> {
    match writeln!(std::io::stdout(), "{text}") {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => {
            Err(Failure::new(format!("cannot write the output: {error}")))
        }
        _ => Ok(()),
    }
}
