//! Starts one worker.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::thread::JoinHandle;

use rustix::process::Pid;

use crate::output::relay;
use crate::{LaunchError, LocalCluster, Plan, Program, cannot};

pub(crate) struct Worker {
    /// Also its process group.
    pub(crate) pid: Pid,
    pub(crate) rank: usize,
    pub(crate) restarts: u32,
    pub(crate) running: bool,
    pub(crate) relays: [JoinHandle<std::io::Result<()>>; 2],
}

/// The worker's command line, with the interpreter before a script.
pub(crate) fn command_line(program: &Program, plan: &Plan) -> Result<Vec<OsString>, LaunchError> {
    let first =
        plan.command.first().ok_or(LaunchError::Invalid("there is nothing to run".into()))?;
    let script = Path::new(first);
    if script.extension().is_none_or(|extension| extension != "py") {
        return Ok(plan.command.clone());
    }
    if !script.is_file() {
        return Err(LaunchError::Invalid(format!("there is no script {script:?}")));
    }
    Ok([&[program.python.clone(), "--".into()], &plan.command[..]].concat())
}

/// What every worker finds in its environment.
pub(crate) fn environment(
    cluster: &LocalCluster,
    workers: usize,
) -> Result<Vec<(&'static str, String)>, LaunchError> {
    let free = std::net::TcpListener::bind("127.0.0.1:0").and_then(|it| it.local_addr());
    let mut variables = vec![
        ("SHARDWELL_ADDRESS", cluster.address()),
        ("SHARDWELL_TOKEN", cluster.token().into()),
        ("WORLD_SIZE", workers.to_string()),
        ("LOCAL_WORLD_SIZE", workers.to_string()),
        ("MASTER_ADDR", "127.0.0.1".into()),
        ("MASTER_PORT", free.map_err(cannot("find a free port"))?.port().to_string()),
    ];
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    // Python holds back what it writes to a pipe, and each PyTorch would take every core.
    let defaults = [("PYTHONUNBUFFERED", 1), ("OMP_NUM_THREADS", (cores / workers).max(1))];
    let unset = defaults.into_iter().filter(|(name, _)| std::env::var_os(name).is_none());
    variables.extend(unset.map(|(name, value)| (name, value.to_string())));
    Ok(variables)
}

impl Worker {
    /// The supervisor waits for it, along with every other child.
    pub(crate) fn start(
        command_line: &[OsString],
        environment: &[(&str, String)],
        rank: usize,
        restarts: u32,
    ) -> Result<Self, LaunchError> {
        let mut command = Command::new(&command_line[0]);
        command.args(&command_line[1..]).envs(environment.iter().cloned());
        command.env("RANK", rank.to_string()).env("LOCAL_RANK", rank.to_string());
        command.env("SHARDWELL_RESTART_COUNT", restarts.to_string());
        command.stdin(if rank == 0 { Stdio::inherit() } else { Stdio::null() });
        command.stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
        #[cfg(target_os = "linux")]
        die_with_this_thread(&mut command);
        let mut child = command.spawn().map_err(cannot(format!("start {:?}", command_line[0])))?;
        let (stdout, stderr) =
            (child.stdout.take().expect("piped"), child.stderr.take().expect("piped"));
        let relays = [
            std::thread::spawn(move || relay(rank, stdout, std::io::stdout())),
            std::thread::spawn(move || relay(rank, stderr, std::io::stderr())),
        ];
        Ok(Self { pid: Pid::from_child(&child), rank, restarts, running: true, relays })
    }
}

/// The last resort, for when the guard and the supervisor are killed at the same moment.
#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
fn die_with_this_thread(command: &mut Command) {
    use rustix::process::{Signal, set_parent_process_death_signal};
    // SAFETY: the hook makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
}
