//! Edge files: which columns are which, and what a line may look like.

use std::borrow::Cow;

use memchr::memchr;

use crate::columnar::{Cell, Parquet};
use crate::fields::{self, SEPARATORS, plain, shown, split, used};
use crate::{Format, Parsed};

/// What the source, the target and the weight are usually called.
const NAMES: [&[&str]; 3] = [
    &["src", "source", "from", "srcid", "sourceid", "fromid", "fromnodeid"],
    &["dst", "target", "to", "dest", "destination", "dstid", "targetid", "toid", "tonodeid"],
    &["weight", "weights"],
];

/// A column of a file.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Column {
    /// The column's position, from 0.
    Position(usize),
    /// The column's name in the header, in any letter case.
    Name(String),
}

pub struct EdgeFormat {
    /// The source, the target and perhaps the weight, or empty to find them.
    pub columns: Vec<Column>,
    /// Whether ids are names to hash.
    pub names: bool,
}

#[derive(Default)]
pub struct Edges {
    pub ends: Vec<[i64; 2]>,
    /// The weights of the first edges. The rest are 1.
    pub weights: Vec<f32>,
}

impl Edges {
    #[inline(always)]
    fn push(&mut self, ends: [i64; 2], weight: Option<f32>) {
        if let Some(weight) = weight {
            self.weights.resize(self.ends.len(), 1.0);
            self.weights.push(weight);
        }
        self.ends.push(ends);
    }
}

pub struct Layout {
    separator: char,
    columns: Vec<usize>,
    /// The number of fields in the first line.
    width: usize,
    /// Paddle's form, in which each line may have a weight or not.
    loose: bool,
    /// The first line ended in a separator, so its third field may have been an empty weight.
    trailing: bool,
}

impl EdgeFormat {
    /// The columns, if `names` is a header.
    fn header(&self, names: &[impl AsRef<str>]) -> Parsed<Option<Vec<usize>>> {
        let names: Vec<_> = names.iter().map(|name| plain(name.as_ref())).collect();
        let find = |wanted: &[&str]| match (0..names.len())
            .filter(|&at| wanted.contains(&&*names[at]))
            .collect::<Vec<_>>()[..]
        {
            [] => Ok(None),
            [only] => Ok(Some(only)),
            _ => Err(format!(
                "several columns could be the {}; pick them by position with columns",
                wanted[0]
            )),
        };
        let usual = |at: usize| names.iter().any(|name| NAMES[at].contains(&&**name));
        if self.columns.is_empty() {
            return (usual(0) && usual(1))
                .then(|| NAMES.iter().filter_map(|it| find(it).transpose()).collect())
                .transpose();
        }
        let place = |column: &Column| match column {
            Column::Position(at) => Ok(Some(*at)),
            Column::Name(name) => find(&[&plain(name)]),
        };
        let named = self.positions().is_none() || usual(0) && usual(1);
        let columns = self.columns.iter().map(place).collect::<Parsed<Option<_>>>()?;
        Ok(if named { columns } else { None })
    }

    fn positions(&self) -> Option<Vec<usize>> {
        self.columns
            .iter()
            .map(|it| if let Column::Position(at) = it { Some(*at) } else { None })
            .collect()
    }

    fn without_header(&self, separator: char, fields: &[Cow<'_, str>]) -> Parsed<Layout> {
        let given = self
            .positions()
            .ok_or_else(|| format!("no header names all of the columns; it has {fields:?}"))?;
        let width = used(fields);
        let guessed = given.is_empty();
        let digits = |at: usize| fields[at].bytes().all(|byte| byte.is_ascii_digit());
        if guessed && (separator, width) == (',', 4) && digits(2) && digits(3) {
            return Err("the last two fields could be one weight with a decimal comma; use a point, or pick columns=(0, 1, 2)".into());
        }
        let columns = if guessed { (0..width.clamp(2, 3)).collect() } else { given };
        let layout = Layout {
            separator,
            columns,
            width,
            loose: guessed && separator == '\t' && width <= 3,
            trailing: width < fields.len(),
        };
        layout.columns[..2].iter().try_for_each(|&at| fields::id(fields.get(at).map_or("", |it| it), self.names).map(drop)).map_err(|why| {
            format!("if this is a header, name its columns with columns; if it is a title, start it with \"# \". If it is an edge, {why}")
        })?;
        Ok(layout)
    }
}

impl Format for EdgeFormat {
    type Layout = Layout;
    type Batch = Edges;
    const WHAT: &str = "edges";

    fn reads_names(&self) -> bool {
        self.names
    }

