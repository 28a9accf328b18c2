//! Three bytes give the rule, the dim, and which parts get gzip. The parts follow, between form
//! feeds. Whatever is imported must be a sound checkpoint of finite numbers.
#![no_main]

use shardwell_checkpoint::paddle::{Layout, Rule, import};
use shardwell_checkpoint::{Chain, verify};
use shardwell_fuzz::checkpoints::open;
use shardwell_fuzz::files::gzip;
use shardwell_fuzz::scratch;
use shardwell_model::SlotSet;
use shardwell_store::Records;

const RULES: [Rule; 5] = [Rule::Sgd, Rule::Adagrad, Rule::StdAdagrad, Rule::Adam, Rule::SharedAdam];
const BETAS: [[f64; 2]; 4] = [[0.9, 0.999], [0.0, 0.5], [0.5, 0.0], [0.999_999_9; 2]];

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&[rule, dim, zipped], parts)) = input.split_first_chunk() else { return };
    let mut layout = Layout::new((dim % 8).into(), RULES[usize::from(rule) % RULES.len()]);
    layout.betas = BETAS[usize::from(dim >> 6)];
    let folder = scratch("paddle");
    for (shard, part) in parts.splitn(3, |&byte| byte == 0x0c).enumerate() {
        let path = folder.join(format!("part-000-{shard:05}"));
        match zipped >> (2 * shard) & 3 {
            1 => std::fs::write(path.with_extension("gz"), gzip(part)),
            2 => std::fs::write(path.with_extension("gz"), part),
            _ => std::fs::write(path, part),
        }
        .unwrap();
    }
    let storage = open(&folder.join("out"));
    let Ok(manifest) = import(&folder, &layout, "t", &storage) else { return };
    verify(&storage, &manifest).unwrap();
    let mut left = manifest.summary().rows;
    let mut check = |records: Records<'_>| {
        // Steps are few enough to look finite too.
        assert!(records.words.iter().all(|word| word.is_finite()), "{records:?}");
        left -= records.ids.len() as u64;
        Ok(())
    };
    Chain::open(&storage, manifest).unwrap().read("t", &SlotSet::all(), &mut check).unwrap();
    assert_eq!(left, 0);
});
