//! Starts one worker.

use std::ffi::OsString;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};
use std::thread::JoinHandle;

use rustix::process::Pid;

use crate::error::{LaunchError, cannot};
use crate::output::relay;
use crate::plan::{Plan, Program};

pub(crate) struct Worker {
    /// Also the id of the worker's process group.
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

/// What all workers on one machine are told.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct WorkerEnv {
    /// The coordinator's address.
    #[prost(string, tag = "1")]
    pub(crate) address: String,
    #[prost(uint32, tag = "2")]
    pub(crate) workers: u32,
    #[prost(uint32, tag = "3")]
    pub(crate) local_workers: u32,
    /// Where rank 0 may listen for `torch.distributed`.
    #[prost(string, tag = "4")]
    pub(crate) master_host: String,
    #[prost(uint32, tag = "5")]
    pub(crate) master_port: u32,
}

pub(crate) type Variables = Vec<(String, String)>;

impl WorkerEnv {
    /// Scripts take `LOCAL_RANK` for the number of their GPU, and a task that is bound to `gpus` of
    /// its own numbers those from 0.
    pub(crate) fn variables(
        &self,
        token: Option<&str>,
        local_rank: usize,
        gpus: Option<usize>,
    ) -> Variables {
        let local_size = gpus.unwrap_or(usize::MAX).min(self.local_workers as usize);
        let mut variables = vec![
            ("SHARDWELL_ADDRESS", self.address.clone()),
            ("WORLD_SIZE", self.workers.to_string()),
            ("LOCAL_RANK", (local_rank % local_size).to_string()),
            ("LOCAL_WORLD_SIZE", local_size.to_string()),
            ("MASTER_ADDR", self.master_host.clone()),
            ("MASTER_PORT", self.master_port.to_string()),
        ];
        variables.extend(token.map(|token| ("SHARDWELL_TOKEN", token.into())));
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        // Slurm gives each task its own cores, and says how many.
        let share = match std::env::var_os("SLURM_STEP_ID") {
            Some(_) => std::env::var("SLURM_CPUS_PER_TASK").ok().and_then(|cpus| cpus.parse().ok()),
            None => None,
        };
        let threads = share.unwrap_or(cores / self.local_workers as usize).max(1);
        // Python holds back what it writes to a pipe, and each PyTorch would take every core.
        let defaults = [("PYTHONUNBUFFERED", 1), ("OMP_NUM_THREADS", threads)];
        let unset = defaults.into_iter().filter(|(name, _)| std::env::var_os(name).is_none());
        variables.extend(unset.map(|(name, value)| (name, value.to_string())));
        variables.into_iter().map(|(name, value)| (name.into(), value)).collect()
    }
}

/// The status as a shell reports it: 128 and the signal's number for a killed process.
pub(crate) fn exit_code(status: ExitStatus) -> u8 {
    status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)) as u8
}

impl Worker {
    /// The caller must reap the process, as `WorkerGroup::poll` does for every child.
    pub(crate) fn start(
        command_line: &[OsString],
        variables: Variables,
        rank: usize,
        restarts: u32,
    ) -> Result<Self, LaunchError> {
        let mut command = Command::new(&command_line[0]);
        // With these, MPI would wait for the launcher's tasks that are servers.
        let of_launcher = |name: &OsString| {
            let name = name.to_string_lossy();
            ["PMIX_", "PMI_", "OMPI_COMM_WORLD_"].iter().any(|it| name.starts_with(it))
                && !name.starts_with("PMIX_MCA_")
        };
        for name in std::env::vars_os().map(|(name, _)| name).filter(of_launcher) {
            command.env_remove(name);
        }
        // Inherited TLS settings are for some other cluster.
        ["SHARDWELL_TLS_CA", "SHARDWELL_TLS_CERT", "SHARDWELL_TLS_KEY"]
            .iter()
            .for_each(|it| _ = command.env_remove(it));
        command.args(&command_line[1..]).envs(variables).env("RANK", rank.to_string());
        command.env("SHARDWELL_RESTART_COUNT", restarts.to_string());
        command.stdin(if rank == 0 { Stdio::inherit() } else { Stdio::null() });
        command.stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
        #[cfg(target_os = "linux")]
        die_with_this_thread(&mut command);
        let mut child = command.spawn().map_err(cannot(format!("start {:?}", command_line[0])))?;
        let stdout = child.stdout.take().expect("piped");
        let stderr = child.stderr.take().expect("piped");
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
