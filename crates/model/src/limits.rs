//! The bounds that both ends of a connection share.

use std::time::Duration;

/// Numbers in a row.
pub const MAX_DIM: u32 = 65_536;
/// Bytes in a table's name.
pub const MAX_NAME_BYTES: usize = 255;
/// Tables in a cluster, and so parts in a request.
pub const MAX_TABLES: usize = 4096;
/// Servers in a cluster: each needs a slot.
pub const MAX_SERVERS: usize = crate::slot::SLOTS;
/// Connections to one node, or three quarters of its limit of open files if that is less.
pub const MAX_CONNECTIONS: usize = 65_536;
/// Connections to one node's HTTP port. A further one ends the oldest.
pub const MAX_HTTP_CONNECTIONS: usize = 64;
/// Requests that a server keeps in one profile.
pub const MAX_SPANS: usize = 500_000;
/// Read-only tokens of a cluster.
pub const MAX_TOKENS: usize = 1024;
/// Their names and those of their tables, together.
pub const MAX_TOKENS_BYTES: usize = 512 << 10;
/// Copies of a slot.
pub const MAX_REPLICAS: u32 = 3;
/// Ids for one table in one call, since positions among them take 32 bits.
pub const MAX_IDS_PER_CALL: usize = 1 << 31;
/// Occurrences that admission can ask for: a count takes 24 bits.
pub const MAX_ADMIT_AFTER: u32 = (1 << 24) - 1;
/// A checkpoint's `extra`, which the coordinator holds in memory.
pub const MAX_EXTRA_BYTES: usize = 4 << 30;
/// Checkpoints that a restore may have to read. The next incremental save is a full one.
pub const MAX_CHAIN: usize = 200;
/// Axes of a dense table.
pub const MAX_AXES: usize = 32;
/// Node types, edge types and features of a graph, together.
pub const MAX_GRAPH_TYPES: usize = 1024;
/// One node's value of one feature.
pub const MAX_FEATURE_BYTES: usize = 16 << 20;
/// Neighbours that are drawn with replacement for one node.
pub const MAX_DRAWS: u32 = 1 << 22;
/// Rows that a search gives for one query.
pub const MAX_SEARCH_K: usize = 65_536;
/// Ids that a search leaves out for one query, and for all the queries of one request.
pub const MAX_EXCLUDED: usize = 1 << 22;
/// Ranks in a job.
pub const MAX_RANKS: u32 = 16_384;
/// Ranks in all the jobs that a coordinator remembers, so that their list fits a header.
pub const MAX_RANKS_IN_ALL: u32 = 65_536;
/// Jobs that a coordinator remembers.
pub const MAX_JOBS: usize = 256;
/// What a job's ranks have published and not yet fetched, which the coordinator holds in memory.
pub const MAX_PUBLISHED_BYTES: usize = 2 << 30;
/// Of that, what one job may have for it to outlive an elected coordinator.
pub const MAX_KEPT_BYTES: usize = 8 << 20;
/// Federations that are open.
pub const MAX_FEDERATIONS: usize = 64;
/// Clients that are enrolled in one.
pub const MAX_CLIENTS: usize = 16_384;
/// Connections of one client. A further one ends the oldest.
pub const MAX_CLIENT_CONNECTIONS: u64 = 4;
/// A client's report as JSON, and again its metrics.
pub const MAX_REPORT_BYTES: usize = 1 << 10;
/// A federation's settings with its tensors' names, and again one client's, or a selector's state.
pub const MAX_SETTINGS_BYTES: usize = 1 << 20;
/// The rounds whose loss a federation remembers, and again its evaluations.
pub const MAX_MARKS: usize = 500;
/// A round's extra arrays, a client's, or a custom strategy's state, beyond four times the model.
pub const MAX_SIDE_BYTES: usize = 64 << 20;

/// A header before the token is proven.
pub const MAX_HANDSHAKE_BYTES: usize = 1024;
/// The names, settings and schemas of all tables and graphs together.
pub const MAX_CATALOG_BYTES: usize = 4 << 20;
/// A header. During a restore the cluster's state holds two catalogs.
pub const MAX_HEADER_BYTES: usize = 12 << 20;
/// The arrays of one frame.
pub const MAX_PAYLOAD_BYTES: usize = 64 << 20;
/// The arrays of one frame from a primary to a secondary, which takes a slot's step whole.
pub const MAX_REPLICATION_BYTES: usize = 2 << 30;
/// The client cuts a larger call into requests of about this size.
pub const BLOCK_BYTES: usize = 16 << 20;
/// A server with so few cores gains less from sharing a request among them than from keeping it in
/// one core's cache.
pub const FEW_CORES: u32 = 2;
/// Pulls and pushes of rows are cut to this size for it, and for a server on the client's machine.
pub const CACHED_BLOCK_BYTES: usize = 2 << 20;
/// What a node shares with one connection from its own machine. Two such blocks fit.
pub const SHARED_BYTES: usize = 5 << 20;
/// Smaller arrays are quicker in the frame than in shared memory.
pub const LEAST_SHARED_BYTES: usize = 8 << 10;
/// The blocks of a federated update, which is how much a broken connection can undo.
pub const UPLOAD_BLOCK_BYTES: usize = 1 << 20;
/// What the coordinator keeps in slot 0 is cut into blobs of at most this size.
pub const MAX_BLOB_BYTES: usize = 2 << 20;
/// Arrays that a server holds for all requests together. Further requests wait their turn.
pub const SERVER_BYTES_IN_FLIGHT: usize = 512 << 20;
/// Pushes made with `wait=False` that a client holds. Further ones wait for room.
pub const CLIENT_BYTES_IN_FLIGHT: usize = 256 << 20;

