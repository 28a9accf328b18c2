//! Where a cluster's token comes from. It is never a flag, which other users could see.

use std::fs::{DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use super::state::state_folder;

const MOST_BYTES: usize = 4096;

/// An empty variable counts as unset.
pub fn variable(name: &str) -> Result<Option<String>, String> {
    let value = std::env::var_os(name).filter(|value| !value.is_empty()).map(|it| it.into_string());
    value.transpose().map_err(|_| format!("{name} is not UTF-8"))
}

/// From `file`, or else `SHARDWELL_TOKEN`, or else the file in `SHARDWELL_TOKEN_FILE`.
pub fn find_token(file: Option<&Path>) -> Result<Option<String>, String> {
    let given = |path: &Path| read(File::open(path).map_err(unreadable(path))?, path);
    match (file, variable("SHARDWELL_TOKEN")?) {
        (Some(file), _) => given(file).map(Some),
        (None, Some(token)) => Ok(Some(token)),
        (None, None) => {
            variable("SHARDWELL_TOKEN_FILE")?.map(|file| given(file.as_ref())).transpose()
        }
    }
}

/// The file with the token of a user's servers and clients that are given none.
///
/// All of the user's clusters share it, so it is found whatever port a server listens on.
#[derive(Clone, Debug)]
pub struct DefaultToken {
    path: PathBuf,
}

impl DefaultToken {
    /// Touches no file.
    pub fn locate() -> Result<Self, String> {
        Ok(Self { path: state_folder()?.join("token") })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Returns `None` if no server has made it yet.
    pub fn read(&self) -> Result<Option<String>, String> {
        let path = &self.path;
        let file = match File::open(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            opened => opened.map_err(unreadable(path))?,
        };
        let metadata = file.metadata().map_err(unreadable(path))?;
        if metadata.uid() != rustix::process::geteuid().as_raw() || metadata.mode() & 0o077 != 0 {
            return Err(format!(
                "the token in {path:?} is not this user's alone; remove the file, and \
                 `shardwell serve` makes a new one"
            ));
        }
        read(file, path).map(Some)
    }

    /// Servers that start at the same moment all get the token of the first.
    pub fn read_or_make(&self) -> Result<String, String> {
        if let Some(token) = self.read()? {
            return Ok(token);
        }
        let made = self.make();
        self.read()?.ok_or_else(|| {
            let why = made.err().unwrap_or(io::ErrorKind::NotFound.into());
            format!(
                "cannot make a token in {:?}: {why}; set XDG_STATE_HOME or SHARDWELL_TOKEN",
                self.path
            )
        })
    }

    fn make(&self) -> io::Result<()> {
        let folder = self.path.parent().expect("it is in the state folder");
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        // Only its owner can open a temporary file, and it gets its name once it is whole.
        let mut draft = tempfile::NamedTempFile::new_in(folder)?;
        writeln!(draft, "{}", shardwell_model::random_token())?;
        draft.as_file().sync_all()?;
        draft.persist_noclobber(&self.path)?;
        File::open(folder)?.sync_all()
    }
}

fn unreadable(path: &Path) -> impl Fn(io::Error) -> String {
    move |error| format!("cannot read a token from {path:?}: {error}")
}

fn read(file: File, path: &Path) -> Result<String, String> {
    if file.metadata().map_err(unreadable(path))?.mode() & 0o022 != 0 {
        return Err(format!(
            "other users can write to {path:?}, and so choose the token; run `chmod go-w` on it"
        ));
    }
    let mut text = String::new();
    file.take(MOST_BYTES as u64 + 1).read_to_string(&mut text).map_err(unreadable(path))?;
    let token = text.trim_start_matches('\u{feff}').trim();
    if token.is_empty() || text.len() > MOST_BYTES || token.contains(char::is_control) {
        return Err(format!("{path:?} must hold a token: one line of at most {MOST_BYTES} bytes"));
    }
    Ok(token.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn servers_that_start_together_make_one_token() {
        let folder = tempfile::tempdir().unwrap();
        let default = DefaultToken { path: folder.path().join("new/token") };
        assert_eq!(default.read(), Ok(None));
        let tokens = std::thread::scope(|scope| {
            let threads = [(); 8].map(|()| scope.spawn(|| default.read_or_make().unwrap()));
            threads.map(|thread| thread.join().unwrap())
        });
        assert_eq!(tokens.map(Some).to_vec(), vec![default.read().unwrap(); 8]);
        assert_eq!(std::fs::read_dir(folder.path().join("new")).unwrap().count(), 1);
    }
}
