//! Two bytes give the options and the wrapping, and the file follows.
#![no_main]

use shardwell_ingest::{Column, EdgeColumns, EdgeFormat, Edges};
use shardwell_wire::messages::Feature;

fn columns(choice: u8) -> EdgeColumns {
    let at = Column::Position;
    let named = |name: &str| Column::Name(name.into());
    let mut columns = EdgeColumns::default();
    (columns.ends, columns.weight) = match choice % 8 {
        1 => (Some([at(0), at(1)]), None),
        2 => (Some([at(0), at(1)]), Some(at(2))),
        3 => (Some([at(2), at(0)]), Some(at(usize::MAX))),
        4 => (Some([at(3), at(3)]), Some(at(1))),
        5 => (Some([named("user"), named("item")]), Some(named("rating"))),
        6 => (Some([named("src"), at(5)]), None),
        _ => (None, None),
    };
    columns.time = (choice & 64 != 0).then(|| at(3));
    columns
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&[options, wrapping], file)) = input.split_first_chunk() else { return };
    let list = Feature {
        name: "features".into(),
        dtype: "float32".into(),
        ragged: true,
        ..Feature::default()
    };
    let features =
        Vec::from_iter((options >= 128).then(|| (list, Column::Name("features".into()))));
    let format = EdgeFormat {
        columns: columns(options),
        features,
        names: options & 8 != 0,
        undirected: false,
    };
    shardwell_fuzz::files::read(
        &format,
        wrapping,
        file,
        |Edges { ends, weights, times, values, .. }| {
            assert!(weights.len() <= ends.len());
            assert!(weights.iter().all(|it| it.is_finite() && it.is_sign_positive()));
            assert!(times.is_empty() || times.len() == ends.len());
            assert!(values.iter().all(|values| values.lengths.len() == ends.len()));
        },
    );
});
