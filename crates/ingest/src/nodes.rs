//! Nodes, from rows: Paddle's `type TAB id [TAB name value ...]...`, a bare list of ids, or columns
//! with an id and features.

use shardwell_wire::messages::Feature;

use crate::cells::{Cell, Row, is_number, shown};
use crate::columns::Header;
use crate::format::Start;
use crate::head::{Head, InLine, Reading};
use crate::lines::Lines;
use crate::records::Dialect;
use crate::{Column, Format, Parsed, Values};

const ID_NAMES: &[&str] = &["id", "node", "nodeid", "ids"];
const PADDLE: Dialect = Dialect::Plain("\t");
const WORDS: Dialect = Dialect::Plain(" ");

pub struct NodeFormat {
    /// Of a Paddle file's lines, only those of this type are read. Without one, no file is Paddle's.
    pub node_type: Option<String>,
    /// By default the one with a usual name.
    pub id: Option<Column>,
    /// A feature without a column has all those beside the id.
    pub features: Vec<(Feature, Option<Column>)>,
    /// Whether ids are names to hash.
    pub names: bool,
}

#[derive(Default)]
pub struct Nodes {
    pub ids: Vec<i64>,
    /// By feature.
    pub values: Vec<Values>,
}

pub struct Layout {
    /// The id's column and each feature's, unless the lines are Paddle's.
    columns: Option<(usize, Vec<Vec<usize>>)>,
    description: String,
}

impl NodeFormat {
    fn find_id(&self, header: &Header) -> Parsed<Option<usize>> {
        match &self.id {
            Some(column) => header.find(column),
            None => header
                .usual(&ID_NAMES[..1])?
                .map_or_else(|| header.usual(ID_NAMES), |at| Ok(Some(at))),
        }
    }

    fn named_columns(&self) -> impl Iterator<Item = &Column> {
        let all = self.id.iter().chain(self.features.iter().flat_map(|(_, column)| column));
        all.filter(|column| matches!(column, Column::Name(_)))
    }

    fn is_header(&self, header: &Header) -> bool {
        match self.id {
            Some(Column::Position(_)) => {
                header.usual(ID_NAMES) != Ok(None)
                    || self.named_columns().any(|column| header.find(column) != Ok(None))
            }
            _ => self.find_id(header) != Ok(None),
        }
    }

    fn is_paddle(&self, head: &Head<'_>) -> bool {
        let (Ok(reading), Some(own)) = (head.read(PADDLE, 50), &self.node_type) else {
            return false;
        };
        let [kind, id, ..] = &reading.rows[0][..] else { return false };
        let is_own = |kind: &Vec<u8>| kind == own.as_bytes();
        let could_be = self.id.is_none()
            && (is_own(kind) || !is_number(kind))
            && Cell::Text(id).id(self.names).is_ok();
        // A header's first name may be `node`, which is also a type, but does not come again.
        let is_header = reading.header(&reading.rows[0], 1).is_ok_and(|it| self.is_header(&it))
            && !reading.rows[1..].iter().any(|row| row[0] == *kind || is_own(&row[0]))
            && (!is_number(id) || reading.is_numeric(0, 1));
        could_be && !is_header
    }

    /// The length of the vectors, if a table's are read.
    fn dim(&self) -> Option<usize> {
        let [(feature, None)] = &self.features[..] else { return None };
        feature.shape.first().map(|&dim| dim as usize)
    }

    /// GloVe's lines, and word2vec's after its counts. Their words may hold quotes.
    fn word_vectors(&self, head: &Head<'_>) -> Option<Start<Layout>> {
        let dim = self.dim().filter(|&dim| dim > 1 && self.id.is_none())?;
        let mut reading = head.read(WORDS, 2).ok()?;
        let number = |field: &Vec<u8>| std::str::from_utf8(field).ok()?.parse::<u64>().ok();
        let first = &reading.rows[0];
        let announced = number(&first[0])
            .filter(|_| reading.lines.width == 2 && number(&first[1]) == Some(dim as u64));
        let numbers = reading.rows.get(usize::from(announced.is_some()))?.get(1..=dim)?;
        let is_header = reading.header(first, 1).is_ok_and(|it| self.is_header(&it))
            && numbers[..2] == [b"0", b"1"];
        if !numbers.iter().all(|field| is_number(field)) || is_header {
            return None;
        }
        reading.lines = Lines { announced, ..Lines::new(WORDS, 1 + dim) };
        let layout = self.layout(&reading.header(&[], 0).ok()?, 0).ok()?;
        Some(self.start(reading.lines, layout, announced.map_or(0, |_| reading.first_bytes)))
    }

    fn start(&self, mut lines: Lines, layout: Layout, skipped: usize) -> Start<Layout> {
        lines.needs_only(&Self::columns(&layout));
        lines.starts_with_number = !self.names && matches!(layout.columns, Some((0, _)));
        Start { lines, layout, skipped }
    }

    fn without_header(&self, head: &Head<'_>, reading: Reading) -> InLine<Start<Layout>> {
        let commented = head.commented_header(&reading).filter(|(_, it)| self.is_header(it));
        let layout = match &commented {
            Some((line, header)) => self.of_header(header).map_err(|why| (*line, why))?,
            None => self.by_order(&reading).map_err(head.here())?,
        };
        let start = self.start(reading.lines, layout, 0);
        head.check_comments(&start.lines, commented.map(|(line, _)| line))?;
        Ok(start)
    }

