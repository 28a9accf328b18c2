//! The commands and their flags.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::BoolishValueParser;
use clap::{Args, Parser, Subcommand, ValueEnum, value_parser};
use shardwell_model::limits::{MAX_REPLICAS, MAX_SERVERS};
use shardwell_server::{Upstream, parse_max_disk, parse_max_memory};
use shardwell_wire::transport::DEFAULT_ADDRESS;

/// A parameter server for PyTorch.
#[derive(Parser)]
#[command(name = "shardwell", version)]
#[command(after_help = "Examples:\n  shardwell run --servers 2 --workers 4 train.py\n  \
    shardwell serve --http 127.0.0.1:7471\n  shardwell status\n\n\
    A cluster's token is read from SHARDWELL_TOKEN or from a file, never from a flag.\n\
    With none given, `serve` makes one that only this user's clients and commands find.")]
pub(crate) struct Arguments {
    #[command(subcommand)]
    pub(crate) command: Command,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Start servers and workers, here or as a launcher's tasks, and end them all when the workers are done
    #[command(
        after_help = "Examples:\n  shardwell run --servers 2 --workers 4 train.py --epochs 3\n  \
        srun --mpi=pmix -n 64 shardwell run --servers 16 train.py"
    )]
    Run(Run),
    /// Run one server of a standing cluster, or a follower that serves its tables
    #[command(after_help = "Example, with the same SHARDWELL_TOKEN on two machines:\n  \
        shardwell serve --listen 0.0.0.0:7470 --servers 2\n  \
        shardwell serve --listen 0.0.0.0:7470 --join first-machine:7470")]
    Serve(Box<Serve>),
    /// Show a cluster's servers and tables
    #[command(after_help = "Example:\n  shardwell status --address first-machine:7470")]
    Status {
        #[command(flatten)]
        target: Target,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Stop every server of a cluster. Those with data folders keep their tables
    #[command(after_help = "Example:\n  shardwell stop --address first-machine:7470")]
    Stop {
        #[command(flatten)]
        target: Target,
    },
    /// Have a server hand its slots to the others and leave
    #[command(after_help = "Examples:\n  shardwell drain 2\n  shardwell drain 10.0.0.7:7470")]
    Drain {
        #[command(flatten)]
        target: Target,
        /// Its number or its address, as `status` shows them
        server: String,
        /// If it is down, give up the rows of which it has the only copy
        #[arg(long)]
        force: bool,
    },
    /// Record every server's requests, and write a trace that Perfetto opens
    #[command(after_help = "Example:\n  shardwell profile --seconds 5 --out trace.json")]
    Profile {
        #[command(flatten)]
        target: Target,
        /// How long to record. Ctrl-C ends it sooner
        #[arg(long, value_name = "N", default_value = "10", value_parser = seconds)]
        seconds: Duration,
        #[arg(long, value_name = "FILE")]
        out: PathBuf,
    },
    /// Print a script that completes this command's words in a shell
    #[command(after_help = "Example:\n  source <(shardwell completions bash)")]
    Completions { shell: clap_complete::Shell },
    /// Work with checkpoints, without a cluster
    #[command(
        subcommand,
        after_help = "A URL is a folder, or an s3://, gs:// or az:// prefix.\n\nExamples:\n  \
        shardwell checkpoint list s3://bucket/run-7\n  \
        shardwell checkpoint export run-7 --table ids --out ids.safetensors"
    )]
    Checkpoint(Checkpoint),
    /// Work with a cluster's graphs
    #[command(
        subcommand,
        after_help = "Example:\n  shardwell graph load follows edges/*.csv --undirected"
    )]
    Graph(Graph),
    /// Create, list and revoke a cluster's read-only tokens
    #[command(
        subcommand,
        after_help = "Example:\n  shardwell token create ranker --tables users,items > ranker.token"
    )]
    Token(Token),
    /// Decide who may take part in a federation that is open
    #[command(
        subcommand,
        after_help = "Example:\n  shardwell federation enroll words phone-7 > phone-7.token"
    )]
    Federation(Federation),
}

