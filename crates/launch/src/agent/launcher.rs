//! Which launcher started this process, from its environment.

use std::net::SocketAddr;

use crate::error::LaunchError;
use crate::reach;

pub(crate) enum Launcher {
    Pmix,
    /// `srun` without PMIx. The name is unique to its Slurm job step.
    Slurm {
        rank: u32,
        size: u32,
        name: String,
    },
    /// The servers are the first ranks.
    Paddle {
        rank: u32,
        size: u32,
        servers: Vec<SocketAddr>,
    },
}

fn variable(name: &str) -> Option<String> {
    shardwell_wire::transport::variable(name).ok().flatten()
}

fn required(name: &str) -> Result<String, LaunchError> {
    variable(name).ok_or_else(|| LaunchError::Invalid(format!("the launcher has not set {name}")))
}

fn number<T: std::str::FromStr>(name: &str) -> Result<T, LaunchError> {
    let text = required(name)?;
    text.parse().map_err(|_| LaunchError::Invalid(format!("{name} is {text:?}, and no number")))
}

/// How many GPUs this task sees, if Slurm has bound it to some, as `--gpus-per-task` does.
pub(super) fn bound_gpus() -> Option<usize> {
    let visible =
        ["CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"].into_iter().find_map(variable)?;
    let visible = visible.split(',').count();
    // Which of these Slurm sets depends on its version, and on the command that got the flag.
    let mut bindings = ["SLURMD_TRES_BIND", "SLURM_TRES_BIND"].into_iter().filter_map(variable);
    let is_bound = bindings.any(|binding| binding.contains("gpu:"))
        || variable("SLURM_GPUS_PER_TASK").is_some()
        || number("SLURM_GPUS_ON_NODE").is_ok_and(|on_node: usize| on_node > visible);
    is_bound.then_some(visible)
}

impl Launcher {
    /// `None` for a process that is alone, as in a batch script or an interactive shell.
    pub(crate) fn detect() -> Result<Option<Self>, LaunchError> {
        if let Some(role) = variable("TRAINING_ROLE") {
            return Self::paddle(&role).map(Some);
        }
        // mpirun may itself run under srun, so it comes first.
        let sizes = ["OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "PMI_SIZE"];
        let named = sizes.into_iter().find(|name| variable(name).is_some());
        let size: Option<u32> = named.map(number).transpose()?;
        let under_torchrun = variable("TORCHELASTIC_RUN_ID").is_some();
        match (named, size) {
            _ if under_torchrun && number::<u32>("WORLD_SIZE")? > 1 => Err(LaunchError::Invalid(
                "under torchrun, start the script itself, with SHARDWELL_ADDRESS at a standing cluster".into(),
            )),
            (_, Some(0 | 1)) => Ok(None),
            _ if variable("PMIX_RANK").is_some() => Ok(Some(Self::Pmix)),
            (Some("SLURM_STEP_NUM_TASKS"), Some(size)) => {
                let [job, step] = ["SLURM_JOB_ID", "SLURM_STEP_ID"].map(number::<u64>);
                let name = format!("{}.{}", job?, step?);
                Ok(Some(Self::Slurm { rank: number("SLURM_PROCID")?, size, name }))
            }
            (Some(name), Some(size)) => Err(LaunchError::Invalid(format!(
                "this is one of {size} tasks ({name}), and their launcher offers no PMIx to meet \
                 through; use srun, or Open MPI's mpirun"
            ))),
            _ => Ok(None),
        }
    }

    fn paddle(role: &str) -> Result<Self, LaunchError> {
        const LIST: &str = "PADDLE_PSERVERS_IP_PORT_LIST";
        let list = required(LIST)?;
        let trainers = number::<u32>("PADDLE_TRAINERS_NUM")?;
        let address = |entry: &str| {
            let split = entry.trim().rsplit_once(':');
            let parts = split.and_then(|(host, port)| Some((host, port.parse().ok()?)));
            let wrong =
                || LaunchError::Invalid(format!("{LIST} has {entry:?}, which is not IP:PORT"));
            let (host, port) = parts.ok_or_else(wrong)?;
            reach::resolve(host).map(|ip| SocketAddr::new(ip, port))
        };
        let servers: Vec<_> = list.split(',').map(address).collect::<Result<_, _>>()?;
        let rank = match role {
            "TRAINER" => (servers.len() as u32).saturating_add(number("PADDLE_TRAINER_ID")?),
            "PSERVER" => {
                let own =
                    SocketAddr::new(reach::resolve(&required("POD_IP")?)?, number("PADDLE_PORT")?);
                let absent = || {
                    LaunchError::Invalid(format!(
                        "POD_IP and PADDLE_PORT give {own}, which is not in {LIST}"
                    ))
                };
                servers.iter().position(|&server| server == own).ok_or_else(absent)? as u32
            }
            _ => {
                let why = format!("TRAINING_ROLE is {role:?}, and neither PSERVER nor TRAINER");
                return Err(LaunchError::Invalid(why));
            }
        };
        let size = (servers.len() as u32).saturating_add(trainers);
        if rank >= size {
            return Err(LaunchError::Invalid(
                "PADDLE_TRAINER_ID is not below PADDLE_TRAINERS_NUM".into(),
            ));
        }
        Ok(Self::Paddle { rank, size, servers })
    }
}