    fn by_order(&self, reading: &Reading) -> Parsed<Layout> {
        let header = reading.header(&[], 0)?;
        let id = match &self.id {
            Some(column) => header.get(column)?,
            None if reading.lines.width == 1 && self.features.is_empty() => 0,
            None if self.dim().is_some_and(|dim| dim + 1 == reading.lines.width) => 0,
            None if self.dim().is_some() => {
                return Err(format!("it has {} fields and no column called id, where an id and its vector are needed; for vectors without ids, call assign", reading.lines.width));
            }
            None => return Err("a node file is Paddle's (type, tab, id), a list of ids, or has a header with a column called id; name any other with columns, and start a title with \"# \"".into()),
        };
        match reading.rows[0].get(id) {
            Some(first) if !is_number(first) && reading.is_numeric(id, 1) => Err(format!(
                "{} stands above numbers; if it is a header, name the id with columns",
                shown(first)
            )),
            _ => self.layout(&header, id),
        }
    }

    fn layout(&self, header: &Header, id: usize) -> Parsed<Layout> {
        let mut roles = vec![("the id".into(), id)];
        let mut features = Vec::new();
        for (feature, column) in &self.features {
            let is_named = !header.names[id].is_empty();
            let is_index = |name: &str| {
                name.starts_with("__index_level_") || is_named && ["", "Unnamed: 0"].contains(&name)
            };
            let is_other = |&at: &usize| at != id && !is_index(&header.names[at]);
            let own = match column {
                Some(column) => vec![header.get(column)?],
                None => Vec::from_iter((0..header.names.len()).filter(is_other)),
            };
            roles.extend(own.iter().map(|&at| (format!("feature {:?}", feature.name), at)));
            features.push(own);
        }
        Ok(Layout { columns: Some((id, features)), description: header.describe(&roles) })
    }

    fn paddle_row(&self, row: &impl Row, nodes: &mut Nodes) -> Parsed<()> {
        let id = row.cell(1).id(self.names)?;
        if !matches!(row.cell(0), Cell::Text(kind) if Some(kind) == self.node_type.as_deref().map(str::as_bytes))
        {
            return Ok(());
        }
        nodes.ids.push(id);
        for ((feature, column), values) in self.features.iter().zip(&mut nodes.values) {
            let name = if let Some(Column::Name(name)) = column { name } else { &feature.name };
            let cells = (2..).map(|at| row.cell(at)).take_while(|it| !matches!(it, Cell::Absent));
            let own = cells.filter_map(|cell| {
                let Cell::Text(text) = cell else { return None };
                match text.strip_prefix(name.as_bytes())? {
                    [] => Some(Cell::Text(&[])),
                    [b' ', value @ ..] => Some(Cell::Text(value)),
                    _ => None,
                }
            });
            values.push(feature, own.last().into_iter())?;
        }
        Ok(())
    }
}

impl Format for NodeFormat {
    type Layout = Layout;
    type Batch = Nodes;
    const WHAT: &str = "nodes";

    fn of_header(&self, header: &Header) -> Parsed<Layout> {
        let id = match &self.id {
            Some(column) => header.get(column)?,
            None => self.find_id(header)?.ok_or_else(|| {
                format!("which of {:.400} is the id? Name it with columns", header.list())
            })?,
        };
        self.layout(header, id)
    }

    fn of_text(&self, head: &Head<'_>, _: bool) -> InLine<Start<Layout>> {
        if self.is_paddle(head) {
            let lines =
                Lines { least: 2, starts_with_number: true, ..Lines::new(PADDLE, usize::MAX) };
            let description = "the lines are Paddle's".into();
            return Ok(Start { lines, layout: Layout { columns: None, description }, skipped: 0 });
        }
        if let Some(start) = self.word_vectors(head) {
            return Ok(start);
        }
        let mut readings = Vec::from_iter(head.readings());
        // A name may have spaces.
        if self.names && self.features.is_empty() && self.id.is_none() {
            let is_named =
                |it: &Reading| it.header(&it.rows[0], 1).is_ok_and(|it| self.is_header(&it));
            readings
                .retain(|reading| reading.lines.dialect != Dialect::Csv(b' ') || is_named(reading));
        }
        if readings.is_empty() {
            readings.push(head.read(Dialect::Csv(b','), 50).map_err(head.here())?);
        }
        for at in 0..readings.len() {
            if let Ok(header) = readings[at].header(&readings[at].rows[0], 1)
                && self.is_header(&header)
            {
                let layout = self.of_header(&header).map_err(head.here())?;
                let mut reading = readings.swap_remove(at);
                reading.take_header();
                return Ok(self.start(reading.lines, layout, reading.first_bytes));
            }
        }
        self.without_header(head, readings.swap_remove(0))
    }

    fn columns(layout: &Layout) -> Vec<usize> {
        let own = layout.columns.iter();
        own.flat_map(|(id, features)| features.iter().flatten().chain([id])).copied().collect()
    }

    fn describe(layout: &Layout) -> &str {
        &layout.description
    }

    /// Each file either names its columns, or has them where the caller said.
    fn agree(_: &Layout, _: &Layout) -> bool {
        true
    }

    fn row(&self, layout: &Layout, row: &impl Row, nodes: &mut Nodes) -> Parsed<()> {
        nodes.values.resize_with(self.features.len(), Values::default);
        let Some((id, features)) = &layout.columns else { return self.paddle_row(row, nodes) };
        nodes.ids.push(row.cell(*id).id(self.names)?);
        for (at, (feature, _)) in self.features.iter().enumerate() {
            nodes.values[at].push(feature, features[at].iter().map(|&column| row.cell(column)))?;
        }
        Ok(())
    }
}