#[derive(Subcommand)]
pub(crate) enum Token {
    /// Print a new read-only token. It cannot be shown again
    Create {
        #[command(flatten)]
        target: Target,
        /// What to call it
        name: String,
        /// The tables and graphs that it may read [default: all]
        #[arg(long, value_name = "A,B", value_delimiter = ',')]
        tables: Vec<String>,
        /// It is for a follower, which admits the holders of the other tokens
        #[arg(long)]
        follower: bool,
    },
    /// Show the read-only tokens' names and tables
    List {
        #[command(flatten)]
        target: Target,
    },
    /// End a read-only token, also on the connections that use it
    Revoke {
        #[command(flatten)]
        target: Target,
        name: String,
    },
}

#[derive(Args)]
pub(crate) struct Following {
    /// Serve a read-only copy of a cluster, of another follower, or of the latest checkpoint in a place
    #[arg(long, value_name = "HOST:PORT|URL", env = "SHARDWELL_FOLLOW", value_parser = Upstream::parse,
        conflicts_with_all = ["servers", "join", "etcd", "replicas", "machine", "data", "sync", "storage"])]
    pub(crate) follow: Option<Upstream>,
    /// The tables to follow [default: all that are sparse or dense]
    #[arg(
        long,
        value_name = "A,B",
        env = "SHARDWELL_TABLES",
        value_delimiter = ',',
        requires = "follow"
    )]
    pub(crate) tables: Vec<String>,
    /// Keep sparse tables' weights in fewer bits [default: exactly]
    #[arg(long, env = "SHARDWELL_DTYPE", value_parser = ["float16", "int8"], requires = "follow")]
    pub(crate) dtype: Option<String>,
    /// All the followers that split the rows among them, this one included, in the same order on each
    #[arg(
        long,
        value_name = "HOST:PORT,...",
        env = "SHARDWELL_SPLIT",
        value_delimiter = ',',
        requires = "follow"
    )]
    pub(crate) split: Vec<String>,
    /// Also answer GET and MGET for `table:id` here, in the Redis protocol
    #[arg(long, value_name = "HOST:PORT", env = "SHARDWELL_RESP", requires = "follow")]
    pub(crate) resp: Option<String>,
}

#[derive(Subcommand)]
pub(crate) enum Federation {
    /// Print a client's token
    Enroll(Enrolment),
    /// End a client's token and its connections
    Revoke(Enrolment),
}

#[derive(Args)]
pub(crate) struct Enrolment {
    #[command(flatten)]
    pub(crate) target: Target,
    /// The federation's name
    pub(crate) name: String,
    pub(crate) client: String,
}

#[derive(Subcommand)]
pub(crate) enum Graph {
    /// Add the edges in files to a graph, which it creates if need be
    Load(Load),
}

#[derive(Args)]
pub(crate) struct Load {
    #[command(flatten)]
    pub(crate) target: Target,
    pub(crate) name: String,
    /// Files, folders or globs of text, gzip or Parquet
    #[arg(required = true, value_name = "FILE")]
    pub(crate) files: Vec<PathBuf>,
    /// The source's type, the relation and the target's type
    #[arg(long, value_name = "SRC,RELATION,DST", default_value = "node,to,node")]
    pub(crate) edge_type: String,
    /// The source, the target and perhaps the weight: names, or positions from 0
    #[arg(long, value_name = "SRC,DST[,WEIGHT]", value_delimiter = ',')]
    pub(crate) columns: Vec<String>,
    /// The column of the edges' times
    #[arg(long, value_name = "COLUMN")]
    pub(crate) time: Option<String>,
    /// The column of the edges' ids
    #[arg(long, value_name = "COLUMN")]
    pub(crate) edge_id: Option<String>,
    /// Whether ids are integers, or names to hash
    #[arg(long, default_value = "int", value_parser = ["int", "hash"])]
    pub(crate) ids: String,
    /// Swap the ends
    #[arg(long)]
    pub(crate) reverse: bool,
    /// Add each edge both ways
    #[arg(long)]
    pub(crate) undirected: bool,
    /// Index a new graph's edges by their target too
    #[arg(long)]
    pub(crate) in_edges: bool,
}

