//! The names of a graph's lists.

use std::cmp::Ordering;
use std::fmt;

use super::DEFAULT_NODE_TYPE;
use crate::messages::list_key::Kind;
use crate::messages::{EdgeType, Feature, ListKey};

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

impl Ord for ListKey {
    /// Every edit of a slot looks its list up. Most of a key's names are empty, and `memcmp` on the
    /// pointer of an empty string takes some processors hundreds of cycles.
    fn cmp(&self, other: &Self) -> Ordering {
        fn names(key: &ListKey) -> [Option<&String>; 4] {
            let all = [&key.node_type, &key.name, &key.far_type, &key.relation];
            all.map(|name| Some(name).filter(|name| !name.is_empty()))
        }
        self.kind.cmp(&other.kind).then_with(|| names(self).cmp(&names(other)))
    }
}

impl PartialOrd for ListKey {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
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
        let (kind, node_type, far_type) =
            if incoming { (Kind::In, target, source) } else { (Kind::Out, source, target) };
        Self { kind: kind.into(), node_type, name, far_type, relation: String::new() }
    }

    pub fn edge_feature(edge_type: &EdgeType, name: &str) -> Self {
        let EdgeType { source: node_type, relation, target: far_type } = edge_type.clone();
        Self { kind: Kind::Feature.into(), node_type, name: name.into(), far_type, relation }
    }

    pub fn counter(edge_type: &EdgeType) -> Self {
        Self { kind: Kind::Counter.into(), ..Self::edges(edge_type, false) }
    }

    pub fn note(name: &str) -> Self {
        Self::feature("", name)
    }

    /// The edges that the list holds, or that it is about.
    pub fn edge_type(&self) -> Option<EdgeType> {
        self.edge_names().map(|[source, relation, target]| EdgeType::new(source, relation, target))
    }

    pub(super) fn edge_names(&self) -> Option<[&str; 3]> {
        let Self { node_type, name, far_type, relation, .. } = self;
        match self.kind() {
            Kind::Out | Kind::Counter => Some([node_type, name, far_type]),
            Kind::In => Some([far_type, name, node_type]),
            Kind::Nodes | Kind::Feature if relation.is_empty() => None,
            Kind::Nodes | Kind::Feature => Some([node_type, relation, far_type]),
        }
    }

    /// Whether it lists the nodes of a type.
    pub fn is_node_set(&self) -> bool {
        self.kind() == Kind::Nodes && self.name.is_empty()
    }

    pub fn is_node_feature(&self) -> bool {
        self.kind() == Kind::Feature && self.relation.is_empty() && !self.node_type.is_empty()
    }

    /// For a feature, the list that has every id with a value in a class.
    pub fn holders(&self) -> Self {
        if self.is_node_feature() {
            Self::nodes(&self.node_type)
        } else {
            Self { kind: Kind::Nodes.into(), ..self.clone() }
        }
    }

    /// Whether clearing this list clears the other too.
    pub fn covers(&self, other: &Self) -> bool {
        match self.kind() {
            Kind::Nodes => other.node_type == self.node_type || other.far_type == self.node_type,
            Kind::Out | Kind::In => other.edge_names() == self.edge_names(),
            Kind::Feature => other == self || !self.is_node_feature() && *other == self.holders(),
            Kind::Counter => other == self,
        }
    }
}

impl EdgeType {
    pub(super) fn names(&self) -> [&str; 3] {
        [&self.source, &self.relation, &self.target]
    }
}

impl Feature {
    #[doc(hidden)]
    pub fn key(&self) -> ListKey {
        match &self.edge_type {
            Some(edge_type) => ListKey::edge_feature(edge_type, &self.name),
            None => ListKey::feature(&self.node_type, &self.name),
        }
    }

    /// Whether it belongs to the same nodes or edges as the key.
    pub(super) fn is_beside(&self, key: &ListKey) -> bool {
        match &self.edge_type {
            Some(edge_type) => Some(edge_type.names()) == key.edge_names(),
            None => key.relation.is_empty() && self.node_type == key.node_type,
        }
    }
}
