//! `shardwell serve`.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use shardwell_checkpoint::{Access, Location};
use shardwell_model::limits::{FAILURE_TIMEOUT, IDLE_TIMEOUT};
use shardwell_server::{
    Config, DataConfig, EtcdConfig, FollowConfig, HttpConfig, Phase, Role, Server, TlsConfig,
};
use shardwell_wire::transport::{DefaultToken, find_token, state_folder, variable};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use tracing::level_filters::LevelFilter;

use crate::arguments::{Following, Serve};
use crate::failure::Failure;

const TICK: Duration = Duration::from_millis(50);
/// Between reminders of what a server that is leaving waits for.
const REMINDER_INTERVAL: Duration = Duration::from_secs(30);

/// Tells the operator when a server that is leaving gets no further.
struct Departure {
    waits_for: String,
    reminder_due: Instant,
    has_reminded: bool,
}

impl Departure {
    fn new(waits_for: String) -> Self {
        Self { waits_for, reminder_due: Instant::now() + FAILURE_TIMEOUT, has_reminded: false }
    }

    /// Returns whether to end now. SIGTERM and SIGHUP often come in pairs, so one counts as a second
    /// signal only after a reminder has said what that would cost.
    fn review(&mut self, server: &Server, terminated: &AtomicBool) -> bool {
        if terminated.swap(false, Ordering::Relaxed) && self.has_reminded {
            return true;
        }
        let waits_for = server.waits_for();
        if waits_for != self.waits_for {
            *self = Self::new(waits_for);
        } else if Instant::now() >= self.reminder_due {
            let cost = match server.data_folder() {
                Some(_) => "",
                None => ", and loses the rows that it alone has",
            };
            tracing::warn!("it waits for {waits_for}; another signal ends it at once{cost}");
            self.reminder_due = Instant::now() + REMINDER_INTERVAL;
            self.has_reminded = true;
        }
        false
    }
}

pub(crate) fn serve(serve: Serve) -> Result<(), Failure> {
    // A launched server shares its terminal with the workers, and says only what is wrong.
    let parent = serve.parent;
    let stay = serve.stay;
    crate::logging::start(
        if parent.is_some() { LevelFilter::WARN } else { LevelFilter::INFO },
        serve.watching.log_format,
    )?;
    let [interrupted, terminated] = [(); 2].map(|()| Arc::new(AtomicBool::new(false)));
    signal_hook::flag::register(SIGINT, interrupted.clone()).map_err(Failure::new)?;
    signal_hook::flag::register(SIGTERM, terminated.clone()).map_err(Failure::new)?;
    if !is_ignored(SIGHUP) {
        signal_hook::flag::register(SIGHUP, terminated.clone()).map_err(Failure::new)?;
    }
    allow_open_files();
    let server = Server::start(config(serve)?)?;

    // It may have to wait for servers that are started only once this one listens.
    if server.is_returning() {
        announce(&server)?;
    }

    let mut known = Phase::Joining;
    let mut departure: Option<Departure> = None;
    let is_durable = server.data_folder().is_some();
    let must_stop = |is_leaving| {
        (is_leaving || is_durable) && interrupted.load(Ordering::Relaxed)
            || parent.is_some_and(shardwell_launch::is_orphaned)
    };
    let is_signalled = || {
        !is_durable && interrupted.swap(false, Ordering::Relaxed)
            || terminated.load(Ordering::Relaxed)
    };
    while !must_stop(departure.is_some()) {
        if let Some(departure) = &mut departure {
            interrupted.fetch_or(departure.review(&server, &terminated), Ordering::Relaxed);
        } else if !stay && is_signalled() {
            departure = Some(Departure::new(server.waits_for()));
            server.leave();
        }
        match server.wait(&known, TICK) {
            phase if phase == known => {}
            Phase::Failed(why) => return Err(Failure::new(why)),
            Phase::Stopped => break,
            phase => {
                if !server.is_returning() {
                    announce(&server)?;
                }
                known = phase;
            }
        }
    }
    tracing::info!("stopping");
    if departure.is_some() {
        server.finish(|| must_stop(true));
    }
    Ok(())
}

/// Whether the process was started with the signal ignored, as `nohup` starts it.
fn is_ignored(signal: i32) -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let mask = mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok());
    mask.is_some_and(|mask| mask >> (signal - 1) & 1 == 1)
}

/// Raises the limit on open files: the usual 1,024 are too few for a large job's connections.
pub(crate) fn allow_open_files() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

