//! Which of a file's columns are an edge's ends, and which the rest.

use super::EdgeFormat;
use crate::columns::{Header, plain};
use crate::{Column, Parsed};

/// What the source, the target and the weight are usually called.
const SOURCE: &[&str] = &["source", "src", "from", "srcid", "sourceid", "fromid", "fromnodeid"];
const TARGET: &[&str] =
    &["target", "dst", "to", "dest", "destination", "dstid", "targetid", "toid", "tonodeid"];
const WEIGHT: &[&str] = &["weight", "weights", "edgeweight"];
/// Columns of numbers that are surely no weights: row numbers, ids and times.
const NO_WEIGHTS: &[&str] = &[
    "",
    "id",
    "edgeid",
    "key",
    "index",
    "unnamed0",
    "indexlevel0",
    "time",
    "timestamp",
    "ts",
    "date",
    "year",
];

#[derive(Default)]
pub struct Layout {
    pub(super) ends: [usize; 2],
    pub(super) weight: Option<usize>,
    pub(super) time: Option<usize>,
    pub(super) id: Option<usize>,
    pub(super) features: Vec<usize>,
    /// Gephi's column that says whether an edge is undirected.
    pub(super) direction: Option<usize>,
    /// Each row stands for an edge both ways.
    pub(super) is_symmetric: bool,
    /// A header named the columns.
    pub(super) is_named: bool,
    /// Only its position makes the weight one.
    pub(super) is_guessed: bool,
    /// Paddle's form, in which each line may have a weight or not, and whether the first has.
    pub(super) is_loose: bool,
    pub(super) starts_weighted: bool,
    pub(super) description: String,
}

impl Layout {
    /// Those that are read.
    pub(super) fn columns(&self) -> Vec<usize> {
        let optional = [self.weight, self.time, self.id, self.direction].into_iter().flatten();
        self.ends.into_iter().chain(optional).chain(self.features.iter().copied()).collect()
    }

    /// A file without a header is only known to be like one with a header if the order is the same.
    pub(super) fn agrees_with(&self, other: &Self) -> bool {
        (self.weight.is_some() == other.weight.is_some() || self.is_loose || other.is_loose)
            && (self.is_named == other.is_named || self.ends == other.ends)
    }
}

impl EdgeFormat {
    /// Whether these are the names of columns, and not a row.
    pub(super) fn is_header(&self, header: &Header) -> bool {
        let has = |names| header.usual(names) != Ok(None);
        let mut named =
            self.named_columns().filter(|column| matches!(column, Column::Name(_))).peekable();
        has(SOURCE) && has(TARGET)
            || named.peek().is_some() && named.all(|column| header.find(column) != Ok(None))
    }

    pub(super) fn named_columns(&self) -> impl Iterator<Item = &Column> {
        let columns = &self.columns;
        let optional = [&columns.weight, &columns.time, &columns.id].into_iter().flatten();
        let features = self.features.iter().map(|(_, column)| column);
        columns.ends.iter().flatten().chain(optional).chain(features)
    }

    /// With the columns that the caller gave.
    fn as_given(&self, header: &Header, ends: [usize; 2]) -> Parsed<Layout> {
        let place = |column: &Option<Column>| column.as_ref().map(|it| header.get(it)).transpose();
        let ends = match &self.columns.ends {
            Some([source, target]) => [header.get(source)?, header.get(target)?],
            None => ends,
        };
        Ok(Layout {
            ends,
            weight: place(&self.columns.weight)?,
            time: place(&self.columns.time)?,
            id: place(&self.columns.id)?,
            features: self.features.iter().map(|it| header.get(&it.1)).collect::<Parsed<_>>()?,
            ..Layout::default()
        })
    }

    pub(super) fn by_names(&self, header: &Header) -> Parsed<Layout> {
        let mut ends = [0, 1];
        if self.columns.ends.is_none() {
            ends = header
                .usual(SOURCE)?
                .zip(header.usual(TARGET)?)
                .map(<[_; 2]>::from)
                .ok_or_else(|| {
                    format!(
                        "which of {:.400} are the source and the target? Name them with columns",
                        header.list()
                    )
                })?;
        }
        let mut layout = Layout { is_named: true, ..self.as_given(header, ends)? };
        self.find_weight(header, &mut layout)?;
        let direction = header.names.iter().position(|name| plain(name) == "type");
        layout.direction = direction.filter(|&at| !header.numeric[at]);
        Ok(self.described(header, layout))
    }

    /// For rows of `width` fields, which may be followed by named columns.
    pub(super) fn by_positions(&self, header: &Header, width: usize) -> Parsed<Layout> {
        let mut layout = self.as_given(header, [0, 1])?;
        if self.columns.ends.is_none() {
            let used = layout.columns();
            match Vec::from_iter((0..width).filter(|at| !used.contains(at)))[..] {
                [] => self.find_weight(header, &mut layout)?,
                [2] if layout.weight.is_none() && header.usual(WEIGHT)?.is_none() => {
                    layout.weight = Some(2);
                    layout.is_guessed = true;
                }
                _ => {
                    return Err(format!(
                        "it has {width} fields and no header, so what they are is open; say which are the ends and the weight with columns, as in columns=(0, 1, 2), and look for a decimal comma"
                    ));
                }
            }
        }
        Ok(self.described(header, layout))
    }

    fn find_weight(&self, header: &Header, layout: &mut Layout) -> Parsed<()> {
        if self.columns.ends.is_some() || layout.weight.is_some() {
            return Ok(());
        }
        let used = layout.columns();
        layout.weight = header.usual(WEIGHT)?.filter(|at| !used.contains(at));
        let is_open = |&at: &usize| {
            header.numeric[at]
                && !used.contains(&at)
                && !NO_WEIGHTS.contains(&&*plain(&header.names[at]))
        };
        match (0..header.names.len()).find(is_open) {
            Some(at) if layout.weight.is_none() => Err(format!(
                "is {} the weight? Name the ends with columns, and the weight if there is one",
                header.show(at)
            )),
            _ => Ok(()),
        }
    }

    pub(super) fn described(&self, header: &Header, layout: Layout) -> Layout {
        let [source, target] = layout.ends.map(Some);
        let roles = [
            ("the source", source),
            ("the target", target),
            ("the weight", layout.weight),
            ("the time", layout.time),
            ("the id", layout.id),
            ("whether it is undirected", layout.direction),
        ];
        let roles = roles.into_iter().filter_map(|(role, at)| Some((role.into(), at?)));
        let names = self.features.iter().map(|(feature, _)| format!("feature {:?}", feature.name));
        let roles = Vec::from_iter(roles.chain(names.zip(layout.features.iter().copied())));
        Layout { description: header.describe(&roles), ..layout }
    }
}
