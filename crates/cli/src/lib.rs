//! The `shardwell` command: arguments in, output and an exit status out.

mod arguments;
mod checkpoint;
mod control;
mod failure;
mod graph;
mod layout;
mod logging;
mod run;
mod serve;
mod status;
mod token;

use std::ffi::OsString;
use std::io::Write;

use clap::{CommandFactory, Parser};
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
        Command::Status { target, json } => status::status(&target, json),
        Command::Stop { target } => control::stop(&target),
        Command::Drain { target, server, force } => control::drain(&target, &server, force),
        Command::Profile { target, seconds, out } => control::profile(&target, seconds, &out),
        Command::Completions { shell } => completions(shell),
        Command::Graph(arguments::Graph::Load(load)) => graph::load(load),
        Command::Token(command) => token::token(command),
        Command::Federation(command) => control::federation(command),
        Command::Checkpoint(command) => checkpoint::checkpoint(command),
    };
    result.map_or_else(Failure::report, |()| 0)
}

fn completions(shell: clap_complete::Shell) -> Result<(), Failure> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "shardwell", &mut script);
    print(&String::from_utf8_lossy(&script))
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
