use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use shardwell_wire::messages::{Slot, SlotMap, Table};
use shardwell_wire::table::settings::SparseSettings;
use tempfile::tempdir;

use super::*;
use crate::stored_state::file::SECTOR_BYTES;

const GOLDEN: &[u8] = include_bytes!("../../../../../../tests/golden/cluster-state-1");

fn open(path: PathBuf) -> Result<InFile, String> {
    StateFile::open(path).map(InFile::new)
}

fn with_table(old: &State, name: &str) -> State {
    let mut state = old.clone();
    state.version += 1;
    state.last_table_id += 1;
    let settings = Some(SparseSettings::new(4));
    let table = Table { name: name.into(), id: state.last_table_id, settings, ..Table::default() };
    state.put_table(table.into());
    state
}

/// The states in the golden file: a new cluster, two new tables, and a drop with a move.
fn history() -> Vec<State> {
    let server = |node_id| Member { node_id, address: format!("h:{node_id}"), ..Member::default() };
    let slots = vec![Slot { primary: 1, ..Slot::default() }; 4];
    let first = State {
        cluster_id: 7,
        version: 1,
        coordinator: Some(server(1)),
        servers: vec![server(1), server(2)],
        map: Some(SlotMap { version: 1, slots }),
        replicas: 1,
        ..State::default()
    };
    let second = with_table(&first, "b");
    let third = with_table(&second, "a");
    let mut last = State { version: 4, ..third.clone() };
    last.remove_table("b");
    last.map.as_mut().unwrap().slots[2].primary = 2;
    vec![first, second, third, last]
}

async fn store(file: &InFile, state: &State) -> Result<bool, StoreError> {
    file.store(&mut LeadershipLease::default(), state).await
}

async fn stored(path: &Path) -> Result<Option<State>, String> {
    let file = open(path.into())?;
    Ok(file.campaign(&Member::default()).await.unwrap().unwrap().state)
}

/// Returns the file's length after each state.
async fn store_all(path: &Path, states: &[State]) -> Vec<usize> {
    let file = open(path.into()).unwrap();
    let mut ends = Vec::new();
    for state in states {
        assert!(store(&file, state).await.unwrap());
        ends.push(fs::metadata(path).unwrap().len() as usize);
    }
    ends
}

#[tokio::test]
async fn the_golden_file_opens_and_the_format_is_unchanged() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("state");
    store_all(&path, &history()).await;
    assert_eq!(fs::read(&path).unwrap(), GOLDEN);
    assert_eq!(stored(&path).await, Ok(history().pop()));
}

#[tokio::test]
async fn the_file_is_private_and_stays_gone_once_it_is_forgotten() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("state");
    assert_eq!(stored(&path).await, Ok(None));
    fs::write(folder.path().join("state.new"), "left by a crash").unwrap();
    let file = open(path.clone()).unwrap();
    assert!(store(&file, &history()[0]).await.unwrap());
    assert_eq!(fs::metadata(&path).unwrap().mode() & 0o777, 0o600);
    file.forget().await.unwrap();
    assert!(!store(&file, &history()[1]).await.unwrap());
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
}

#[tokio::test]
async fn a_file_that_is_cut_at_any_byte_has_its_last_whole_state_and_goes_on() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("state");
    let states = history();
    let ends = store_all(&path, &states).await;
    let bytes = fs::read(&path).unwrap();
    for cut in 0..=bytes.len() {
        fs::write(&path, &bytes[..cut]).unwrap();
        let Some(last) = ends.iter().rposition(|&end| end <= cut) else {
            // The first record came by a rename, so no crash cuts it.
            assert!(stored(&path).await.unwrap_err().contains("state\" is damaged"));
            continue;
        };
        assert_eq!(stored(&path).await.unwrap().as_ref(), Some(&states[last]));
        let next = State { version: 9, ..states[last].clone() };
        store_all(&path, std::slice::from_ref(&next)).await;
        assert_eq!(stored(&path).await, Ok(Some(next)));
    }
}