    fn detect(&self, first: &str, second: Option<&str>) -> Parsed<(Layout, bool)> {
        let readings = |line| {
            SEPARATORS
                .into_iter()
                .filter_map(move |it| Some((it, split(line, it).ok().filter(|it| used(it) > 1)?)))
        };
        for (separator, fields) in readings(first) {
            if let Some(columns) = self.header(&fields)? {
                return Ok((
                    Layout {
                        separator,
                        columns,
                        width: used(&fields),
                        loose: false,
                        trailing: false,
                    },
                    true,
                ));
            }
        }
        if second.is_some_and(|line| {
            readings(line).any(|(_, it)| matches!(self.header(&it), Ok(Some(_))))
        }) {
            return Err("this line is above the header; remove it, or start it with \"# \"".into());
        }
        let mut errors = Vec::new();
        for (separator, fields) in readings(first) {
            match self.without_header(separator, &fields) {
                Ok(layout) => return Ok((layout, false)),
                Err(why) => errors.push(why),
            }
        }
        split(first, ' ')?;
        Err(errors.into_iter().next().unwrap_or_else(|| {
            format!("{} is not two ids with a tab, comma, semicolon or space between; a comment starts with \"# \"", shown(first))
        }))
    }

    fn skim(&self, layout: &Layout, block: &[u8], edges: &mut Edges) -> (usize, u64) {
        let separator = layout.separator as u8;
        let weighted = layout.width == 3;
        if self.names || !layout.columns.iter().copied().eq(0..layout.width) {
            return (0, 0);
        }
        let integer = |mut at: usize, end: u8| {
            let start = at;
            let mut number = 0u64;
            while let digit @ 0..10 = block.get(at)?.wrapping_sub(b'0') {
                number = number.wrapping_mul(10).wrapping_add(digit.into());
                at += 1;
            }
            (block[at] == end && (1..20).contains(&(at - start))).then_some((number as i64, at + 1))
        };
        let line = |at: usize| {
            let (source, at) = integer(at, separator)?;
            let (target, at) = integer(at, if weighted { separator } else { b'\n' })?;
            if !weighted {
                return Some(([source, target], None, at));
            }
            let end = at + memchr(b'\n', &block[at..])?;
            let weight =
                fields::checked(std::str::from_utf8(&block[at..end]).ok()?.parse().ok()?).ok()?;
            Some(([source, target], Some(weight), end + 1))
        };
        edges.ends.reserve(if edges.ends.is_empty() { block.len() / 12 } else { 0 });
        let mut at = 0;
        let mut lines = 0;
        while let Some((ends, weight, next)) = line(at) {
            edges.push(ends, weight);
            at = next;
            lines += 1;
        }
        (at, lines)
    }

    fn line(&self, layout: &Layout, line: &str, edges: &mut Edges) -> Parsed<()> {
        let fields = split(line, layout.separator)?;
        let Layout { columns, width, loose, .. } = layout;
        let count = used(&fields);
        let field = |at: usize| fields.get(at).map_or("", |it| it);
        let extra_weight = *loose && count == 3 && !(layout.trailing && *width == 2);
        let too_few = fields.len() < *width
            && !(*loose && count == 2)
            && (layout.separator == ' '
                || fields.len() <= columns.iter().copied().max().unwrap_or(0));
        if count > *width && !extra_weight || too_few {
            return Err(format!(
                "it has {count} fields where the first line has {width}; look for an empty weight, a decimal comma or a missing quote"
            ));
        }
        let weight = match columns.get(2) {
            _ if extra_weight => Some(field(2)),
            Some(&at) if !(*loose && fields.len() == 2) => Some(field(at)),
            _ => None,
        };
        let ends = [
            fields::id(field(columns[0]), self.names)?,
            fields::id(field(columns[1]), self.names)?,
        ];
        edges.push(ends, weight.map(fields::weight).transpose()?);
        Ok(())
    }

    fn parquet(
        &self,
        file: &Parquet,
        take: &mut dyn FnMut(Edges) -> bool,
    ) -> Result<(), (u64, String)> {
        let names = file.names();
        let columns = self
            .header(&names)
            .map_err(|why| (0, why))?
            .or(self.positions().filter(|it| !it.is_empty()));
        let columns = columns.filter(|it| it.iter().all(|&at| at < names.len()));
        let columns = columns.ok_or_else(|| {
            (0, format!("which of {names:?} are the source and the target? Name them with columns"))
        })?;
        let id = |cell: &Cell| match cell {
            Cell::Integer(id) if !self.names => Ok(*id),
            Cell::Integer(id) => fields::id(&id.to_string(), true),
            Cell::Text(text) => fields::id(text, self.names),
            Cell::Null => fields::id("", false),
            Cell::Real(id) => Err(format!(
                "the id {id:?} is a float, which may have lost digits; save the column as integers"
            )),
        };
        let weight = |cell: &Cell| match cell {
            Cell::Integer(weight) => fields::checked(*weight as f64),
            Cell::Real(weight) => fields::checked(*weight),
            Cell::Text(text) => fields::weight(text),
            Cell::Null => fields::weight(""),
        };
        file.columns(&columns, |first, cells| {
            let mut edges = Edges::default();
            for at in 0..cells[0].len() {
                let edge = || {
                    Ok((
                        [id(&cells[0][at])?, id(&cells[1][at])?],
                        cells.get(2).map(|it| weight(&it[at])).transpose()?,
                    ))
                };
                let (ends, weight) = edge().map_err(|why| (first + at as u64, why))?;
                edges.push(ends, weight);
            }
            Ok(take(edges))
        })
    }
}
