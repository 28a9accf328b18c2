//! From what the user names to files.

use std::io;
use std::path::{Path, PathBuf};

use shardwell_model::{Error, ErrorKind};

use crate::Result;

pub(crate) fn unreadable(path: &Path) -> impl Fn(io::Error) -> Error {
    move |error| {
        let reason = if error.kind() == io::ErrorKind::NotFound {
            ErrorKind::NotFound
        } else {
            ErrorKind::InvalidInput
        };
        Error::new(reason, format!("cannot read {}: {error}", path.display()))
    }
}

/// Each of `paths` is a file, a folder or a glob.
pub(crate) fn expand(paths: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for path in paths {
        let before = files.len();
        match path.to_str().filter(|text| !path.exists() && text.contains(['*', '?', '['])) {
            None => walk(path, 0, &mut files)?,
            Some(pattern) => {
                let options = glob::MatchOptions {
                    require_literal_leading_dot: true,
                    ..glob::MatchOptions::new()
                };
                for found in glob::glob_with(pattern, options)
                    .map_err(|error| Error::invalid(format!("{pattern}: {error}")))?
                {
                    let found = found.map_err(|error| Error::invalid(error.to_string()))?;
                    if !is_litter(&found) {
                        walk(&found, 0, &mut files)?;
                    }
                }
            }
        }
        if files.len() == before {
            return Err(Error::new(
                ErrorKind::NotFound,
                format!("{} names no file", path.display()),
            ));
        }
    }
    if files.is_empty() { Err(Error::invalid("no file was given")) } else { Ok(files) }
}

/// What systems and batch jobs leave beside data.
fn is_litter(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name.starts_with('.') || ["_SUCCESS", "_metadata", "_common_metadata"].contains(&&*name)
}

fn walk(path: &Path, depth: usize, files: &mut Vec<PathBuf>) -> Result<()> {
    if !path.metadata().map_err(unreadable(path))?.is_dir() {
        files.push(path.into());
        return Ok(());
    }
    if depth == 32 {
        return Err(Error::invalid(format!(
            "{} is too deep; does a link lead back?",
            path.display()
        )));
    }
    let entries = path
        .read_dir()
        .and_then(|entries| entries.map(|it| Ok(it?.path())).collect::<io::Result<Vec<_>>>());
    let mut entries = entries.map_err(unreadable(path))?;
    entries.sort();
    entries.iter().filter(|it| !is_litter(it)).try_for_each(|entry| walk(entry, depth + 1, files))
}
