//! `shardwell graph`.

use std::cell::RefCell;

use shardwell::{Column, EdgeFiles, EdgeType};
use shardwell_checkpoint::Bar;

use crate::arguments::Load;
use crate::failure::Failure;

pub(crate) fn load(load: Load) -> Result<(), Failure> {
    let &[source, relation, target] = &load.edge_type.split(',').collect::<Vec<_>>()[..] else {
        return Err(Failure::wrong_call(
            "--edge-type is three names with commas, such as user,buys,item",
        ));
    };
    let graph = load.target.connect()?.graph(&load.name, load.in_edges)?;
    let bar = RefCell::new(Bar::new("loading"));
    let mut options = EdgeFiles::default();
    let report = |done, total| bar.borrow_mut().show(done, total);
    options.progress = Some(&report);
    options.columns = load
        .columns
        .into_iter()
        .map(|it| it.parse().map_or(Column::Name(it), Column::Position))
        .collect();
    options.reverse = load.reverse;
    options.undirected = load.undirected;
    options.hash_ids = load.ids == "hash";
    // A bad file is a failure, not a wrong call.
    let edges = graph
        .load_edges(&load.files, &EdgeType::new(source, relation, target), options)
        .map_err(Failure::new)?;
    drop(bar);
    crate::print(&format!("added {edges} edges to graph {:?}", load.name))
}
