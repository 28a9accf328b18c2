//! Which node each rank is on, in the notation that MPI libraries share.

/// Triples of a first node, a number of nodes, and the ranks on each of them.
pub(crate) fn process_mapping(nodes_of_ranks: &[usize]) -> String {
    let mut triples: Vec<[usize; 3]> = Vec::new();
    for run in nodes_of_ranks.chunk_by(|left, right| left == right) {
        match triples.last_mut() {
            Some([first, nodes, ranks]) if *first + *nodes == run[0] && *ranks == run.len() => {
                *nodes += 1
            }
            _ => triples.push([run[0], 1, run.len()]),
        }
    }
    let triples = triples.iter().map(|[first, nodes, ranks]| format!(",({first},{nodes},{ranks})"));
    format!("(vector{})", triples.collect::<String>())
}