#[derive(Subcommand)]
pub(crate) enum Checkpoint {
    /// Show the checkpoints in a place
    List { url: String },
    /// Check every byte of the checkpoints in a place
    Verify {
        url: String,
        /// Only this checkpoint, and those that it builds on
        #[arg(long, value_name = "N")]
        number: Option<u64>,
    },
    /// Write tables' ids and weights, for serving and for other programs
    Export {
        url: String,
        /// The table [default: all, each into a file of its own]
        #[arg(long, value_name = "NAME")]
        table: Option<String>,
        /// A file that ends in .safetensors or .parquet, or without --table a folder
        #[arg(long, value_name = "PATH")]
        out: PathBuf,
        /// float32, float16, or FBGEMM's rows as int8 or int4
        #[arg(long, default_value_t)]
        dtype: shardwell::RowFormat,
        /// The checkpoint [default: the latest]
        #[arg(long, value_name = "N")]
        number: Option<u64>,
    },
    /// Turn a sparse table that PaddlePaddle saved into a checkpoint
    ImportPaddle(ImportPaddle),
}

#[derive(Args)]
pub(crate) struct ImportPaddle {
    /// The folder with the table's part-RRR-SSSSS files
    pub(crate) table_dir: PathBuf,
    pub(crate) url: String,
    /// What to call the table
    #[arg(long, value_name = "NAME")]
    pub(crate) table: String,
    /// The numbers in an embedding, Paddle's embedx_dim + 1
    #[arg(long, value_name = "D")]
    pub(crate) dim: u32,
    /// The rule that trained it
    #[arg(long)]
    pub(crate) rule: Rule,
    /// Paddle's learning rate [default: 0.05, or 0.001 for Adam]
    #[arg(long)]
    pub(crate) lr: Option<f64>,
    /// Paddle's initial_g2sum, for Adagrad [default: 3]
    #[arg(long, value_name = "G0")]
    pub(crate) initial_g2sum: Option<f64>,
    /// Paddle's decay rates, for Adam [default: 0.9 0.999]
    #[arg(long, num_args = 2, action = clap::ArgAction::Set, value_names = ["BETA1", "BETA2"])]
    pub(crate) betas: Option<Vec<f64>>,
}

#[derive(Clone, Copy, ValueEnum)]
#[value(rename_all = "snake_case")]
pub(crate) enum Rule {
    Sgd,
    Adagrad,
    StdAdagrad,
    Adam,
    SharedAdam,
}

#[derive(Args)]
pub(crate) struct Target {
    /// Any server of the cluster, or several with commas
    #[arg(long, value_name = "HOST:PORT", env = "SHARDWELL_ADDRESS", default_value = DEFAULT_ADDRESS)]
    pub(crate) address: String,
    /// A file with the token [default: SHARDWELL_TOKEN, the file in SHARDWELL_TOKEN_FILE, or $XDG_STATE_HOME/shardwell/token]
    #[arg(long, value_name = "FILE")]
    pub(crate) token_file: Option<PathBuf>,
    /// Use TLS, and trust these certificates [default: SHARDWELL_TLS_CA]
    #[arg(long, value_name = "FILE")]
    pub(crate) tls_ca: Option<PathBuf>,
}

