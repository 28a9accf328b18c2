//! Decides what the lines of an edge file are, from its start.

use std::collections::HashSet;

use super::EdgeFormat;
use super::layout::Layout;
use crate::cells::{Cell, is_number, shown, utf8};
use crate::format::Start;
use crate::head::{Head, InLine, Reading};
use crate::lines::{Lines, first_line};
use crate::records::Dialect;
use crate::{Column, Parsed};

const NAME_THE_COLUMNS: &str = "if this is a header, name its columns with columns";

impl EdgeFormat {
    /// `is_first` says that no earlier file of the load has settled what is in doubt.
    pub(super) fn start(&self, head: &Head<'_>, is_first: bool) -> InLine<Start<Layout>> {
        let banner = head.preamble.banner.as_deref().unwrap_or_default().to_ascii_lowercase();
        let banner = String::from_utf8_lossy(&banner);
        if let Some(kind) = banner.trim_start_matches('%').strip_prefix("matrixmarket") {
            return self.matrix_market(head, kind).map_err(head.here());
        }
        let mut readings = Vec::from_iter(head.readings());
        for at in 0..readings.len() {
            let reading = &readings[at];
            let header = reading.header(&reading.rows[0], 1);
            if let Ok(header) = header
                && reading.lines.keys.is_none()
                && self.is_header(&header)
                && !self.names_only_partitions(reading)
            {
                let layout = self.by_names(&header).map_err(head.here())?;
                let mut reading = readings.swap_remove(at);
                reading.take_header();
                let lines = self.fit(reading.lines, &layout);
                return Ok(Start { lines, layout, skipped: reading.first_bytes });
            }
        }
        let is_above_header = crate::records::DIALECTS.into_iter().any(|dialect| {
            let Ok(mut reading) = head.read(dialect, 2) else { return false };
            let Some(second) = reading.rows.get(1).cloned() else { return false };
            reading.lines.width = second.len();
            reading.lines.keys.is_none()
                && !self.names_only_partitions(&reading)
                && reading.header(&second, 1).is_ok_and(|header| self.is_header(&header))
        });
        if is_above_header {
            let why = "this line is above the header; remove it, or start it with \"# \"";
            return Err((head.line, why.into()));
        }
        let mut errors = Vec::new();
        for reading in readings {
            let reading = head.sample(reading.lines.dialect).map_err(head.here())?;
            match self.without_header(head, reading, is_first) {
                Ok(start) => return Ok(start),
                // Any text is a name, so another separator would only hide what is wrong.
                Err(error) if self.names => return Err(error),
                Err(error) => errors.push(error),
            }
        }
        head.read(Dialect::Csv(b' '), 1).map_err(head.here())?;
        Err(errors.into_iter().next().unwrap_or_else(|| {
            let line = shown(first_line(head.text).trim_ascii());
            let why = "is not two ids with a tab, comma, semicolon or space between";
            (head.line, format!("{line} {why}; a comment starts with \"# \""))
        }))
    }

    /// Whether columns were named, and the folders' names have all of them.
    fn names_only_partitions(&self, reading: &Reading) -> bool {
        reading.header(&[], 0).is_ok_and(|unnamed| self.is_header(&unnamed))
    }

    fn fit(&self, mut lines: Lines, layout: &Layout) -> Lines {
        lines.needs_only(&layout.columns());
        lines.starts_with_number = !self.names && layout.ends.contains(&0);
        lines
    }

    fn without_header(
        &self,
        head: &Head<'_>,
        reading: Reading,
        is_first: bool,
    ) -> InLine<Start<Layout>> {
        let commented = head
            .commented_header(&reading)
            .filter(|(_, header)| self.is_header(header) && !self.names_only_partitions(&reading));
        let mut layout = match &commented {
            Some((line, header)) => self.by_names(header).map_err(|why| (*line, why))?,
            None => self.by_order(&reading, is_first).map_err(head.here())?,
        };
        let mut lines = self.fit(reading.lines, &layout);
        let is_bare = commented.is_none() && self.named_columns().next().is_none();
        if is_bare && lines.dialect == Dialect::Csv(b'\t') && lines.keys.is_none() {
            layout.is_loose = true;
            layout.starts_weighted = layout.weight.is_some();
            // After a first line that ends in a tab, a third field shows that its weight was empty.
            if reading.rows[0].len() == lines.width || layout.starts_weighted {
                layout.weight = Some(2);
                layout.is_guessed = true;
                lines.width = 3;
                lines.least = 2;
            }
        }
        head.check_comments(&lines, commented.map(|(line, _)| line))?;
        Ok(Start { lines, layout, skipped: 0 })
    }