#[tokio::test]
async fn a_lost_sector_is_a_torn_tail_only_in_the_last_record() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("state");
    let mut states = history();
    states.push(with_table(&states[3], &"long".repeat(400)));
    states.push(with_table(&states[4], "last"));
    let ends = store_all(&path, &states).await;
    let whole = fs::read(&path).unwrap();
    for sector in ends[3] / SECTOR_BYTES..ends[4].div_ceil(SECTOR_BYTES) {
        let mut bytes = whole.clone();
        let start = sector * SECTOR_BYTES;
        bytes[start.max(ends[3])..(start + SECTOR_BYTES).min(ends[4])].fill(0);
        fs::write(&path, &bytes).unwrap();
        assert!(stored(&path).await.unwrap_err().contains("is damaged at byte"));
        fs::write(&path, &bytes[..ends[4]]).unwrap();
        assert_eq!(stored(&path).await.unwrap().as_ref(), Some(&states[3]));
    }
}

#[tokio::test]
async fn any_flipped_bit_is_an_error_that_names_the_file() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("state");
    for at in 0..GOLDEN.len() {
        let mut bytes = GOLDEN.to_vec();
        bytes[at] ^= 1 << (at % 8);
        fs::write(&path, &bytes).unwrap();
        let error = stored(&path).await.unwrap_err();
        assert!(error.contains(&format!("{path:?} is damaged")), "{error}");
        assert_eq!(fs::read(&path).unwrap(), bytes);
    }
}

#[tokio::test]
async fn writes_grow_with_the_change_and_the_file_with_the_state() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("state");
    let name = |number: usize| format!("{number:0250}");
    let full =
        (0..500).fold(history().remove(0), |state, number| with_table(&state, &name(number)));
    let mut states = vec![full];
    for number in 0..1000 {
        let mut state = with_table(&states[number], &name(500 + number));
        state.remove_table(&name(number));
        states.push(state);
    }
    let ends = store_all(&path, &states).await;
    let written = |pair: &[usize]| pair[1].checked_sub(pair[0]).unwrap_or(pair[1]);
    assert!(ends.windows(2).map(written).sum::<usize>() < 1000 * 1500);
    assert!(ends.iter().all(|&end| end < ends[0] * 5 / 2));
    assert_eq!(stored(&path).await, Ok(states.pop()));
}

/// Runs itself again in a namespace where it alone sees a disk of 1 MiB.
#[tokio::test]
async fn a_full_disk_is_named_and_the_file_stays_usable() {
    let Some(folder) = std::env::var_os("SMALL_DISK").map(PathBuf::from) else {
        let folder = tempdir().unwrap();
        let on_small_disk = || {
            let mount = r#"mount -t tmpfs -o size=1m tmpfs "$SMALL_DISK" && exec "$@""#;
            let mut command = Command::new("unshare");
            command.args(["--map-root-user", "--mount", "sh", "-c", mount, "sh"]);
            command.env("SMALL_DISK", folder.path());
            command
        };
        if !on_small_disk().arg("true").status().is_ok_and(|status| status.success()) {
            assert!(std::env::var_os("CI").is_none(), "cannot mount a tmpfs");
            return;
        }
        let this_test = [std::env::current_exe().unwrap(), "a_full_disk_is_named_and_the".into()];
        let output = on_small_disk().args(this_test).output().unwrap();
        let said = String::from_utf8_lossy(&output.stdout);
        return assert!(said.contains("ok. 1 passed"), "{said}");
    };
    let path = folder.join("state");
    let file = open(path.clone()).unwrap();
    // After the second state the journal is long, and each write first tries a new file.
    let first = history().remove(0);
    let second = with_table(&first, &"n".repeat(100_000));
    let small = with_table(&second, &"s".repeat(10_000));
    let large = with_table(&small, &"l".repeat(300_000));
    store(&file, &first).await.unwrap();
    store(&file, &second).await.unwrap();
    fs::write(folder.join("rows"), vec![1; 1 << 20]).unwrap_err();

    store(&file, &small).await.unwrap();
    let error = store(&file, &large).await.unwrap_err().to_string();
    assert!(error.ends_with(&format!("{path:?}: the disk is full")), "{error}");
    assert_eq!(stored(&path).await.unwrap().as_ref(), Some(&small));
    let after = with_table(&small, "after");
    store(&file, &after).await.unwrap();
    assert_eq!(stored(&path).await, Ok(Some(after)));

    fs::remove_file(folder.join("rows")).unwrap();
    store(&file, &large).await.unwrap();
    assert_eq!(stored(&path).await, Ok(Some(large)));
}
