//! Edges, from rows.

mod layout;
mod text;

use memchr::memchr;
use shardwell_wire::messages::Feature;

use self::layout::Layout;
use crate::cells::{Cell, Row, checked_weight};
use crate::columns::Header;
use crate::format::Start;
use crate::head::{Head, InLine};
use crate::lines::Lines;
use crate::records::Dialect;
use crate::{Column, Format, Parsed, Values};

/// Which columns are which. Without the ends, their usual names or the order say, and the weight's.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct EdgeColumns {
    /// The source and the target.
    pub ends: Option<[Column; 2]>,
    /// The weight.
    pub weight: Option<Column>,
    /// The time: a whole number, or a date, which becomes nanoseconds since 1970.
    pub time: Option<Column>,
    /// The edge's id.
    pub id: Option<Column>,
}

pub struct EdgeFormat {
    pub columns: EdgeColumns,
    pub features: Vec<(Feature, Column)>,
    /// Whether the ends are names to hash.
    pub names: bool,
    /// The caller adds each edge both ways, so a file that says to need not.
    pub undirected: bool,
}

#[derive(Default)]
pub struct Edges {
    pub ends: Vec<[i64; 2]>,
    /// The weights of the first edges. The rest are 1.
    pub weights: Vec<f32>,
    /// Each for all edges, or empty.
    pub times: Vec<i64>,
    pub ids: Vec<i64>,
    /// By feature.
    pub values: Vec<Values>,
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

impl Format for EdgeFormat {
    type Layout = Layout;
    type Batch = Edges;
    const WHAT: &str = "edges";

    fn of_header(&self, header: &Header) -> Parsed<Layout> {
        self.by_names(header)
    }

    fn of_text(&self, head: &Head<'_>, is_first: bool) -> InLine<Start<Layout>> {
        self.start(head, is_first)
    }

    fn columns(layout: &Layout) -> Vec<usize> {
        layout.columns()
    }

    fn describe(layout: &Layout) -> &str {
        &layout.description
    }

    fn agree(first: &Layout, other: &Layout) -> bool {
        first.agrees_with(other)
    }

    fn skim(&self, layout: &Layout, lines: &Lines, text: &[u8], edges: &mut Edges) -> (usize, u64) {
        let weighted =
            if layout.is_loose { layout.starts_weighted } else { layout.weight.is_some() };
        let is_plain = layout.columns().into_iter().eq(0..lines.width)
            && lines.width == 2 + usize::from(layout.weight.is_some())
            && !(self.names || layout.is_symmetric || lines.keys.is_some());
        let (Dialect::Csv(separator), true) = (lines.dialect, is_plain) else { return (0, 0) };
        let integer = |mut at: usize, end: u8| {
            let start = at;
            let mut number = 0u64;
            while let digit @ 0..10 = text.get(at)?.wrapping_sub(b'0') {
                number = number.wrapping_mul(10).wrapping_add(digit.into());
                at += 1;
            }
            (text[at] == end && (1..20).contains(&(at - start))).then_some((number as i64, at + 1))
        };
        let line = |at: usize| {
            let (source, at) = integer(at, separator)?;
            let (target, at) = integer(at, if weighted { separator } else { b'\n' })?;
            if !weighted {
                return Some(([source, target], None, at));
            }
            let end = at + memchr(b'\n', &text[at..])?;
            let weight = std::str::from_utf8(&text[at..end]).ok()?.parse().ok()?;
            Some(([source, target], Some(checked_weight(weight, layout.is_guessed).ok()?), end + 1))
        };
        edges.ends.reserve(if edges.ends.is_empty() { text.len() / 12 } else { 0 });
        let mut at = 0;
        let mut count = 0;
        while let Some((ends, weight, next)) = line(at) {
            edges.push(ends, weight);
            at = next;
            count += 1;
        }
        (at, count)
    }

    #[inline]
    fn row(&self, layout: &Layout, row: &impl Row, edges: &mut Edges) -> Parsed<()> {
        let source = row.cell(layout.ends[0]).id(self.names)?;
        let target = row.cell(layout.ends[1]).id(self.names)?;
        let weight = match layout.weight.map(|at| row.cell(at)) {
            None | Some(Cell::Absent) => None,
            // A line of tabs may end in one.
            Some(Cell::Empty) if layout.is_loose && !layout.starts_weighted => None,
            Some(cell) => Some(cell.weight(layout.is_guessed)?),
        };
        let says_undirected = |at| matches!(row.cell(at), Cell::Text(kind) if kind.eq_ignore_ascii_case(b"undirected"));
        let is_mirrored = (layout.is_symmetric || layout.direction.is_some_and(says_undirected))
            && source != target
            && !self.undirected;
        edges.values.resize_with(self.features.len(), Values::default);
        for ends in
            [[source, target], [target, source]].into_iter().take(1 + usize::from(is_mirrored))
        {
            edges.push(ends, weight);
            edges.times.extend(layout.time.map(|at| row.cell(at).time()).transpose()?);
            edges.ids.extend(layout.id.map(|at| row.cell(at).id(false)).transpose()?);
            for (at, (feature, _)) in self.features.iter().enumerate() {
                edges.values[at].push(feature, [row.cell(layout.features[at])].into_iter())?;
            }
        }
        Ok(())
    }
}