/// How long a new connection has to prove the token.
pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a server waits for a peer that stops in mid-frame.
pub const STALL_TIMEOUT: Duration = Duration::from_secs(60);
/// The same, while others wait for the room that it holds.
pub const CROWDED_STALL_TIMEOUT: Duration = Duration::from_secs(2);
/// The least that it must then move.
pub const CROWDED_BYTES_A_SECOND: usize = 1 << 20;
/// How long a connection may go without a request, by default.
pub const IDLE_TIMEOUT: Duration = Duration::from_secs(10 * 60);
/// How long a server works on a search before it answers with what it has, and is asked to go on.
pub const SEARCH_TURN: Duration = Duration::from_millis(250);
/// How long a server waits for its coordinator to start.
pub const JOIN_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a server holds a request for a state that it has not seen.
pub const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(10);
/// How often a server and its coordinator hear from each other.
pub const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(200);
/// How long a node is given to show that it is there.
pub const PROBE_TIMEOUT: Duration = Duration::from_millis(500);
/// A server that has been silent this long is replaced by its backups.
pub const FAILURE_TIMEOUT: Duration = Duration::from_secs(3);
/// How long after a heartbeat a server may answer reads without asking its backups.
pub const READ_LEASE: Duration = Duration::from_millis(600);
/// No server is replaced until it has been silent this long, even if it refuses connections: it may
/// only be cut off, and still be answering reads under its lease.
pub const FAILOVER_DELAY: Duration = READ_LEASE.saturating_add(Duration::from_millis(100));
/// How long a primary tries to reach a secondary before it asks to have it dropped.
pub const REPLICATION_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a secondary that was dropped for that gets no new copies.
pub const SECONDARY_BAN: Duration = Duration::from_secs(30);
/// How long a drain or a new server is waited for while no slot moves.
pub const MOVE_TIMEOUT: Duration = Duration::from_secs(10 * 60);
/// How long `drain` waits for a server that is down, or for one that could take its slots.
pub const DRAIN_PATIENCE: Duration = Duration::from_secs(10);
/// How long an elected coordinator stays the leader without reaching etcd.
pub const ELECTION_LEASE: Duration = Duration::from_secs(3);
/// The longest that a rank and its coordinator go without hearing from each other.
pub const HEARTBEAT: Duration = Duration::from_secs(1);
/// How long a client keeps trying an address where nothing listens.
pub const REFUSED_GRACE: Duration = Duration::from_secs(2);
/// How long a rank or a federation's client whose connection has closed has to open another.
pub const RECONNECT_GRACE: Duration = Duration::from_secs(3);
/// How long the maker of a dense table may take over one stretch of its first values.
pub const CLAIM_LIFETIME: Duration = Duration::from_secs(20);
/// How often a client renews its lease on temporary tables.
pub const LEASE_RENEWAL: Duration = Duration::from_secs(5);
/// How long temporary tables outlive their client's connection, or the coordinator that it knew.
pub const LEASE_GRACE: Duration = Duration::from_secs(60);
/// How long they outlive a client that is only silent, since its process may be suspended.
pub const LEASE_LIFETIME: Duration = Duration::from_secs(24 * 60 * 60);
/// A save or restore is cancelled when its caller has not asked about it for this long.
pub const TASK_LIFETIME: Duration = Duration::from_secs(120);
/// How long a request to an object store is tried again after it first fails.
pub const STORAGE_RETRY_TIMEOUT: Duration = Duration::from_secs(45);
/// The longest that a federation keeps a driver or a client waiting for one answer.
pub const FEDERATION_POLL: Duration = Duration::from_secs(10);
/// How long a federation that has ended waits for its clients to hear of that.
pub const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);
/// A client never resends a write that is older than this.
pub const RESEND_WINDOW: Duration = Duration::from_secs(10 * 60);
/// A server forgets a session this long after its last write, when no resend can come.
pub const SESSION_LIFETIME: Duration = RESEND_WINDOW.saturating_mul(3);
