//! Two bytes give the options and the wrapping, and the file follows.
#![no_main]

use shardwell_ingest::{Column, NodeFormat, Nodes};
use shardwell_wire::messages::Feature;

/// Without a shape, a feature is ragged.
const FEATURES: [(&str, &str, Option<&[u64]>); 6] = [
    ("x", "float32", Some(&[2])),
    ("s", "str", None),
    ("n", "uint64", None),
    ("d", "float64", None),
    ("i", "int32", Some(&[])),
    ("l", "int64", Some(&[2, 2])),
];

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&[options, wrapping], file)) = input.split_first_chunk() else { return };
    let chosen = FEATURES.into_iter().enumerate().filter(|(at, _)| options >> at & 1 == 1);
    let features = chosen.map(|(_, (name, dtype, shape))| Feature {
        node_type: "u".into(),
        name: name.into(),
        dtype: dtype.into(),
        shape: shape.unwrap_or_default().into(),
        ragged: shape.is_none(),
        edge_type: None,
    });
    let features =
        features.map(|feature| (feature.clone(), Some(Column::Name(feature.name)))).collect();
    let id = (options & 64 != 0).then_some(Column::Position(1));
    let format = NodeFormat { node_type: Some("u".into()), id, features, names: options >= 128 };
    shardwell_fuzz::files::read(&format, wrapping, file, |Nodes { ids, values }| {
        for ((feature, _), values) in format.features.iter().zip(values) {
            let item = feature.item_bytes().unwrap() as u32;
            let fits =
                |&bytes: &u32| if feature.ragged { bytes % item == 0 } else { bytes == item };
            assert!(values.lengths.len() == ids.len() && values.lengths.iter().flatten().all(fits));
        }
    });
});
