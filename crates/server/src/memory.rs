//! How much memory a server may use, and what for.

use std::path::Path;

use shardwell_memory::{Budget, OutOfMemory};
use shardwell_model::Error;
use shardwell_model::limits::SERVER_BYTES_IN_FLIGHT;

/// About what the program itself takes, with the buffers of a restore.
const PROCESS_BYTES: usize = 40 << 20;
/// What one thread of a restore reads ahead.
const READER_BYTES: usize = 8 << 20;

/// The shares of `--max-memory`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Allowance {
    pub(crate) total: u64,
    pub(crate) tables: usize,
    /// Rows that just fitted may take a little more when they are restored.
    pub(crate) overdraft: usize,
    /// For prepared steps, once the tables have taken all of theirs.
    pub(crate) gradients: usize,
    pub(crate) requests: usize,
    pub(crate) idle_buffers: usize,
    /// For the memory that connections from this machine share with the node.
    pub(crate) shared: usize,
}

impl Allowance {
    /// What tables may not take is for requests, and for saving a full server.
    pub(crate) fn new(total: u64) -> Self {
        let reserve = (total / 4).min(1 << 30) + total.saturating_sub(4 << 30) / 16;
        let [tables, reserve] =
            [total - reserve, reserve].map(|it| it.try_into().unwrap_or(usize::MAX));
        Self {
            total,
            tables,
            overdraft: (reserve - PROCESS_BYTES.min(reserve / 2)) / 2,
            gradients: reserve / 2,
            requests: (reserve / 2).clamp(1, SERVER_BYTES_IN_FLIGHT),
            idle_buffers: reserve / 4,
            shared: reserve / 16,
        }
    }

    /// The cores that a restore may use, since each one's buffers are outside the tables' budget.
    pub(crate) fn most_readers(&self) -> usize {
        (self.idle_buffers / READER_BYTES).max(2)
    }
}

/// What a node's tables, graphs and federations pay for their memory from.
#[derive(Clone)]
pub(crate) struct Budgets {
    pub(crate) allowance: Allowance,
    pub(crate) tables: Budget,
    /// For the gradients of prepared steps, once the tables have taken all of theirs.
    pub(crate) spare: Budget,
}

impl Budgets {
    pub(crate) fn new(total: u64) -> Self {
        let allowance = Allowance::new(total);
        Self {
            allowance,
            tables: Budget::new(allowance.tables),
            spare: Budget::new(allowance.gradients),
        }
    }

    /// For a restore or a copy, whose rows fitted once and so must fit again.
    pub(crate) fn overdrawn(&self) -> Budget {
        self.tables.with_overdraft(self.allowance.overdraft)
    }

    /// What a table's new settings may take. A limit is what a full table needs, so they get half
    /// of the overdraft. The other half lets the result be restored.
    pub(crate) fn left_for_settings(&self) -> usize {
        let limit = self.tables.limit().saturating_add(self.allowance.overdraft / 2);
        limit.saturating_sub(self.tables.used())
    }

    /// A follower cannot refuse a change, so it can end up here.
    pub(crate) fn is_exceeded(&self) -> bool {
        self.tables.used() > self.tables.limit().saturating_add(self.allowance.overdraft)
    }
}

pub(crate) fn no_buffer(_: OutOfMemory) -> Error {
    Error::unavailable("the server has no memory for the request")
}

/// Reads a size such as `8GiB`, `500MB` or `1000000`.
pub fn parse_max_memory(text: &str) -> Result<u64, String> {
    let bytes = parse_size::parse_size(text).ok().filter(|&bytes| bytes > 0);
    bytes.ok_or_else(|| format!("a size is above zero and looks like 8GiB or 500MB, not {text:?}"))
}

/// The same for a data folder, whose log takes some room however little it holds.
pub fn parse_max_disk(text: &str) -> Result<u64, String> {
    let bytes = Some(parse_max_memory(text)?).filter(|&bytes| bytes >= 64 << 20);
    bytes.ok_or_else(|| format!("a data folder needs at least 64MiB, not {text:?}"))
}

/// Nine tenths of the machine's memory, or of the cgroup's limit if that is lower.
pub fn default_max_memory() -> u64 {
    let groups = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let limit = cgroup_limit(&groups, Path::new("/sys/fs/cgroup"));
    limit.unwrap_or(u64::MAX).min(machine_memory()) / 10 * 9
}

/// This process's bytes in memory, where there is a `/proc` to ask.
pub(crate) fn resident() -> Option<u64> {
    let pages: u64 =
        std::fs::read_to_string("/proc/self/statm").ok()?.split(' ').nth(1)?.parse().ok()?;
    Some(pages * rustix::param::page_size() as u64)
}

#[cfg(target_os = "linux")]
fn machine_memory() -> u64 {
    let machine = rustix::system::sysinfo();
    machine.totalram as u64 * u64::from(machine.mem_unit)
}

#[cfg(not(target_os = "linux"))]
fn machine_memory() -> u64 {
    u64::MAX
}

/// The lowest limit on the way from this process's group to the root, in version 1 or 2.
fn cgroup_limit(groups: &str, root: &Path) -> Option<u64> {
    let limit = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let (mount, file) = match controllers {
            "" => (root.to_owned(), "memory.max"),
            _ if controllers.split(',').any(|it| it == "memory") => {
                (root.join("memory"), "memory.limit_in_bytes")
            }
            _ => return None,
        };
        let read = |group: &Path| {
            std::fs::read_to_string(mount.join(group).join(file)).ok()?.trim().parse().ok()
        };
        Path::new(group.trim_start_matches('/')).ancestors().filter_map(read).min()
    };
    groups.lines().filter_map(limit).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_limit_above_a_group_counts() {
        let root = tempfile::tempdir().unwrap();
        for (file, limit) in [
            ("job/step/memory.max", "max\n"),
            ("job/memory.max", "5000\n"),
            ("memory/memory.limit_in_bytes", "7000\n"),
        ] {
            let path = root.path().join(file);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, limit).unwrap();
        }
        assert_eq!(cgroup_limit("0::/job/step\n", root.path()), Some(5000));
        // A container sees its own group as the root, under the host's name for it.
        assert_eq!(cgroup_limit("5:cpu:/job\n4:memory:/docker/1f\n", root.path()), Some(7000));
        assert_eq!(cgroup_limit("0::/other\n", root.path()), None);
    }
}
