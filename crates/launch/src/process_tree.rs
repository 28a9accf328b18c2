//! Parents, children and orphans.

use rustix::process::{Pid, Signal, WaitOptions, getppid, kill_process, waitpid};

/// Whether the process that started this one is gone.
///
/// Asking often is the one way that is both portable and right: a pipe's other end is copied by
/// every fork, and Linux's death signal comes when the parent *thread* ends.
pub fn is_orphaned(parent: u32) -> bool {
    getppid().is_none_or(|pid| pid.as_raw_pid() as u32 != parent)
}

/// Becomes the parent of every descendant whose own parent dies, however it has detached itself.
pub(crate) fn adopt_orphans() {
    #[cfg(target_os = "linux")]
    let _ = rustix::process::set_child_subreaper(Some(rustix::process::getpid()));
}

/// This process's children, where there is a `/proc` to ask.
pub(crate) fn children() -> Vec<Pid> {
    let ours = std::process::id().to_string();
    let child = |entry: std::fs::DirEntry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        let stat = std::fs::read(entry.path().join("stat")).ok()?;
        // The state and the parent follow the name, which is in brackets and may hold anything.
        let fields = std::str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?;
        (fields.split_whitespace().nth(1)? == ours).then_some(pid)
    };
    std::fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(child).collect()
}

/// Kills generation after generation, as each is adopted. A child keeps its pid until it is
/// waited for, so no stranger can be hit.
pub(crate) fn end_descendants(spared: &[Pid]) {
    loop {
        let mut generation = children();
        generation.retain(|&pid| !spared.contains(&pid) && kill_process(pid, Signal::KILL).is_ok());
        if generation.is_empty() {
            return;
        }
        generation.into_iter().for_each(|pid| _ = waitpid(Some(pid), WaitOptions::empty()));
    }
}
