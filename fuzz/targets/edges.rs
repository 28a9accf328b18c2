//! Two bytes give the options and the wrapping, and the file follows.
#![no_main]

use shardwell_ingest::{Column, EdgeFormat, Edges, Format};

fn columns(choice: u8) -> Vec<Column> {
    let at = Column::Position;
    let named = |name: &str| Column::Name(name.into());
    match choice % 8 {
        1 => vec![at(0), at(1)],
        2 => vec![at(0), at(1), at(2)],
        3 => vec![at(2), at(0), at(usize::MAX)],
        4 => vec![at(3), at(3), at(1)],
        5 => vec![named("user"), named("item"), named("rating")],
        6 => vec![named("src"), at(5)],
        _ => Vec::new(),
    }
}

/// The quick way through ordinary lines must agree with the careful one.
fn compare(format: &EdgeFormat, text: &str) {
    let Some((Ok((layout, _)), rest)) =
        text.split_once('\n').map(|(first, rest)| (format.detect(first, None), rest))
    else {
        return;
    };
    let mut quick = Edges::default();
    let mut careful = Edges::default();
    let (bytes, lines) = format.skim(&layout, rest.as_bytes(), &mut quick);
    rest[..bytes].lines().for_each(|line| format.line(&layout, line, &mut careful).unwrap());
    assert_eq!(lines, careful.ends.len() as u64);
    assert_eq!((quick.ends, quick.weights), (careful.ends, careful.weights));
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&[options, wrapping], file)) = input.split_first_chunk() else { return };
    let format = EdgeFormat { columns: columns(options), names: options & 8 != 0 };
    shardwell_fuzz::files::read(&format, wrapping, file, |Edges { ends, weights }| {
        assert!(weights.len() <= ends.len());
        assert!(weights.iter().all(|it| it.is_finite() && it.is_sign_positive()));
    });
    if let Ok(text) = std::str::from_utf8(file) {
        compare(&format, text);
    }
});
