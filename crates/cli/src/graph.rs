//! `shardwell graph`.

use std::cell::RefCell;

use shardwell::{Column, EdgeFiles, EdgeType, Source};
use shardwell_checkpoint::Bar;

use crate::arguments::Load;
use crate::failure::Failure;

pub(crate) fn load(load: Load) -> Result<(), Failure> {
    let &[source, relation, target] = &load.edge_type.split(',').collect::<Vec<_>>()[..] else {
        return Err(Failure::wrong_call(
            "--edge-type is three names with commas, such as user,buys,item",
        ));
    };
    if !matches!(load.columns.len(), 0 | 2 | 3) {
        return Err(Failure::wrong_call(
            "--columns are the source, the target and perhaps the weight",
        ));
    }
    let graph = load.target.connect()?.graph(&load.name, load.in_edges)?;
    let bar = RefCell::new(Bar::new("loading"));
    let mut options = EdgeFiles::default();
    let report = |done, total| bar.borrow_mut().show(done, total);
    options.progress = Some(&report);
    let column =
        |given: &String| given.parse().map_or(Column::Name(given.clone()), Column::Position);
    options.columns.ends = load.columns.first_chunk().map(|ends| ends.each_ref().map(column));
    options.columns.weight = load.columns.get(2).map(column);
    options.columns.time = load.time.as_ref().map(column);
    options.columns.id = load.edge_id.as_ref().map(column);
    options.reverse = load.reverse;
    options.undirected = load.undirected;
    options.hash_ids = load.ids == "hash";
    // A bad file is a failure, not a wrong call.
    let loaded = graph
        .load_edges(Source::Files(&load.files), &EdgeType::new(source, relation, target), options)
        .map_err(Failure::new)?;
    drop(bar);
    eprintln!("{}", loaded.columns);
    crate::print(&format!("added {} edges to graph {:?}", loaded.count, load.name))
}
