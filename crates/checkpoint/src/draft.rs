//! A checkpoint that is being written, and that nobody can see until it is committed.

use shardwell_model::limits::MAX_CHAIN;
use shardwell_model::{Error, ErrorKind};
use xxhash_rust::xxh3::xxh3_64;

use crate::manifest::Blob;
use crate::{Chain, Manifest, Result, Stamp, Storage, TableEntry, catalog, names};

#[derive(Clone)]
pub struct Draft {
    storage: Storage,
    pub stamp: Stamp,
    /// The latest checkpoint, if it was asked for and is fit to build on.
    pub parent: Option<Manifest>,
}

impl Draft {
    pub fn begin(storage: &Storage, incremental: bool) -> Result<Self> {
        let latest = match catalog::numbers(storage) {
            Err(error) if error.kind == ErrorKind::NotFound => None,
            numbers => numbers?.pop(),
        };
        let base = if incremental { latest } else { None };
        let parent = match base.map(|number| sound(storage, number)) {
            Some(Err(error)) if error.kind != ErrorKind::Corrupt => return Err(error),
            parent => parent.and_then(|it| it.ok().flatten()),
        };
        let stamp = Stamp { number: latest.unwrap_or(0) + 1, id: shardwell_model::random_u64() };
        storage.make_folder(&stamp.folder())?;
        Ok(Self { storage: storage.clone(), stamp, parent })
    }

    /// Writes `extra`, and checks that every file of the checkpoint has arrived.
    pub fn complete(
        &self,
        mut tables: Vec<TableEntry>,
        extra: &[u8],
        exact: bool,
    ) -> Result<Manifest> {
        let blob = Blob { bytes: extra.len() as u64, checksum: xxh3_64(extra) };
        if !extra.is_empty() {
            self.storage.meter().expect(blob.bytes);
            let mut file = self.storage.create(self.stamp.path(names::EXTRA))?;
            file.write(extra).and_then(|()| file.finish())?;
        }
        tables.sort_by(|left, right| left.name.cmp(&right.name));
        let parent = match (tables.iter().find(|it| it.needs_parent()), &self.parent) {
            (None, _) => None,
            (Some(_), Some(parent)) => Some(parent.stamp),
            (Some(table), None) => {
                return Err(Error::unavailable(format!(
                    "some of table {:?} was not saved",
                    table.name
                )));
            }
        };
        let created = shardwell_model::wall_micros();
        let extra = (!extra.is_empty()).then_some(blob);
        let manifest = Manifest {
            stamp: self.stamp,
            parent,
            created,
            exact,
            steps: Vec::new(),
            extra,
            tables,
        };
        manifest.check_files(&self.storage).map_err(|error| match error.kind {
            ErrorKind::Corrupt => {
                Error::unavailable(format!("{error}; do all servers see the same storage?"))
            }
            _ => error,
        })?;
        Ok(manifest)
    }

    /// After an error whose reason is `OutcomeUnknown`, the draft must not be abandoned.
    pub fn commit(&self, manifest: &Manifest) -> Result<()> {
        let number = self.stamp.number;
        let place = self.storage.location();
        let draft = self.stamp.path(names::DRAFT);
        let name = names::manifest(number);
        if self.storage.commit(&draft, &name, &manifest.to_bytes())? {
            return Ok(());
        }
        Err(Error::unavailable(format!(
            "another cluster saved checkpoint {number} in {place} meanwhile; give each a place of its own"
        )))
    }

    /// Deletes what it can. The next save to succeed deletes the rest.
    pub fn abandon(&self) {
        let _ = catalog::delete_data(&self.storage, self.stamp);
    }
}

/// A checkpoint whose chain has all its files, and room for one more.
fn sound(storage: &Storage, number: u64) -> Result<Option<Manifest>> {
    let chain = Chain::open(storage, Manifest::read(storage, number)?)?;
    chain.manifests().iter().try_for_each(|manifest| manifest.check_files(storage))?;
    Ok((chain.manifests().len() < MAX_CHAIN).then(|| chain.head().clone()))
}
