//! Finds the files behind the paths and globs that the user gives.

use std::io;
use std::path::{Path, PathBuf};

use shardwell_model::{Error, ErrorKind};
use walkdir::WalkDir;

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
            None => walk(path, &mut files)?,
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
                        walk(&found, &mut files)?;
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

/// Adds the file, or all files under the folder in the order of their names.
fn walk(path: &Path, files: &mut Vec<PathBuf>) -> Result<()> {
    let entries = WalkDir::new(path).follow_links(true).sort_by_file_name().into_iter();
    for entry in entries.filter_entry(|entry| entry.depth() == 0 || !is_litter(entry.path())) {
        match entry {
            Ok(entry) if entry.file_type().is_dir() => {}
            Ok(entry) => files.push(entry.into_path()),
            // Editors leave hidden links that lead nowhere.
            Err(error) if error.depth() > 0 && error.path().is_some_and(is_litter) => {}
            Err(error) => {
                let path = error.path().unwrap_or(path).to_owned();
                let looped = || io::Error::other("it is a link back to a folder above it");
                return Err(unreadable(&path)(error.into_io_error().unwrap_or_else(looped)));
            }
        }
    }
    Ok(())
}
