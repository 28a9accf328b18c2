//! Finds the files behind the paths and globs that the user gives.

use std::collections::HashSet;
use std::io;
use std::path::{Path, PathBuf};

use percent_encoding::percent_decode_str;
use shardwell_model::{Error, ErrorKind};
use walkdir::WalkDir;

use crate::Result;

/// Where Delta Lake and Hudi say which of a folder's files count.
const TABLE_LOGS: [&str; 2] = ["_delta_log", ".hoodie"];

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
        match path.to_str().filter(|text| !path.exists() && has_wildcards(text)) {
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
                    // A wildcard must not lead into a folder that a walk would leave out.
                    let literal =
                        path.iter().take_while(|part| !has_wildcards(&part.to_string_lossy()));
                    if !found.iter().skip(literal.count()).any(|part| is_litter(Path::new(part))) {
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
    // Globs and folders may overlap.
    let mut seen = HashSet::new();
    files.retain(|file| seen.insert(file.clone()));
    if files.is_empty() { Err(Error::invalid("no file was given")) } else { Ok(files) }
}

fn has_wildcards(text: &str) -> bool {
    text.contains(['*', '?', '['])
}

/// What systems and batch jobs leave beside data, by Hadoop's rules.
fn is_litter(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name.starts_with('.')
        || name.starts_with('_') && !name.contains('=')
        || name.ends_with("._COPYING_")
        || name.ends_with("_$folder$")
}

/// The columns that the folders above a file stand for, with their values: `year=2024/`.
pub(crate) fn partitions(path: &Path) -> Vec<(String, String)> {
    let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let folders =
        path.parent().into_iter().flatten().filter_map(|name| name.to_str()?.split_once('='));
    folders.map(|(name, value)| (decode(name), decode(value))).collect()
}

/// Adds the file, or all files under the folder in the order of their names.
fn walk(path: &Path, files: &mut Vec<PathBuf>) -> Result<()> {
    let entries = WalkDir::new(path).follow_links(true).sort_by_file_name().into_iter();
    for entry in entries.filter_entry(|entry| entry.depth() == 0 || !is_litter(entry.path())) {
        match entry {
            Ok(entry) if entry.file_type().is_dir() => {
                if let Some(log) = TABLE_LOGS.iter().find(|log| entry.path().join(log).exists()) {
                    return Err(Error::invalid(format!(
                        "{} has {log}, and so may hold files that are no longer its rows; read it with a library for that format, and give the frame",
                        entry.path().display()
                    )));
                }
            }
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
