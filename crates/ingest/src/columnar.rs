//! Parquet files.

use std::fs::File;
use std::path::Path;

use parquet::basic::{ConvertedType, Type};
use parquet::column::reader::{ColumnReader, ColumnReaderImpl};
use parquet::data_type::DataType;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field;

use crate::Parsed;

const BATCH_ROWS: usize = 1 << 17;

pub struct Parquet(SerializedFileReader<File>);

pub(crate) enum Cell {
    Null,
    Integer(i64),
    Real(f64),
    Text(String),
}

/// An error comes with the number of its row, from 1.
type InRow<T> = Result<T, (u64, String)>;

fn damaged(error: impl std::fmt::Display) -> (u64, String) {
    (0, format!("it is not valid Parquet ({error})"))
}

impl Parquet {
    pub(crate) fn open(path: &Path) -> Parsed<Self> {
        SerializedFileReader::new(File::open(path).map_err(|error| error.to_string())?)
            .map(Self)
            .map_err(|it| damaged(it).1)
    }

    /// The columns' names, without the row numbers that pandas adds.
    pub(crate) fn names(&self) -> Vec<&str> {
        let fields = self.0.metadata().file_metadata().schema().get_fields();
        fields
            .iter()
            .map(|field| field.name())
            .take_while(|name| !name.starts_with("__index_level_"))
            .collect()
    }

    /// Gives `take` the next rows of some flat columns, and the first one's number.
    pub(crate) fn columns(
        &self,
        positions: &[usize],
        mut take: impl FnMut(u64, &[Vec<Cell>]) -> InRow<bool>,
    ) -> InRow<()> {
        let schema = self.0.metadata().file_metadata().schema_descr();
        let names = self.names();
        let mut row = 1;
        let leaf = |&position: &usize| {
            let flat = |&leaf: &usize| {
                schema.column(leaf).path().parts() == [names[position]]
                    && schema.column(leaf).max_rep_level() == 0
            };
            let usable = |&leaf: &usize| {
                let column = schema.column(leaf);
                column.converted_type() != ConvertedType::DECIMAL
                    && !matches!(
                        column.physical_type(),
                        Type::BOOLEAN | Type::INT96 | Type::FIXED_LEN_BYTE_ARRAY
                    )
            };
            let why = || {
                (0, format!("column {:?} holds no plain integers, floats or text", names[position]))
            };
            (0..schema.num_columns()).find(flat).filter(usable).ok_or_else(why)
        };
        let leaves = positions.iter().map(leaf).collect::<InRow<Vec<_>>>()?;
        for group in 0..self.0.num_row_groups() {
            let group = self.0.get_row_group(group).map_err(damaged)?;
            let mut readers = leaves
                .iter()
                .map(|&leaf| group.get_column_reader(leaf))
                .collect::<Result<Vec<_>, _>>()
                .map_err(damaged)?;
            loop {
                let read = |(reader, &leaf): (&mut ColumnReader, &usize)| match reader {
                    ColumnReader::Int32ColumnReader(it)
                        if schema.column(leaf).converted_type() == ConvertedType::UINT_32 =>
                    {
                        cells(it, |it| Cell::Integer((it as u32).into()))
                    }
                    ColumnReader::Int32ColumnReader(it) => cells(it, |it| Cell::Integer(it.into())),
                    ColumnReader::Int64ColumnReader(it) => cells(it, Cell::Integer),
                    ColumnReader::FloatColumnReader(it) => cells(it, |it| Cell::Real(it.into())),
                    ColumnReader::DoubleColumnReader(it) => cells(it, Cell::Real),
                    ColumnReader::ByteArrayColumnReader(it) => cells(it, |it| {
                        it.as_utf8().map_or(Cell::Null, |text| Cell::Text(text.into()))
                    }),
                    _ => unreachable!("`usable` has ruled them out"),
                };
                let columns =
                    readers.iter_mut().zip(&leaves).map(read).collect::<InRow<Vec<_>>>()?;
                match columns[0].len() {
                    rows if columns.iter().any(|column| column.len() != rows) => {
                        return Err(damaged("its columns differ in length"));
                    }
                    0 => break,
                    _ if !take(row, &columns)? => return Ok(()),
                    rows => row += rows as u64,
                }
            }
        }
        Ok(())
    }

    /// Whether a column holds floating-point numbers.
    pub(crate) fn is_real(&self, position: usize) -> bool {
        let field = &self.0.metadata().file_metadata().schema().get_fields()[position];
        field.is_primitive() && matches!(field.get_physical_type(), Type::FLOAT | Type::DOUBLE)
    }

    /// Gives `take` some columns of each row as text, with a list's items between spaces.
    pub(crate) fn rows(
        &self,
        positions: &[usize],
        mut take: impl FnMut(Vec<Option<String>>) -> Parsed<bool>,
    ) -> InRow<()> {
        for (number, row) in (1..).zip(self.0.get_row_iter(None).map_err(damaged)?) {
            let row = row.map_err(damaged)?;
            let texts = row.get_column_iter().enumerate().map(|(at, (_, field))| {
                if positions.contains(&at) { text(field) } else { Ok(None) }
            });
            if !texts.collect::<Parsed<_>>().and_then(&mut take).map_err(|why| (number, why))? {
                break;
            }
        }
        Ok(())
    }
}

fn text(field: &Field) -> Parsed<Option<String>> {
    Ok(Some(match field {
        Field::Null => return Ok(None),
        Field::Str(text) => text.clone(),
        Field::Bytes(bytes) => bytes.as_utf8().map_err(|_| "a binary value is not UTF-8")?.into(),
        Field::Float(number) => number.to_string(),
        Field::Double(number) => number.to_string(),
        Field::ListInternal(list) => {
            let items = list.elements().iter().map(|it| Ok(text(it)?.unwrap_or("null".into())));
            items.collect::<Parsed<Vec<_>>>()?.join(" ")
        }
        other => other.to_string(),
    }))
}

fn cells<T: DataType>(
    reader: &mut ColumnReaderImpl<T>,
    cell: impl Fn(T::T) -> Cell,
) -> InRow<Vec<Cell>> {
    let mut levels = Vec::new();
    let mut values = Vec::new();
    reader.read_records(BATCH_ROWS, Some(&mut levels), None, &mut values).map_err(damaged)?;
    let mut values = values.into_iter().map(cell);
    Ok(match levels.is_empty() {
        true => values.collect(),
        false => levels
            .iter()
            .map(|&level| if level > 0 { values.next().unwrap_or(Cell::Null) } else { Cell::Null })
            .collect(),
    })
}
