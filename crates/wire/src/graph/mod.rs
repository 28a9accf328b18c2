//! A graph's types, and the records of its edits.

pub mod gather;

use std::fmt;

use shardwell_model::limits::{MAX_AXES, MAX_FEATURE_BYTES, MAX_GRAPH_TYPES};
use shardwell_model::{Error, ErrorKind, SLOTS, SlotSet, slot_of};

use crate::messages::edit::Action;
use crate::messages::list_key::Kind;
use crate::messages::{EdgeSet, EdgeType, Edit, Feature, ListKey, Schema};
use crate::table::settings::check_name_of;

pub const DEFAULT_NODE_TYPE: &str = "node";

impl EdgeType {
    /// From nodes of the type `source` to nodes of the type `target`.
    pub fn new(source: &str, relation: &str, target: &str) -> Self {
        Self { source: source.into(), relation: relation.into(), target: target.into() }
    }

    /// The one that is meant when none is named.
    pub fn plain() -> Self {
        Self::new(DEFAULT_NODE_TYPE, "to", DEFAULT_NODE_TYPE)
    }
}

impl fmt::Display for EdgeType {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:?}", (&self.source, &self.relation, &self.target))
    }
}

impl ListKey {
    pub fn nodes(node_type: &str) -> Self {
        Self { kind: Kind::Nodes.into(), node_type: node_type.into(), ..Self::default() }
    }

    pub fn feature(node_type: &str, name: &str) -> Self {
        Self { kind: Kind::Feature.into(), name: name.into(), ..Self::nodes(node_type) }
    }

    pub fn edges(edge_type: &EdgeType, incoming: bool) -> Self {
        let EdgeType { source, relation: name, target } = edge_type.clone();
        match incoming {
            false => Self { kind: Kind::Out.into(), node_type: source, name, far_type: target },
            true => Self { kind: Kind::In.into(), node_type: target, name, far_type: source },
        }
    }

    pub fn edge_type(&self) -> Option<EdgeType> {
        match self.kind() {
            Kind::Out => Some(EdgeType::new(&self.node_type, &self.name, &self.far_type)),
            Kind::In => Some(EdgeType::new(&self.far_type, &self.name, &self.node_type)),
            Kind::Nodes | Kind::Feature => None,
        }
    }
}

impl Feature {
    /// The bytes of one item: of a whole value, unless it is ragged.
    #[doc(hidden)]
    pub fn item_bytes(&self) -> Result<usize, String> {
        let each: usize = match &*self.dtype {
            "bool" | "int8" | "uint8" | "str" | "bytes" => 1,
            "int16" | "uint16" | "float16" => 2,
            "int32" | "uint32" | "float32" => 4,
            "int64" | "uint64" | "float64" => 8,
            other => {
                return Err(format!("feature {:?} cannot have the dtype {other:?}", self.name));
            }
        };
        let bytes =
            self.shape.iter().try_fold(each, |bytes, &axis| bytes.checked_mul(axis as usize));
        let bytes = bytes.filter(|bytes| {
            (1..=MAX_FEATURE_BYTES).contains(bytes) && self.shape.len() <= MAX_AXES
        });
        bytes.ok_or_else(|| {
            format!(
                "a value of feature {:?} has 1 to {MAX_FEATURE_BYTES} bytes, not the shape {:?}",
                self.name, self.shape
            )
        })
    }

    fn describe(&self) -> String {
        match (&*self.dtype, self.ragged) {
            (text @ ("str" | "bytes"), _) => text.into(),
            (dtype, true) => format!("lists of {dtype}"),
            (dtype, false) => format!("{dtype} of shape {:?}", self.shape),
        }
    }
}

