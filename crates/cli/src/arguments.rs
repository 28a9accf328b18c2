//! The commands and their flags.

use std::ffi::OsString;

use clap::{Args, Parser, Subcommand, value_parser};
use shardwell_wire::DEFAULT_ADDRESS;
use shardwell_wire::limits::MAX_SERVERS;

/// A parameter server for PyTorch.
#[derive(Parser)]
#[command(name = "shardwell", version)]
#[command(after_help = "A cluster's token is read from SHARDWELL_TOKEN, never from a flag.")]
pub(crate) struct Arguments {
    #[command(subcommand)]
    pub(crate) command: Command,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Start servers and workers on this machine, and end them all when the workers are done
    #[command(after_help = "Example:\n  shardwell run --servers 2 --workers 4 train.py --epochs 3")]
    Run(Run),
    /// Run one server of a standing cluster
    #[command(after_help = "Example, with the same SHARDWELL_TOKEN on two machines:\n  \
        shardwell serve --listen 0.0.0.0:7470 --servers 2\n  \
        shardwell serve --listen 0.0.0.0:7470 --join first-machine:7470")]
    Serve(Serve),
    /// Show a cluster's servers and tables
    Status {
        #[command(flatten)]
        target: Target,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Stop every server of a cluster, which discards its tables
    Stop {
        #[command(flatten)]
        target: Target,
    },
}

#[derive(Args)]
pub(crate) struct Target {
    /// Any server of the cluster, or several with commas
    #[arg(long, value_name = "HOST:PORT", env = "SHARDWELL_ADDRESS", default_value = DEFAULT_ADDRESS)]
    pub(crate) address: String,
}

#[derive(Args)]
pub(crate) struct Run {
    /// How many server processes to start
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = server_count())]
    pub(crate) servers: u16,
    /// How many times to start the command
    #[arg(long, value_name = "M", default_value_t = 1, value_parser = value_parser!(u16).range(1..))]
    pub(crate) workers: u16,
    /// Makes this process the supervisor under the guard with this pid
    #[arg(long, hide = true)]
    pub(crate) guard: Option<u32>,
    /// A .py script or a program, and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    pub(crate) command: Vec<OsString>,
}

#[derive(Args)]
pub(crate) struct Serve {
    /// Where to listen. Port 0 picks a free one. Any address but loopback needs a token
    #[arg(long, value_name = "HOST:PORT", env = "SHARDWELL_LISTEN", default_value = DEFAULT_ADDRESS)]
    pub(crate) listen: String,
    /// Coordinate a cluster of this many servers, this one included [default: 1]
    #[arg(long, value_name = "N", env = "SHARDWELL_SERVERS", value_parser = server_count())]
    pub(crate) servers: Option<u16>,
    /// Join the cluster of the server that was started with --servers
    #[arg(long, value_name = "HOST:PORT", env = "SHARDWELL_JOIN", conflicts_with = "servers")]
    pub(crate) join: Option<String>,
    /// Where others reach this server, if not where it listens
    #[arg(long, value_name = "HOST[:PORT]", env = "SHARDWELL_ADVERTISE")]
    pub(crate) advertise: Option<String>,
    /// Ends the server when the parent with this pid is gone
    #[arg(long, hide = true)]
    pub(crate) parent: Option<u32>,
}

fn server_count() -> clap::builder::RangedI64ValueParser<u16> {
    value_parser!(u16).range(1..=MAX_SERVERS as i64)
}
