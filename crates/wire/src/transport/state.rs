//! Where a user's servers keep what outlives them.

use std::path::PathBuf;

/// `$XDG_STATE_HOME/shardwell`, or else `~/.local/state/shardwell`. It may not exist yet.
pub fn state_folder() -> Result<PathBuf, String> {
    // The XDG specification says to ignore a relative path.
    let named = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from);
    let named = named.filter(|path| path.is_absolute());
    let home = || std::env::home_dir().filter(|home| home.is_absolute());
    match named.or_else(|| Some(home()?.join(".local/state"))) {
        Some(base) => Ok(base.join("shardwell")),
        None => Err("this user has no home folder; set XDG_STATE_HOME to an absolute path".into()),
    }
}