impl Schema {
    /// With the types of `more` too.
    #[doc(hidden)]
    pub fn extended(&self, more: &Self) -> Result<Self, String> {
        let mut all = self.clone();
        let ends =
            more.edges.iter().flat_map(|it| &it.edge_type).flat_map(|it| [&it.source, &it.target]);
        for name in
            more.node_types.iter().chain(ends).chain(more.features.iter().map(|it| &it.node_type))
        {
            check_name_of("node type", name)?;
            if !all.node_types.contains(name) {
                all.node_types.push(name.clone());
            }
            all.check_size()?;
        }
        for new @ EdgeSet { edge_type, undirected } in &more.edges {
            let edge_type = edge_type.as_ref().ok_or("an edge type is missing")?;
            check_name_of("relation", &edge_type.relation)?;
            if *undirected && edge_type.source != edge_type.target {
                return Err(format!(
                    "{edge_type} joins two node types, so it cannot be undirected; add the reverse as another edge type"
                ));
            }
            match all.edges.iter_mut().find(|it| it.edge_type == new.edge_type) {
                Some(old) => old.undirected &= undirected,
                None => all.edges.push(new.clone()),
            }
            all.check_size()?;
        }
        for new in &more.features {
            check_name_of("feature", &new.name).and(new.item_bytes())?;
            match all
                .features
                .iter()
                .find(|it| (&it.node_type, &it.name) == (&new.node_type, &new.name))
            {
                Some(old) if old != new => {
                    return Err(format!(
                        "feature {:?} holds {}, not {}",
                        new.name,
                        old.describe(),
                        new.describe()
                    ));
                }
                Some(_) => {}
                None => all.features.push(new.clone()),
            }
            all.check_size()?;
        }
        Ok(all)
    }

    /// To follow each addition, since each searches those before it.
    fn check_size(&self) -> Result<(), String> {
        if self.node_types.len() + self.edges.len() + self.features.len() > MAX_GRAPH_TYPES {
            return Err(format!("it would have over {MAX_GRAPH_TYPES} types and features"));
        }
        Ok(())
    }

    #[doc(hidden)]
    pub fn feature(&self, key: &ListKey) -> Option<&Feature> {
        self.features.iter().find(|it| (&it.node_type, &it.name) == (&key.node_type, &key.name))
    }

    /// The list that answers for `key`. While a graph has no types, the default ones are empty.
    #[doc(hidden)]
    pub fn resolve(&self, graph: &str, key: &ListKey) -> Result<ListKey, Error> {
        let lacks = |what: String, known: Vec<String>| {
            let known = if known.is_empty() {
                String::new()
            } else {
                format!(", only {}", known.join(", "))
            };
            Err(Error::new(ErrorKind::NotFound, format!("graph {graph:?} has no {what}{known}")))
        };
        let node_type = &key.node_type;
        let quoted = |name: &String| format!("{name:?}");
        if let Some(wanted) = key.edge_type() {
            let found = self.edges.iter().find(|it| it.edge_type.as_ref() == Some(&wanted));
            return match found {
                None if !self.edges.is_empty() || wanted != EdgeType::plain() => lacks(
                    format!("edge type {wanted}"),
                    self.edges
                        .iter()
                        .flat_map(|it| &it.edge_type)
                        .map(EdgeType::to_string)
                        .collect(),
                ),
                _ if key.kind() == Kind::Out || self.in_edges => Ok(key.clone()),
                Some(EdgeSet { undirected: true, .. }) => Ok(ListKey::edges(&wanted, false)),
                _ => Err(Error::invalid(format!(
                    "graph {graph:?} cannot find incoming edges of {wanted}; make it with in_edges=True, or add them with undirected=True"
                ))),
            };
        }
        let implied = self.node_types.is_empty() && node_type == DEFAULT_NODE_TYPE;
        if !implied && !self.node_types.contains(node_type) {
            return lacks(
                format!("node type {node_type:?}"),
                self.node_types.iter().map(quoted).collect(),
            );
        }
        if key.kind() == Kind::Feature && self.feature(key).is_none() {
            let known = self.features.iter().filter(|it| it.node_type == *node_type);
            return lacks(
                format!("feature {:?} for node type {node_type:?}", key.name),
                known.map(|it| quoted(&it.name)).collect(),
            );
        }
        Ok(key.clone())
    }
}

/// An edit's payload, checked.
pub struct Records<'a> {
    pub stride: usize,
    pub words: &'a [i64],
    /// A feature's values.
    pub values: &'a [u8],
}

