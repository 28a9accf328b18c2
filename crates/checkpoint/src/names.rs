//! What files are called. Only names of exactly these forms are ever read or deleted.

use serde::{Deserialize, Serialize};

pub(crate) const EXTRA: &str = "extra";
/// It marks a save as under way. In a folder, it is then filled and renamed to be the manifest.
pub(crate) const DRAFT: &str = "manifest.draft";

/// Which checkpoint. The id tells apart two that were given one number, here or elsewhere.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Stamp {
    pub number: u64,
    #[serde(with = "hex")]
    pub id: u64,
}

impl Stamp {
    /// The name of the folder that holds the checkpoint's data files.
    pub fn folder(self) -> String {
        format!("checkpoint-{:08}-{:016x}", self.number, self.id)
    }

    pub(crate) fn of_folder(name: &str) -> Option<Self> {
        let (number, id) = name.strip_prefix("checkpoint-")?.split_once('-')?;
        let stamp = Self { number: number.parse().ok()?, id: u64::from_str_radix(id, 16).ok()? };
        (stamp.folder() == name).then_some(stamp)
    }

    pub(crate) fn path(self, file: &str) -> String {
        format!("{}/{file}", self.folder())
    }
}

pub(crate) fn manifest(number: u64) -> String {
    format!("checkpoint-{number:08}.json")
}

pub(crate) fn number_of_manifest(name: &str) -> Option<u64> {
    let number = name.strip_prefix("checkpoint-")?.strip_suffix(".json")?.parse().ok()?;
    ((1..u64::MAX).contains(&number) && manifest(number) == name).then_some(number)
}

pub(crate) fn data_file(id: u64) -> String {
    format!("{id:016x}.rows")
}

/// Whether a save could have put this file in a checkpoint's folder.
pub(crate) fn is_ours(file: &str) -> bool {
    let id = file.strip_suffix(".rows").and_then(|id| u64::from_str_radix(id, 16).ok());
    [EXTRA, DRAFT].contains(&file) || id.is_some_and(|id| data_file(id) == file)
}

/// 64 bits as text, since many readers of JSON would round them.
pub(crate) mod hex {
    use serde::{Deserialize, Deserializer, Serializer, de};

    pub(crate) fn serialize<S: Serializer>(bits: &u64, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(&format!("{bits:016x}"))
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<u64, D::Error> {
        let text = String::deserialize(from)?;
        let bits = u64::from_str_radix(&text, 16).ok();
        bits.filter(|bits| format!("{bits:016x}") == text)
            .ok_or_else(|| de::Error::custom("expected 16 hexadecimal digits"))
    }
}
