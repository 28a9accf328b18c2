//! A table's files, `part-RANK-SHARD[.gz]`, and their lines.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use flate2::bufread::MultiGzDecoder;
use shardwell_model::{Error, ErrorKind};

use crate::{Meter, Result};

/// More than a row of the largest dim takes.
const MOST_LINE_BYTES: u64 = 8 << 20;
/// An origin is a file's position, above a line's number.
const LINE_BITS: u32 = 40;

pub(super) struct Parts(Vec<PathBuf>);

fn shard_of(name: &str) -> Option<u64> {
    let (rank, shard) =
        name.strip_suffix(".gz").unwrap_or(name).strip_prefix("part-")?.split_once('-')?;
    rank.parse::<u64>().ok().and(shard.parse().ok())
}

fn unreadable(path: &Path) -> impl Fn(io::Error) -> Error {
    move |error| {
        let missing = error.kind() == io::ErrorKind::NotFound;
        let reason = if missing { ErrorKind::NotFound } else { ErrorKind::Unavailable };
        Error::new(reason, format!("cannot read {}: {error}", path.display()))
    }
}

impl Parts {
    pub(super) fn find(folder: &Path) -> Result<Self> {
        let mut parts = Vec::new();
        for entry in std::fs::read_dir(folder).map_err(unreadable(folder))? {
            let entry = entry.map_err(unreadable(folder))?;
            let name = entry.file_name().to_string_lossy().into_owned();
            match shard_of(&name) {
                Some(shard) if entry.path().is_file() => parts.push((shard, entry.path())),
                // Skipping it could lose rows in silence.
                _ if name.starts_with("part-") => {
                    return Err(Error::corrupt(
                        entry.path().display(),
                        "it is not a file named part-RRR-SSSSS[.gz]",
                    ));
                }
                _ => {}
            }
        }
        if parts.is_empty() {
            return Err(Error::new(
                ErrorKind::NotFound,
                format!(
                    "{} has no part-RRR-SSSSS files; give one table's folder, such as DIR/000",
                    folder.display()
                ),
            ));
        }
        parts.sort();
        let shards = || parts.iter().map(|&(shard, _)| shard);
        let before = std::iter::once(0).chain(shards().map(|shard| shard.saturating_add(1)));
        if let Some((missing, _)) = before.zip(shards()).find(|(expected, shard)| shard > expected)
        {
            return Err(Error::corrupt(
                folder.display(),
                format!("the file part-???-{missing:05} is missing"),
            ));
        }
        Ok(Self(parts.into_iter().map(|(_, path)| path).collect()))
    }

    pub(super) fn describe(&self, origin: u64) -> String {
        format!(
            "{}:{}",
            self.0[(origin >> LINE_BITS) as usize].display(),
            origin % (1 << LINE_BITS)
        )
    }

    /// Gives `take` each line that is not blank, with its origin.
    pub(super) fn each_line(
        &self,
        meter: &Meter,
        mut take: impl FnMut(u64, &str) -> Result<()>,
    ) -> Result<()> {
        meter
            .expect(self.0.iter().filter_map(|path| path.metadata().ok()).map(|it| it.len()).sum());
        let mut line = String::new();
        for (index, path) in self.0.iter().enumerate() {
            let mut reader = open(path, meter).map_err(unreadable(path))?;
            for origin in (index as u64) << LINE_BITS | 1.. {
                line.clear();
                let bad = |why: &str| Error::corrupt(self.describe(origin), why);
                match reader.by_ref().take(MOST_LINE_BYTES).read_line(&mut line) {
                    Ok(0) => break,
                    Ok(_) if line.trim().is_empty() => {}
                    Ok(_) if line.ends_with('\n') => {
                        take(origin, line.trim_start_matches('\u{feff}'))?
                    }
                    // Its last number may have lost digits.
                    Ok(_) => return Err(bad("the line has no end, so the file was cut")),
                    Err(error) => {
                        return Err(bad(&format!("the file is cut or damaged ({error})")));
                    }
                }
            }
        }
        Ok(())
    }
}

fn open<'a>(path: &Path, meter: &'a Meter) -> io::Result<Box<dyn BufRead + 'a>> {
    let mut file = BufReader::with_capacity(256 << 10, Metered(File::open(path)?, meter));
    let start = file.fill_buf()?;
    // Even a part without rows has gzip's header.
    let cut = start.is_empty() && path.extension().is_some_and(|it| it == "gz");
    Ok(match cut || start.starts_with(&[0x1f, 0x8b]) {
        true => Box::new(BufReader::with_capacity(256 << 10, MultiGzDecoder::new(file))),
        false => Box::new(file),
    })
}

struct Metered<'a>(File, &'a Meter);

impl Read for Metered<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let bytes = self.0.read(out)?;
        self.1.advance(bytes as u64).map_err(|error| io::Error::other(error.message))?;
        Ok(bytes)
    }
}
