//! From Parquet's levels and physical values to arrays.

use half::f16;
use parquet::basic::{ConvertedType, LogicalType, TimeUnit, Type as Physical};
use parquet::column::reader::{ColumnReader, ColumnReaderImpl};
use parquet::data_type::{AsBytes, DataType};
use parquet::schema::types::{ColumnDescriptor, Type};

use super::damaged;
use crate::{Array, Items, Parsed};

const DAY_NANOS: i64 = 86_400_000_000_000;
/// Of one batch of one column. A dictionary lets a small file stand for far more.
const MOST_TEXT_BYTES: usize = 1 << 30;

/// The nanoseconds in a unit, if the column holds dates.
fn nanos_of(column: &ColumnDescriptor) -> Option<i64> {
    match (column.logical_type_ref(), column.converted_type()) {
        (Some(LogicalType::Timestamp(it)), _) if matches!(it.unit, TimeUnit::NANOS) => Some(1),
        (_, ConvertedType::TIMESTAMP_MICROS) => Some(1_000),
        (_, ConvertedType::TIMESTAMP_MILLIS) => Some(1_000_000),
        (_, ConvertedType::DATE) => Some(DAY_NANOS),
        _ => (column.physical_type() == Physical::INT96).then_some(1),
    }
}

fn is_decimal(column: &ColumnDescriptor) -> bool {
    column.converted_type() == ConvertedType::DECIMAL
}

pub(super) fn is_narrow(column: &ColumnDescriptor) -> bool {
    let is_bytes =
        matches!(column.physical_type(), Physical::BYTE_ARRAY | Physical::FIXED_LEN_BYTE_ARRAY);
    column.max_rep_level() == 0 && (!is_bytes || is_decimal(column))
}

pub(super) fn is_numeric(column: &ColumnDescriptor) -> bool {
    is_narrow(column) && nanos_of(column).is_none()
}

/// Up to `most` rows of a leaf whose outermost type is `root`.
pub(super) fn read(
    reader: &mut ColumnReader,
    column: &ColumnDescriptor,
    root: &Type,
    most: usize,
) -> Parsed<Array> {
    let leaf = Leaf { column, is_optional: root.is_optional(), most };
    match reader {
        ColumnReader::BoolColumnReader(it) => {
            leaf.read(it, |all| Ok(Items::Signed(all.into_iter().map(i64::from).collect())))
        }
        ColumnReader::Int32ColumnReader(it) => leaf.read(it, |all| {
            let is_unsigned = column.converted_type() == ConvertedType::UINT_32;
            let widen =
                |number: i32| if is_unsigned { (number as u32).into() } else { number.into() };
            integers(all.into_iter().map(widen).collect(), column)
        }),
        ColumnReader::Int64ColumnReader(it) => leaf.read(it, |all| integers(all, column)),
        ColumnReader::Int96ColumnReader(it) => {
            leaf.read(it, |all| Ok(Items::Times(all.iter().map(|it| it.to_nanos()).collect())))
        }
        ColumnReader::FloatColumnReader(it) => leaf.read(it, |all| Ok(Items::Single(all))),
        ColumnReader::DoubleColumnReader(it) => leaf.read(it, |all| Ok(Items::Double(all))),
        ColumnReader::ByteArrayColumnReader(it) => leaf.read_bytes(it),
        ColumnReader::FixedLenByteArrayColumnReader(it) => leaf.read_bytes(it),
    }
}

struct Leaf<'a> {
    column: &'a ColumnDescriptor,
    is_optional: bool,
    most: usize,
}