#[derive(Args)]
pub(crate) struct Watching {
    /// Serve metrics and a status page here. Any address but loopback needs a token
    #[arg(long, value_name = "HOST:PORT", env = "SHARDWELL_HTTP")]
    pub(crate) http: Option<String>,
    /// The form of the log on standard error, whose level is SHARDWELL_LOG
    #[arg(long, env = "SHARDWELL_LOG_FORMAT", default_value = "text")]
    pub(crate) log_format: LogFormat,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub(crate) enum LogFormat {
    Text,
    Json,
}

#[derive(Args)]
pub(crate) struct Run {
    /// How many servers to start, or how many of a launcher's tasks serve [default: the replicas]
    #[arg(long, value_name = "N", value_parser = server_count())]
    pub(crate) servers: Option<u16>,
    /// How many times to start the command [default: 1, or a launcher's other tasks]
    #[arg(long, value_name = "M", value_parser = value_parser!(u16).range(1..))]
    pub(crate) workers: Option<u16>,
    /// The copies of every row. With 2 or 3, training outlives a server [default: 1]
    #[arg(long, value_name = "R", value_parser = replica_count())]
    pub(crate) replicas: Option<u32>,
    /// A folder that keeps the servers' data for the next run [default: it ends with the run]
    #[arg(long, value_name = "DIR")]
    pub(crate) data: Option<PathBuf>,
    /// How many times to start each worker again after it fails
    #[arg(long, value_name = "K", default_value_t = 0)]
    pub(crate) restarts: u32,
    /// Serve PMIx to the workers, so that they can be MPI programs
    #[arg(long, value_parser = ["pmix"], conflicts_with = "restarts")]
    pub(crate) mpi: Option<String>,
    /// Listen on this network interface [default: the one that leads to the other tasks]
    #[arg(long, value_name = "NAME", conflicts_with = "advertise")]
    pub(crate) interface: Option<String>,
    /// Listen on every interface, and tell others to use this host's address
    #[arg(long, value_name = "HOST")]
    pub(crate) advertise: Option<String>,
    /// Let rows cross the network in clear, which takes less of the processors' time
    #[arg(long)]
    pub(crate) no_tls: bool,
    /// How long workers have after SIGTERM, with the servers still up
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = seconds)]
    pub(crate) grace: Duration,
    /// How long a launcher's tasks wait for one another [default: 60, or 600 for Paddle's roles]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    pub(crate) start_timeout: Option<Duration>,
    /// A folder that all nodes see, where srun's tasks meet without PMIx
    #[arg(long, value_name = "FOLDER", default_value = ".")]
    pub(crate) meet_in: PathBuf,
    #[command(flatten)]
    pub(crate) watching: Watching,
    /// Makes this process the supervisor under the guard with this pid
    #[arg(long, hide = true)]
    pub(crate) guard: Option<u32>,
    /// A .py script or a program, and its arguments. A launcher's task without one is a server
    #[arg(trailing_var_arg = true)]
    pub(crate) command: Vec<OsString>,
}