/// Where one slot's words and values start.
pub type Bound = (u32, u32);

impl Edit {
    pub fn kind(&self) -> Kind {
        self.list.as_ref().map_or(Kind::Nodes, ListKey::kind)
    }

    /// The words in a record.
    pub fn stride(&self) -> usize {
        match self.kind() {
            Kind::Nodes => 1,
            Kind::Feature => 2,
            Kind::Out | Kind::In => 2 + usize::from(self.weighted),
        }
    }

    /// Whether every server gets all of it.
    pub fn is_broadcast(&self) -> bool {
        self.action() == Action::Clear
            || (self.action(), self.kind()) == (Action::Remove, Kind::Nodes)
    }

    /// `payload` must be aligned.
    pub fn records<'a>(&self, payload: &'a [u8]) -> Option<Records<'a>> {
        let (words, values) =
            payload.split_at_checked(self.count as usize * self.stride() * size_of::<i64>())?;
        let words = if words.is_empty() { &[] } else { bytemuck::try_cast_slice(words).ok()? };
        Some(Records { stride: self.stride(), words, values })
    }

    /// Checks everything, and gives each slot's start and then the last one's end.
    pub fn bounds(&self, payload: &[u8]) -> Result<Vec<Bound>, String> {
        let known = Action::try_from(self.action).is_ok()
            && self
                .list
                .as_ref()
                .map_or(self.action() == Action::Clear, |it| Kind::try_from(it.kind).is_ok())
            && (self.kind() != Kind::Feature || self.action() == Action::Add);
        let records = self.records(payload).filter(|_| known).ok_or("the edit is malformed")?;
        let mut bounds = Vec::new();
        let mut bytes = 0usize;
        let valued = self.kind() == Kind::Feature;
        let weighted = records.stride == 3;
        for (at, record) in
            records.words.chunks(records.stride).enumerate().filter(|_| !self.is_broadcast())
        {
            let slot = slot_of(record[0]);
            if slot + 1 != bounds.len() {
                if slot + 1 < bounds.len() {
                    return Err("the records are not in ascending order of slot".into());
                }
                bounds.resize(slot + 1, ((at * records.stride) as u32, bytes as u32));
            }
            if valued {
                bytes = bytes.saturating_add(record[1] as usize);
            } else if weighted && record[2] as u64 > f32::MAX.to_bits().into() {
                return Err("a weight is negative or not finite".into());
            }
        }
        if bytes != records.values.len() {
            return Err("the values are not as long as their records say".into());
        }
        let words = if self.is_broadcast() { 0 } else { records.words.len() };
        bounds.resize(SLOTS + 1, (words as u32, bytes as u32));
        Ok(bounds)
    }

    /// The edit that has only the records in `slots`, and the stretches of `payload` for it.
    pub fn select<'a>(
        &self,
        payload: &'a [u8],
        bounds: &[Bound],
        slots: &SlotSet,
    ) -> (Self, Vec<&'a [u8]>) {
        if self.is_broadcast() {
            return (self.clone(), vec![payload]);
        }
        let values = 8 * bounds[SLOTS].0 as usize;
        let ends = || {
            slots
                .iter()
                .map(|slot| (bounds[slot], bounds[slot + 1]))
                .filter(|(from, to)| from != to)
        };
        let words = ends().map(|(from, to)| &payload[8 * from.0 as usize..8 * to.0 as usize]);
        let count = ends().map(|(from, to)| to.0 - from.0).sum::<u32>() / self.stride() as u32;
        let valued = ends().filter(|(from, to)| from.1 != to.1);
        let values =
            valued.map(|(from, to)| &payload[values + from.1 as usize..values + to.1 as usize]);
        (Self { count, ..self.clone() }, words.chain(values).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_schema_is_refused_at_its_first_type_too_many() {
        let names = (0..=MAX_GRAPH_TYPES).map(|it| it.to_string()).chain(["\n".into()]);
        let more = Schema { node_types: names.collect(), ..Schema::default() };
        assert!(Schema::default().extended(&more).unwrap_err().contains("over 1024 types"));
    }
}
