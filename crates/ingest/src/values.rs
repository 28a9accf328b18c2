//! From cells to a feature's values.

use half::f16;
use shardwell_wire::messages::Feature;

use crate::Parsed;
use crate::cells::{Cell, utf8};

/// One feature of some rows.
#[derive(Default)]
pub struct Values {
    /// The bytes of each row's value, if it has one.
    pub lengths: Vec<Option<u32>>,
    pub bytes: Vec<u8>,
}

impl Values {
    /// Adds a row, whose value is all that its cells hold.
    pub(crate) fn push<'a>(
        &mut self,
        feature: &Feature,
        cells: impl Iterator<Item = Cell<'a>>,
    ) -> Parsed<()> {
        let start = self.bytes.len();
        let mut numbers = None;
        for cell in cells.filter(|cell| !matches!(cell, Cell::Absent | Cell::Empty)) {
            *numbers.get_or_insert(0) += append(feature, cell, &mut self.bytes)
                .map_err(|why| format!("feature {:?} has {why}", feature.name))?;
        }
        let length = self.bytes.len() - start;
        if let Some(numbers) = numbers
            && !feature.ragged
            && length != feature.item_bytes()?
        {
            let Feature { name, shape, .. } = feature;
            return Err(format!("feature {name:?} has {numbers} numbers, not the shape {shape:?}"));
        }
        self.lengths.push(numbers.map(|_| length.try_into().unwrap_or(u32::MAX)));
        Ok(())
    }
}

/// Returns how many numbers the cell held.
fn append(feature: &Feature, cell: Cell<'_>, bytes: &mut Vec<u8>) -> Parsed<usize> {
    let dtype = &*feature.dtype;
    match cell {
        Cell::Text(text) if dtype == "bytes" => bytes.extend_from_slice(text),
        Cell::Text(text) if dtype == "str" => {
            bytes.extend_from_slice(utf8(text).map_err(|_| "text that is not UTF-8")?.as_bytes());
        }
        Cell::Integer(number) if dtype == "str" => bytes.extend(number.to_string().bytes()),
        Cell::List(array, range) => {
            range.clone().try_for_each(|at| number(dtype, &array.item(at), bytes))?;
            return Ok(range.len());
        }
        Cell::Text(text) => {
            let (text, is_bracketed) = match text {
                [b'[', inner @ .., b']'] | [b'{', inner @ .., b'}'] => (inner, true),
                // Without a comma it is no tuple, and a spreadsheet writes a negative number so.
                [b'(', inner @ .., b')'] if inner.is_empty() || inner.contains(&b',') => {
                    (inner, true)
                }
                _ => (text, false),
            };
            // Otherwise a comma could be a decimal one.
            let has_commas = is_bracketed || feature.shape.iter().any(|&length| length > 1);
            let separates = |byte: &u8| {
                byte.is_ascii_whitespace() || has_commas && matches!(byte, b',' | b'[' | b']')
            };
            let mut count = 0;
            for part in text.split(separates).filter(|part| !part.is_empty()) {
                number(dtype, &Cell::Text(part), bytes)?;
                count += 1;
            }
            return Ok(count);
        }
        cell => number(dtype, &cell, bytes)?,
    }
    Ok(1)
}

fn number(dtype: &str, cell: &Cell<'_>, bytes: &mut Vec<u8>) -> Parsed<()> {
    let unfit = || format!("{}, which is no {dtype}", cell.show());
    macro_rules! whole {
        ($kind:ty) => {{
            let number = cell.whole()?.and_then(|number| <$kind>::try_from(number).ok());
            bytes.extend(number.ok_or_else(unfit)?.to_le_bytes())
        }};
    }
    macro_rules! real {
        ($narrow:expr) => {{
            let wide = cell.real().ok_or_else(unfit)?;
            let narrow = Some($narrow(wide)).filter(|it| it.is_finite() || !wide.is_finite());
            bytes.extend(narrow.ok_or_else(unfit)?.to_le_bytes())
        }};
    }
    match (dtype, cell) {
        ("float32", _) => real!(|wide: f64| wide as f32),
        ("float64", _) => real!(|wide: f64| wide),
        ("float16", _) => real!(f16::from_f64),
        ("int64", Cell::Time(_) | Cell::Text(_)) => {
            bytes.extend(cell.time().map_err(|_| unfit())?.to_le_bytes());
        }
        ("int64", _) => whole!(i64),
        ("int32", _) => whole!(i32),
        ("int16", _) => whole!(i16),
        ("int8", _) => whole!(i8),
        ("uint64", _) => whole!(u64),
        ("uint32", _) => whole!(u32),
        ("uint16", _) => whole!(u16),
        ("uint8", _) => whole!(u8),
        ("bool", Cell::Text(text)) if text.eq_ignore_ascii_case(b"true") => bytes.push(1),
        ("bool", Cell::Text(text)) if text.eq_ignore_ascii_case(b"false") => bytes.push(0),
        ("bool", _) => {
            bytes.push(cell.whole()?.filter(|it| (0..2).contains(it)).ok_or_else(unfit)? as u8)
        }
        _ => return Err(unfit()),
    }
    Ok(())
}