impl Leaf<'_> {
    /// `convert` gets an item for each null too.
    fn read<T: DataType>(
        &self,
        reader: &mut ColumnReaderImpl<T>,
        convert: impl FnOnce(Vec<T::T>) -> Parsed<Items>,
    ) -> Parsed<Array> {
        let (values, nulls, lists) = self.levels(reader)?;
        if nulls.is_empty() {
            return Ok(Array { items: convert(values)?, nulls, lists });
        }
        let mut values = values.into_iter();
        let all = nulls
            .iter()
            .map(|&is_null| if is_null { None } else { values.next() }.unwrap_or_default());
        Ok(Array { items: convert(all.collect())?, nulls, lists })
    }

    /// The library's empty value has no bytes to ask for, so nulls are filled in here.
    fn read_bytes<T: DataType>(&self, reader: &mut ColumnReaderImpl<T>) -> Parsed<Array> {
        let (values, nulls, lists) = self.levels(reader)?;
        let mut present = values.iter().map(AsBytes::as_bytes);
        let item = |at| {
            if nulls.get(at) == Some(&true) { None } else { present.next() }.unwrap_or_default()
        };
        let all = Vec::from_iter((0..nulls.len().max(values.len())).map(item));
        let items = if is_decimal(self.column) {
            decimals(
                all.iter().map(|bytes| big_endian(bytes)).collect::<Parsed<Vec<_>>>()?,
                self.column,
            )?
        } else if self.column.logical_type_ref() == Some(&LogicalType::Float16) {
            let number = |bytes: &&[u8]| {
                bytes.first_chunk().map_or(0.0, |it| f16::from_le_bytes(*it).into())
            };
            Items::Single(all.iter().map(number).collect())
        } else {
            texts(&all)?
        };
        Ok(Array { items, nulls, lists })
    }

    /// The values that are not null, and an array's `nulls` and `lists`.
    #[allow(clippy::type_complexity)]
    fn levels<T: DataType>(
        &self,
        reader: &mut ColumnReaderImpl<T>,
    ) -> Parsed<(Vec<T::T>, Vec<bool>, Option<Vec<Option<std::ops::Range<usize>>>>)> {
        let mut defined = Vec::new();
        let mut repeated = Vec::new();
        let mut values = Vec::new();
        reader
            .read_records(self.most, Some(&mut defined), Some(&mut repeated), &mut values)
            .map_err(damaged)?;
        let deepest = self.column.max_def_level();
        if self.column.max_rep_level() == 0 {
            let levels = if defined.len() == values.len() { &[][..] } else { &defined };
            return Ok((values, levels.iter().map(|&level| level < deepest).collect(), None));
        }
        let mut nulls = Vec::new();
        let mut lists = Vec::<Option<std::ops::Range<usize>>>::new();
        for (&level, &repetition) in defined.iter().zip(&repeated) {
            if repetition == 0 {
                lists.push((level > 0 || !self.is_optional).then_some(nulls.len()..nulls.len()));
            }
            if level >= self.column.repeated_ancestor_def_level() {
                nulls.push(level < deepest);
                lists.last_mut().into_iter().flatten().for_each(|list| list.end += 1);
            }
        }
        if nulls.len() == values.len() {
            nulls.clear();
        }
        Ok((values, nulls, Some(lists)))
    }
}

fn integers(all: Vec<i64>, column: &ColumnDescriptor) -> Parsed<Items> {
    if let Some(unit) = nanos_of(column) {
        let nanos = all.into_iter().map(|time| time.checked_mul(unit)).collect::<Option<_>>();
        let outside =
            || format!("column {:?} has a date outside the years 1678 to 2261", column.name());
        nanos.map(Items::Times).ok_or_else(outside)
    } else if is_decimal(column) {
        decimals(all.into_iter().map(i128::from).collect(), column)
    } else if column.converted_type() == ConvertedType::UINT_64 {
        Ok(Items::Unsigned(all.into_iter().map(|bits| bits as u64).collect()))
    } else {
        Ok(Items::Signed(all))
    }
}

fn big_endian(bytes: &[u8]) -> Parsed<i128> {
    if bytes.len() > size_of::<i128>() {
        return Err("a decimal has more than 38 digits".into());
    }
    let sign = if bytes.first() >= Some(&0x80) { -1 } else { 0 };
    Ok(bytes.iter().fold(sign, |number, &byte| number << 8 | i128::from(byte)))
}

/// As text, which keeps every digit of a whole number.
fn decimals(all: Vec<i128>, column: &ColumnDescriptor) -> Parsed<Items> {
    let scale = column.type_scale();
    let unit = 10i128.checked_pow(scale as u32).ok_or_else(|| damaged("a decimal's scale"))?;
    let text = |number: i128| {
        if number % unit == 0 { (number / unit).to_string() } else { format!("{number}e-{scale}") }
    };
    texts(&Vec::from_iter(all.into_iter().map(text)))
}

fn texts(all: &[impl AsRef<[u8]>]) -> Parsed<Items> {
    let mut starts = vec![0];
    all.iter().for_each(|text| starts.push(starts[starts.len() - 1] + text.as_ref().len()));
    if starts[all.len()] > MOST_TEXT_BYTES {
        return Err(format!("{} of its rows hold over {MOST_TEXT_BYTES} bytes of text", all.len()));
    }
    let mut bytes = Vec::with_capacity(starts[all.len()]);
    all.iter().for_each(|text| bytes.extend_from_slice(text.as_ref()));
    Ok(Items::Texts(starts, bytes))
}
