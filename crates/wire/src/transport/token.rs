//! Where a cluster's token comes from. It is never a flag, which other users could see.

use std::io::Read;
use std::path::Path;

const MOST_BYTES: usize = 4096;

/// An empty variable counts as unset.
pub fn variable(name: &str) -> Result<Option<String>, String> {
    let value = std::env::var_os(name).filter(|value| !value.is_empty()).map(|it| it.into_string());
    value.transpose().map_err(|_| format!("{name} is not UTF-8"))
}

/// From `file`, or else `SHARDWELL_TOKEN`, or else the file in `SHARDWELL_TOKEN_FILE`.
pub fn find_token(file: Option<&Path>) -> Result<Option<String>, String> {
    match (file, variable("SHARDWELL_TOKEN")?) {
        (Some(file), _) => read(file).map(Some),
        (None, Some(token)) => Ok(Some(token)),
        (None, None) => {
            variable("SHARDWELL_TOKEN_FILE")?.map(|file| read(file.as_ref())).transpose()
        }
    }
}

fn read(path: &Path) -> Result<String, String> {
    let mut text = String::new();
    let read = std::fs::File::open(path)
        .and_then(|file| file.take(MOST_BYTES as u64 + 1).read_to_string(&mut text));
    read.map_err(|error| format!("cannot read a token from {path:?}: {error}"))?;
    let token = text.trim_start_matches('\u{feff}').trim();
    if token.is_empty() || text.len() > MOST_BYTES || token.contains(char::is_control) {
        return Err(format!("{path:?} must hold a token: one line of at most {MOST_BYTES} bytes"));
    }
    Ok(token.into())
}