    fn by_order(&self, reading: &Reading, is_first: bool) -> Parsed<Layout> {
        let first = &reading.rows[0];
        let header = reading.header(&[], 0)?;
        let is_named = |column: &&Column| matches!(column, Column::Name(_));
        if self.named_columns().filter(is_named).any(|column| header.find(column) == Ok(None)) {
            let fields = Vec::from_iter(first.iter().take(12).map(|field| shown(field)));
            return Err(format!(
                "no header names all of the columns; it has {}",
                fields.join(", ")
            ));
        }
        let given = self.columns.ends.as_ref().map(|ends| ends.each_ref().map(|it| header.get(it)));
        let [source, target] = given.unwrap_or([Ok(0), Ok(1)]);
        let ends = [source?, target?];
        for at in ends.into_iter().filter(|&at| at < reading.lines.width) {
            let field = &first[at];
            utf8(field)?;
            if !is_number(field) && reading.is_numeric(at, 1) {
                let why = format!("{} stands above numbers", shown(field));
                return Err(format!(
                    "{why}; {NAME_THE_COLUMNS}; if it is a title, start it with \"# \""
                ));
            }
            if let Err(why) = Cell::Text(field).id(self.names) {
                let hint =
                    if is_number(field) { "" } else { "; if the ids are names, give ids=\"hash\"" };
                return Err(format!("{why}; {NAME_THE_COLUMNS}{hint}"));
            }
        }
        let has_point = |row: &Vec<Vec<u8>>| row.get(2).is_some_and(|field| field.contains(&b'.'));
        if first[..] == [b"0", b"1", b"2"]
            && reading.rows.len() > 2
            && reading.rows[1..].iter().all(has_point)
        {
            return Err("this looks like the header that pandas writes for columns without names; remove it, or write its weight as 2.0".into());
        }
        let layout = self.by_positions(&header, reading.lines.width)?;
        if self.names && is_first && self.columns.ends.is_none() && reading.lines.keys.is_none() {
            check_names(reading)?;
        }
        Ok(layout)
    }

    /// `kind` is the rest of the banner.
    fn matrix_market(&self, head: &Head<'_>, kind: &str) -> Parsed<Start<Layout>> {
        let (width, is_symmetric) = match Vec::from_iter(kind.split_whitespace())[..] {
            [
                "matrix",
                "coordinate",
                field @ ("real" | "double" | "integer" | "pattern"),
                symmetry @ ("general" | "symmetric"),
            ] => (if field == "pattern" { 2 } else { 3 }, symmetry == "symmetric"),
            _ => {
                return Err(format!(
                    "of Matrix Market's files, only coordinates that are real, integer or a pattern, and general or symmetric, are edges; this is {:?}",
                    kind.trim()
                ));
            }
        };
        let mut reading = head.read(Dialect::Csv(b' '), 1)?;
        let sizes = reading.rows[0].iter().map(|size| utf8(size).ok()?.parse::<u64>().ok());
        let [Some(_), Some(_), entries @ Some(_)] = Vec::from_iter(sizes)[..] else {
            return Err("it is not Matrix Market's line of rows, columns and entries".into());
        };
        reading.lines.width = width;
        reading.lines.least = width;
        reading.lines.announced = entries;
        let mut layout = self.by_positions(&reading.header(&[], 0)?, width)?;
        layout.is_guessed = false;
        layout.is_symmetric = is_symmetric;
        layout.description += if is_symmetric { "; each edge goes both ways" } else { "" };
        Ok(Start { lines: self.fit(reading.lines, &layout), layout, skipped: reading.first_bytes })
    }
}

/// Any text is a name. So the rows themselves must show that the first is no header, and that a
/// second column of three holds nodes and not relations.
fn check_names(reading: &Reading) -> Parsed<()> {
    let Reading { rows, lines, .. } = reading;
    if reading.is_numeric(0, 0) && reading.is_numeric(1, 0) {
        return Ok(());
    }
    let column = |at: usize, first: usize| {
        HashSet::<_>::from_iter(rows[first..].iter().filter_map(|row| row.get(at)))
    };
    if lines.width == 3 && column(0, 0).is_disjoint(&column(1, 0)) && !reading.is_numeric(1, 0) {
        return Err("the second field could be a relation or the target; say which are the ends with columns, as in columns=(0, 1, 2) or (0, 2)".into());
    }
    let later = [column(0, 1), column(1, 1)];
    let recurs = |name| later.iter().any(|names| names.contains(name));
    let has_weight = rows[0].get(2).is_some_and(|weight| is_number(weight));
    if rows.len() > 1 && !has_weight && !rows[0][..2].iter().any(recurs) {
        return Err(format!(
            "this could be a header or an edge; {NAME_THE_COLUMNS}, and if not, give columns=(0, 1)"
        ));
    }
    Ok(())
}
