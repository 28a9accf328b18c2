//! Node files: Paddle's `type TAB id [TAB name value ...]...`, a bare list of ids, or a table
//! whose header names an id and features.

use shardwell_wire::messages::Feature;

use crate::columnar::Parquet;
use crate::fields::{self, SEPARATORS, plain, shown, split, used};
use crate::{Format, Parsed};

const ID_NAMES: [&str; 4] = ["id", "node", "nodeid", "ids"];
const BATCH_NODES: usize = 16 << 10;

pub struct NodeFormat {
    pub node_type: String,
    pub features: Vec<Feature>,
    /// Whether ids are names to hash.
    pub names: bool,
}

#[derive(Default)]
pub struct Nodes {
    pub ids: Vec<i64>,
    /// A feature's position, a node, and its value.
    pub values: Vec<(usize, i64, Vec<u8>)>,
}

pub enum Layout {
    Paddle,
    /// The separator, the number of fields, and the columns of the id and of each feature.
    Table(char, usize, Vec<usize>),
}

impl NodeFormat {
    /// The columns, if `names` is a header.
    fn header(&self, names: &[impl AsRef<str>]) -> Parsed<Option<Vec<usize>>> {
        let names: Vec<_> = names.iter().map(|name| plain(name.as_ref())).collect();
        let Some(id) = names.iter().position(|name| ID_NAMES.contains(&&**name)) else {
            return Ok(None);
        };
        let column = |it: &Feature| {
            names
                .iter()
                .position(|name| *name == plain(&it.name))
                .ok_or_else(|| format!("the header has no column for feature {:?}", it.name))
        };
        std::iter::once(Ok(id))
            .chain(self.features.iter().map(column))
            .collect::<Parsed<_>>()
            .map(Some)
    }

    fn row<'a>(
        &self,
        columns: &[usize],
        field: impl Fn(usize) -> Option<&'a str>,
        nodes: &mut Nodes,
    ) -> Parsed<()> {
        let id = fields::id(field(columns[0]).unwrap_or_default(), self.names)?;
        nodes.ids.push(id);
        for (at, (feature, &column)) in self.features.iter().zip(&columns[1..]).enumerate() {
            nodes.values.extend(
                field(column).map(|text| value(feature, text)).transpose()?.map(|it| (at, id, it)),
            );
        }
        Ok(())
    }
}

fn value(feature: &Feature, text: &str) -> Parsed<Vec<u8>> {
    if matches!(&*feature.dtype, "str" | "bytes") {
        return Ok(text.into());
    }
    let mut bytes = Vec::new();
    for number in text.split_whitespace() {
        macro_rules! parse {
            ($($name:literal $kind:ty),*) => {
                match &*feature.dtype {
                    $($name => number.parse::<$kind>().map(|it| bytes.extend(it.to_le_bytes())).is_ok(),)*
                    other => return Err(format!("a file's feature cannot have the dtype {other}")),
                }
            };
        }
        if !parse!("float32" f32, "float64" f64, "int32" i32, "int64" i64, "uint64" u64) {
            return Err(format!(
                "feature {:?} has {}, which is no {}",
                feature.name,
                shown(number),
                feature.dtype
            ));
        }
    }
    if !feature.ragged && bytes.len() != feature.item_bytes()? {
        return Err(format!(
            "feature {:?} has {} numbers, not the shape {:?}",
            feature.name,
            text.split_whitespace().count(),
            feature.shape
        ));
    }
    Ok(bytes)
}

impl Format for NodeFormat {
    type Layout = Layout;
    type Batch = Nodes;
    const WHAT: &str = "nodes";

    fn reads_names(&self) -> bool {
        self.names
    }

    fn detect(&self, first: &str, _: Option<&str>) -> Parsed<(Layout, bool)> {
        let typed = first
            .split_once('\t')
            .filter(|(kind, _)| fields::id(kind, false).is_err() || *kind == self.node_type);
        let id = typed.map(|(_, rest)| rest.split('\t').next().unwrap_or_default().trim());
        if id.is_some_and(|id| fields::id(id, false).is_ok())
            || typed.is_some_and(|(kind, _)| kind == self.node_type)
        {
            return Ok((Layout::Paddle, false));
        }
        let separator = SEPARATORS.into_iter().find(|&it| first.trim().contains(it)).unwrap_or(',');
        let fields = split(first, separator)?;
        match self.header(&fields)? {
            Some(columns) => Ok((Layout::Table(separator, used(&fields), columns), true)),
            None if typed.is_some() && self.names => Ok((Layout::Paddle, false)),
            None if self.features.is_empty() && (used(&fields) == 1 || self.names && separator == ' ') => Ok((Layout::Table(',', 1, vec![0]), false)),
            None => Err("a node file is Paddle's (type, tab, id), a list of ids, or has a header with a column called id; if this is a title, start it with \"# \"".into()),
        }
    }

    fn line(&self, layout: &Layout, line: &str, nodes: &mut Nodes) -> Parsed<()> {
        if let Layout::Table(separator, width, columns) = layout {
            let fields = split(line, *separator)?;
            if used(&fields) > *width {
                return Err(format!(
                    "it has {} fields where the first line has {width}; is a quote missing?",
                    used(&fields)
                ));
            }
            return self.row(
                columns,
                |at| fields.get(at).map(|it| &**it).filter(|it| !it.is_empty()),
                nodes,
            );
        }
        let mut parts = line.split('\t');
        let (kind, id) = parts
            .next()
            .zip(parts.next())
            .ok_or("a line of Paddle's node file is a type, a tab and an id")?;
        let id = fields::id(id.trim(), self.names)?;
        if kind.trim() != self.node_type {
            return Ok(());
        }
        nodes.ids.push(id);
        for (name, text) in parts.map(|part| part.split_once(' ').unwrap_or((part, ""))) {
            if let Some(at) = self.features.iter().position(|feature| feature.name == name) {
                nodes.values.push((at, id, value(&self.features[at], text)?));
            }
        }
        Ok(())
    }

    fn parquet(
        &self,
        file: &Parquet,
        take: &mut dyn FnMut(Nodes) -> bool,
    ) -> Result<(), (u64, String)> {
        let columns = self
            .header(&file.names())
            .and_then(|it| it.ok_or("no column is called id".into()))
            .map_err(|why| (0, why))?;
        if file.is_real(columns[0]) {
            return Err((
                0,
                "the ids are floating-point numbers, which may have lost digits".into(),
            ));
        }
        let mut nodes = Nodes::default();
        file.rows(&columns, |row| {
            self.row(&columns, |at| row[at].as_deref(), &mut nodes)?;
            Ok(nodes.ids.len() < BATCH_NODES || take(std::mem::take(&mut nodes)))
        })?;
        if !nodes.ids.is_empty() {
            take(nodes);
        }
        Ok(())
    }
}