#[derive(Args)]
pub(crate) struct Serve {
    /// Where to listen. Port 0 picks a free one. Any address but loopback needs a token
    #[arg(long, value_name = "HOST:PORT", env = "SHARDWELL_LISTEN", default_value = DEFAULT_ADDRESS)]
    pub(crate) listen: String,
    /// Start a cluster that is ready once this many servers have joined [default: the replicas]
    #[arg(long, value_name = "N", env = "SHARDWELL_SERVERS", value_parser = server_count())]
    pub(crate) servers: Option<u16>,
    /// Join the cluster of the server that was started with --servers
    #[arg(long, value_name = "HOST:PORT", env = "SHARDWELL_JOIN", conflicts_with = "servers")]
    pub(crate) join: Option<String>,
    /// Keep the cluster's state in etcd, so that any server can coordinate. A path is the keys' prefix
    #[arg(long, value_name = "URL[,URL]", env = "SHARDWELL_ETCD", conflicts_with = "join")]
    pub(crate) etcd: Option<String>,
    /// The authority that signed etcd's certificate [default: the system's]
    #[arg(long, value_name = "FILE", env = "SHARDWELL_ETCD_CA", requires = "etcd")]
    pub(crate) etcd_ca: Option<PathBuf>,
    /// A certificate to show to etcd
    #[arg(long, value_name = "FILE", env = "SHARDWELL_ETCD_CERT", requires_all = ["etcd", "etcd_key"])]
    pub(crate) etcd_cert: Option<PathBuf>,
    /// That certificate's key
    #[arg(long, value_name = "FILE", env = "SHARDWELL_ETCD_KEY", requires = "etcd_cert")]
    pub(crate) etcd_key: Option<PathBuf>,
    /// The user of etcd whose password is in SHARDWELL_ETCD_PASSWORD
    #[arg(long, value_name = "NAME", env = "SHARDWELL_ETCD_USER", requires = "etcd")]
    pub(crate) etcd_user: Option<String>,
    /// The copies of every row [default: 1, or what the cluster has]
    #[arg(long, value_name = "R", env = "SHARDWELL_REPLICAS", value_parser = replica_count())]
    pub(crate) replicas: Option<u32>,
    /// Servers with the same name can fail together, so copies avoid them [default: the kernel's id]
    #[arg(long, value_name = "NAME", env = "SHARDWELL_MACHINE")]
    pub(crate) machine: Option<String>,
    /// Where others reach this server, if not where it listens
    #[arg(long, value_name = "HOST[:PORT]", env = "SHARDWELL_ADVERTISE")]
    pub(crate) advertise: Option<String>,
    /// The folder that keeps the server's data [default: $XDG_STATE_HOME/shardwell/PORT]
    #[arg(long, value_name = "DIR", env = "SHARDWELL_DATA")]
    pub(crate) data: Option<PathBuf>,
    /// When writes are synced to the disk: within a second, or before each returns [default: second]
    #[arg(long, value_name = "WHEN", env = "SHARDWELL_SYNC", value_parser = ["second", "always"])]
    pub(crate) sync: Option<String>,
    /// Keep nothing on disk, so that the server's data ends with its process
    #[arg(long, env = "SHARDWELL_IN_MEMORY", value_parser = BoolishValueParser::new())]
    pub(crate) in_memory: bool,
    /// The folder or prefix under which clients may save and restore [default: nowhere]
    #[arg(long, value_name = "URL", env = "SHARDWELL_STORAGE")]
    pub(crate) storage: Option<String>,
    /// Such as 8GiB [default: 90% of the cgroup's limit, or of the machine's memory]
    #[arg(long, value_name = "SIZE", env = "SHARDWELL_MAX_MEMORY", value_parser = parse_max_memory)]
    pub(crate) max_memory: Option<u64>,
    /// The most that the data folder may take [default: all but a tenth of its disk]
    #[arg(long, value_name = "SIZE", env = "SHARDWELL_MAX_DISK", value_parser = parse_max_disk)]
    pub(crate) max_disk: Option<u64>,
    /// A file with the token [default: SHARDWELL_TOKEN, the file in SHARDWELL_TOKEN_FILE, or $XDG_STATE_HOME/shardwell/token]
    #[arg(long, value_name = "FILE")]
    pub(crate) token_file: Option<PathBuf>,
    /// Use TLS, with this PEM certificate
    #[arg(long, value_name = "FILE", env = "SHARDWELL_TLS_CERT", requires = "tls_key")]
    pub(crate) tls_cert: Option<PathBuf>,
    /// That certificate's key
    #[arg(long, value_name = "FILE", env = "SHARDWELL_TLS_KEY", requires = "tls_cert")]
    pub(crate) tls_key: Option<PathBuf>,
    /// What to trust in the other servers [default: what is in --tls-cert]
    #[arg(long, value_name = "FILE", env = "SHARDWELL_TLS_CA", requires = "tls_cert")]
    pub(crate) tls_ca: Option<PathBuf>,
    /// Admit only clients and servers with a certificate of this authority
    #[arg(long, value_name = "FILE", env = "SHARDWELL_TLS_CLIENT_CA", requires = "tls_cert")]
    pub(crate) tls_client_ca: Option<PathBuf>,
    /// Close a connection after this long without a request [default: 600]
    #[arg(long, value_name = "SECONDS", env = "SHARDWELL_IDLE_TIMEOUT", value_parser = value_parser!(u32).range(2..))]
    pub(crate) idle_timeout: Option<u32>,
    #[command(flatten)]
    pub(crate) watching: Watching,
    #[command(flatten)]
    pub(crate) following: Following,
    /// Ends the server when the parent with this pid is gone
    #[arg(long, hide = true)]
    pub(crate) parent: Option<u32>,
    /// Ignores the signals to end, which a scheduler sends to all of a job's processes
    #[arg(long, hide = true, requires = "parent")]
    pub(crate) stay: bool,
    /// Insists on TLS with other machines, as the servers of `run` do
    #[arg(long, hide = true, requires = "parent")]
    pub(crate) encrypt: bool,
}

fn server_count() -> clap::builder::RangedI64ValueParser<u16> {
    value_parser!(u16).range(1..=MAX_SERVERS as i64)
}

fn replica_count() -> clap::builder::RangedI64ValueParser<u32> {
    value_parser!(u32).range(1..=i64::from(MAX_REPLICAS))
}

fn seconds(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().ok().filter(|seconds| (0.0..=1e6).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or_else(|| "seconds are from 0 to 1000000".into())
}
