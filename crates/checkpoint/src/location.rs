//! Where checkpoints are, and where a node lets them be.

use std::path::{Component, Path, PathBuf};
use std::{fmt, io};

use object_store::path::Path as Key;
use shardwell_model::{Error, ErrorKind};

use crate::Result;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cloud {
    S3,
    Google,
    Azure,
}

const SCHEMES: [(&str, Cloud); 3] =
    [("s3", Cloud::S3), ("gs", Cloud::Google), ("az", Cloud::Azure)];

#[derive(Clone, Debug)]
pub enum Location {
    /// Absolute.
    Folder(PathBuf),
    Bucket {
        cloud: Cloud,
        name: String,
        prefix: Key,
    },
}

impl Location {
    /// A relative folder is this process's.
    pub fn parse(url: &str) -> Result<Self> {
        let bad = |why: &dyn fmt::Display| {
            Error::invalid(format!("{url:?} is no place for checkpoints: {why}"))
        };
        if url.contains('\0') {
            return Err(bad(&"it holds a NUL"));
        }
        let Some((scheme, rest)) = shardwell_wire::transport::split_scheme(url) else {
            return std::path::absolute(url).map(Self::Folder).map_err(|error| bad(&error));
        };
        let known = SCHEMES.iter().find(|(name, _)| *name == scheme);
        let &(_, cloud) = known.ok_or_else(|| bad(&"give a folder, or s3://, gs:// or az://"))?;
        let (name, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        let plain = |byte: u8| byte.is_ascii_alphanumeric() || b".-_".contains(&byte);
        if !name.starts_with(|first: char| first.is_ascii_alphanumeric())
            || !name.bytes().all(plain)
        {
            return Err(bad(&"a bucket's name is letters, digits, dots and dashes"));
        }
        let prefix = Key::parse(prefix).map_err(|error| bad(&error))?;
        Ok(Self::Bucket { cloud, name: name.into(), prefix })
    }
}

impl fmt::Display for Location {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = match self {
            Self::Folder(path) => path.display().to_string(),
            Self::Bucket { cloud, name, prefix } => {
                let (scheme, _) =
                    SCHEMES.iter().find(|(_, it)| it == cloud).expect("all are listed");
                format!("{scheme}://{name}/{prefix}").trim_end_matches('/').into()
            }
        };
        // A line break in a name must not forge a line in a log.
        text.chars().try_for_each(|letter| match letter.is_control() {
            true => write!(formatter, "{}", letter.escape_default()),
            false => write!(formatter, "{letter}"),
        })
    }
}

/// Where a node reads and writes checkpoints when it is asked to.
#[derive(Clone, Debug)]
pub enum Access {
    /// For a node that serves only the user who started it.
    Anywhere,
    Under(Location),
    Nowhere,
}

impl Access {
    pub(crate) fn check(&self, location: &Location) -> Result<()> {
        let refuse = |why| Err(Error::new(ErrorKind::Unauthorized, why));
        let root = match self {
            Self::Anywhere => return Ok(()),
            Self::Under(root) => root,
            Self::Nowhere => {
                return refuse(
                    "it was started without --storage, so it keeps no checkpoints".into(),
                );
            }
        };
        let inside = match (root, location) {
            (Location::Folder(root), Location::Folder(path)) => {
                resolve(root).zip(resolve(path)).is_some_and(|(root, path)| path.starts_with(root))
            }
            (
                Location::Bucket { cloud, name, prefix },
                Location::Bucket { cloud: its_cloud, name: its_name, prefix: its_prefix },
            ) => (cloud, name) == (its_cloud, its_name) && its_prefix.prefix_matches(prefix),
            _ => false,
        };
        if inside {
            Ok(())
        } else {
            refuse(format!("{location} is not under its --storage, {root}"))
        }
    }
}

/// The path without links or `..`, as far as it exists. `None` if there is no telling where it
/// will lead: past a dangling link, or up from a folder that is yet to be made.
fn resolve(path: &Path) -> Option<PathBuf> {
    let (existing, rest) = path.ancestors().find_map(|start| match start.symlink_metadata() {
        Err(error)
            if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) =>
        {
            None
        }
        _ => Some((start, path.strip_prefix(start).ok()?)),
    })?;
    let downward = rest.components().all(|part| matches!(part, Component::Normal(_)));
    if downward { Some(existing.canonicalize().ok()?.join(rest)) } else { None }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prefix_matches_by_whole_segments() {
        let access = Access::Under(Location::parse("s3://b/runs/").unwrap());
        let allows = |url| Location::parse(url).and_then(|it| access.check(&it)).is_ok();
        assert!(["s3://b/runs", "s3://b/runs/7/"].into_iter().all(allows));
        let outside = ["s3://b/runs2", "s3://b/runs/../x", "s3://c/runs", "gs://b/runs", "/runs"];
        assert!(!outside.into_iter().any(allows));
    }
}
