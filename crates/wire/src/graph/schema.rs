//! How a graph's types and features grow and shrink.

use shardwell_model::limits::{MAX_AXES, MAX_FEATURE_BYTES, MAX_GRAPH_TYPES};
use shardwell_model::{Error, ErrorKind};

use super::DEFAULT_NODE_TYPE;
use crate::messages::list_key::Kind;
use crate::messages::{EdgeSet, EdgeType, Feature, ListKey, Schema, Terms};
use crate::table::settings::check_name_of;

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

impl EdgeSet {
    /// A type that has no edges yet.
    #[doc(hidden)]
    pub fn blank(edge_type: &EdgeType) -> Self {
        let undirected = edge_type.source == edge_type.target;
        Self { edge_type: Some(edge_type.clone()), undirected, blank: true, ..Self::default() }
    }

    /// Whether some times are dates. As nanoseconds, only a few months around 1970 are smaller.
    #[doc(hidden)]
    pub fn are_dates(times: &[i64]) -> bool {
        times.iter().any(|time| time.unsigned_abs() >= 10u64.pow(16))
    }

    /// Takes in edges of the same type.
    fn join(&mut self, new: &Self, edge_type: &EdgeType) -> Result<(), String> {
        if self.blank {
            // What is removed from no edges leaves no trace.
            if !new.blank {
                self.clone_from(new);
            }
            return Ok(());
        }
        self.undirected &= new.undirected;
        self.weighted |= new.weighted;
        self.dated |= new.dated;
        let again = "clear that type, and add them again with";
        match (self.has_ids, self.has_times) {
            _ if new.blank => Ok(()),
            (_, true) if !new.has_times => {
                Err(format!("the edges of {edge_type} have times, so new ones need times too"))
            }
            (_, false) if new.has_times => {
                Err(format!("the edges of {edge_type} have no times; {again} times"))
            }
            (false, _) if new.has_ids => Err(format!(
                "the edges of {edge_type} have no ids, which features need too; {again} edge_ids"
            )),
            (true, _) if !new.has_ids => {
                Err(format!("the edges of {edge_type} were given ids during this write; repeat it"))
            }
            _ => Ok(()),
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
        let of_nodes = more.features.iter().filter(|it| it.edge_type.is_none());
        for name in more.node_types.iter().chain(ends).chain(of_nodes.map(|it| &it.node_type)) {
            check_name_of("node type", name)?;
            if !all.node_types.contains(name) {
                all.node_types.push(name.clone());
            }
            all.check_size()?;
        }
        for new in &more.edges {
            all.add_edges(new)?;
            all.check_size()?;
        }
        for new in &more.features {
            all.add_feature(new)?;
            all.check_size()?;
        }
        Ok(all)
    }

    fn add_edges(&mut self, new: &EdgeSet) -> Result<(), String> {
        let edge_type = new.edge_type.as_ref().ok_or("an edge type is missing")?;
        check_name_of("relation", &edge_type.relation)?;
        if new.undirected && edge_type.source != edge_type.target {
            return Err(format!(
                "{edge_type} joins two node types, so it cannot be undirected; add the reverse as another edge type"
            ));
        }
        match self.edges.iter_mut().find(|it| it.edge_type == new.edge_type) {
            Some(old) => return old.join(new, edge_type),
            None if new.blank => self.edges.push(EdgeSet::blank(edge_type)),
            None => self.edges.push(new.clone()),
        }
        Ok(())
    }

    fn add_feature(&mut self, new: &Feature) -> Result<(), String> {
        check_name_of("feature", &new.name).and(new.item_bytes())?;
        if let Some(edge_type) = &new.edge_type
            && !self.edge_set(edge_type).is_some_and(|edges| edges.has_ids)
        {
            return Err(format!(
                "no edges of {edge_type} have ids, which features need; add them with their features or with edge_ids"
            ));
        }
        match self.feature(&new.key()) {
            Some(old) if old != new => {
                let name = &new.name;
                return Err(format!(
                    "feature {name:?} holds {}, not {}",
                    old.describe(),
                    new.describe()
                ));
            }
            Some(_) => {}
            None => self.features.push(new.clone()),
        }
        Ok(())
    }

    /// As it is after a write.
    #[doc(hidden)]
    pub fn after(&self, terms: &Terms) -> Result<Self, String> {
        let mut left = self.clone();
        if terms.clears_all || !terms.cleared.is_empty() {
            let is_cleared =
                |key: ListKey| terms.clears_all || terms.cleared.iter().any(|it| it.covers(&key));
            left.features.retain(|feature| !is_cleared(feature.key()));
            left.node_types.retain(|name| !(terms.drops && is_cleared(ListKey::nodes(name))));
            left.edges.retain_mut(|edges| match &edges.edge_type {
                Some(edge_type) if is_cleared(ListKey::edges(edge_type, false)) => {
                    *edges = EdgeSet::blank(edge_type);
                    !terms.drops
                }
                _ => true,
            });
        }
        terms.needs.as_ref().map_or(Ok(left.clone()), |needs| left.extended(needs))
    }

    /// To follow each addition, since each searches those before it.
    fn check_size(&self) -> Result<(), String> {
        if self.node_types.len() + self.edges.len() + self.features.len() > MAX_GRAPH_TYPES {
            return Err(format!("it would have over {MAX_GRAPH_TYPES} types and features"));
        }
        Ok(())
    }

    /// What is known of one type of edges.
    pub fn edge_set(&self, edge_type: &EdgeType) -> Option<&EdgeSet> {
        self.edges.iter().find(|it| it.edge_type.as_ref() == Some(edge_type))
    }

    /// The features of one type of edges.
    pub fn edge_features(&self, edge_type: &EdgeType) -> impl Iterator<Item = &Feature> {
        self.features.iter().filter(move |it| it.edge_type.as_ref() == Some(edge_type))
    }

    #[doc(hidden)]
    pub fn feature(&self, key: &ListKey) -> Option<&Feature> {
        self.features.iter().find(|it| it.name == key.name && it.is_beside(key))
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
        let edge_type = key.edge_type();
        if let Some(wanted) = &edge_type {
            let found = self.edge_set(wanted);
            if found.is_none() && (!self.edges.is_empty() || *wanted != EdgeType::plain()) {
                let known = self.edges.iter().flat_map(|it| &it.edge_type);
                return lacks(
                    format!("edge type {wanted}"),
                    known.map(EdgeType::to_string).collect(),
                );
            }
            if key.kind() == Kind::In && !self.in_edges {
                return match found {
                    Some(EdgeSet { undirected: true, .. }) => Ok(ListKey::edges(wanted, false)),
                    _ => Err(Error::invalid(format!(
                        "graph {graph:?} cannot find incoming edges of {wanted}; make it with in_edges=True, or add and remove all of them with undirected=True"
                    ))),
                };
            }
        } else if key.kind() == Kind::Feature && node_type.is_empty() {
            return Ok(key.clone());
        } else if !self.node_types.contains(node_type)
            && (!self.node_types.is_empty() || node_type != DEFAULT_NODE_TYPE)
        {
            return lacks(
                format!("node type {node_type:?}"),
                self.node_types.iter().map(quoted).collect(),
            );
        }
        if key.kind() == Kind::Feature && self.feature(key).is_none() {
            let owner = match edge_type {
                Some(edge_type) => format!("edge type {edge_type}"),
                None => format!("node type {node_type:?}"),
            };
            let known = self.features.iter().filter(|it| it.is_beside(key));
            return lacks(
                format!("feature {:?} for {owner}", key.name),
                known.map(|it| quoted(&it.name)).collect(),
            );
        }
        Ok(key.clone())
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