fn config(serve: Serve) -> Result<Config, Failure> {
    let role = role(&serve)?;
    let data = data(&serve)?;
    let token = Some(token(&serve)?);
    let storage = match serve.storage {
        Some(root) => Access::Under(Location::parse(&root)?),
        None if serve.parent.is_some() => Access::Anywhere,
        None => Access::Nowhere,
    };
    let Serve {
        listen,
        advertise,
        max_memory,
        replicas,
        machine,
        tls_ca: ca,
        tls_client_ca: client_ca,
        ..
    } = serve;
    let tls = serve.tls_cert.zip(serve.tls_key).map(|(certificate, key)| TlsConfig {
        certificate,
        key,
        ca,
        client_ca,
    });
    let http = serve.watching.http.map(|listen| HttpConfig { listen, token: token.clone() });
    let idle_timeout = serve.idle_timeout.map_or(IDLE_TIMEOUT, |it| Duration::from_secs(it.into()));
    Ok(Config {
        role,
        listen,
        advertise,
        token,
        storage,
        data,
        max_memory,
        replicas,
        machine,
        tls,
        encrypts: serve.encrypt,
        http,
        idle_timeout,
    })
}

fn data(serve: &Serve) -> Result<Option<DataConfig>, Failure> {
    if serve.in_memory || serve.following.follow.is_some() {
        if serve.data.is_some() || serve.sync.is_some() {
            return Err(Failure::wrong_call("--in-memory goes with neither --data nor --sync"));
        }
        if serve.max_disk.is_some() {
            return Err(Failure::wrong_call("--in-memory has no use for --max-disk"));
        }
        return Ok(None);
    }
    let folder = serve.data.clone().map_or_else(state_folder, Ok).map_err(Failure::wrong_call)?;
    let syncs_always = serve.sync.as_deref() == Some("always");
    Ok(Some(DataConfig {
        folder,
        is_by_port: serve.data.is_none(),
        syncs_always,
        max_disk: serve.max_disk,
        is_launched: false,
    }))
}

/// The first line is how scripts learn the address.
fn announce(server: &Server) -> Result<(), Failure> {
    let mut lines = vec![format!("listening on {}", server.address())];
    lines.extend(server.page().map(|url| format!("status page at {url}")));
    lines.extend(server.resp_address().map(|address| format!("the Redis protocol on {address}")));
    lines.extend(server.data_folder().map(|folder| format!("keeping its data in {folder:?}")));
    crate::print(&lines.join("\n"))
}

/// The token that was given, or else the user's default one.
fn token(serve: &Serve) -> Result<String, Failure> {
    if let Some(given) = find_token(serve.token_file.as_deref()).map_err(Failure::wrong_call)? {
        return Ok(given);
    }
    for listen in
        std::iter::once(&serve.listen).chain(&serve.watching.http).chain(&serve.following.resp)
    {
        shardwell_server::check_loopback(listen)?;
    }
    let default = DefaultToken::locate().map_err(Failure::wrong_call)?;
    let token = default.read_or_make().map_err(Failure::wrong_call)?;
    tracing::debug!("the token is in {:?}", default.path());
    Ok(token)
}

fn role(serve: &Serve) -> Result<Role, Failure> {
    if let Following { follow: Some(upstream), tables, dtype, split, resp } = &serve.following {
        return Ok(Role::Follow(FollowConfig {
            upstream: upstream.clone(),
            tables: tables.clone(),
            dtype: dtype.as_deref().map(str::parse).transpose().map_err(Failure::wrong_call)?,
            split: split.clone(),
            resp: resp.clone(),
        }));
    }
    let servers = serve.servers.map_or(serve.replicas.unwrap_or(1) as usize, usize::from);
    let Some(url) = serve.etcd.clone() else {
        return Ok(serve
            .join
            .clone()
            .map_or(Role::First { servers }, |coordinator| Role::Join { coordinator }));
    };
    let login = match (
        serve.etcd_user.clone(),
        variable("SHARDWELL_ETCD_PASSWORD").map_err(Failure::wrong_call)?,
    ) {
        (Some(_), None) | (None, Some(_)) => {
            return Err(Failure::wrong_call("--etcd-user and SHARDWELL_ETCD_PASSWORD go together"));
        }
        (user, password) => user.zip(password),
    };
    let ca = serve.etcd_ca.clone();
    let identity = serve.etcd_cert.clone().zip(serve.etcd_key.clone());
    Ok(Role::Elected { etcd: EtcdConfig { url, ca, identity, login }, servers })
}
