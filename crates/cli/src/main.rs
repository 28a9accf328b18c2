//! The `shardwell` command without Python.

use std::process::ExitCode;

use shardwell_launch::Program;

fn main() -> ExitCode {
    let this = std::env::current_exe().map_or_else(|_| "shardwell".into(), Into::into);
    let program = Program { shardwell: vec![this], python: "python3".into() };
    shardwell_cli::main(&program, std::env::args_os().skip(1).collect()).into()
}
