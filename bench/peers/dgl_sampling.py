"""GraphBolt and DGL, in process."""

import os
import sys
from pathlib import Path

from ..graph import workload as work
from ..table.workload import Ids, report

os.environ["DGLBACKEND"] = "pytorch"


def main() -> None:
    import dgl
    import dgl.graphbolt
    import torch

    torch.set_num_threads(1)
    dgl.utils.set_num_threads(1)
    src, dst, weight = work.load(Path(sys.argv[1]))
    # Both sample incoming edges, so the edges go in reversed.
    classic = dgl.graph(
        (torch.from_numpy(dst), torch.from_numpy(src)), num_nodes=work.NODES
    ).formats("csc")
    classic.edata["w"] = torch.from_numpy(weight)
    fused = dgl.graphbolt.fused_csc_sampling_graph(*classic.adj_tensors("csc")[:2])

    def uniform(seeds: Ids, k: int) -> Ids:
        return fused.sample_neighbors(
            torch.from_numpy(seeds), torch.tensor([k])
        ).sampled_csc.indices.numpy()

    def weighted(seeds: Ids, k: int) -> Ids:
        options = {"prob": "w", "copy_ndata": False, "copy_edata": False}
        return (
            dgl.sampling.sample_neighbors(classic, torch.from_numpy(seeds), k, **options)
            .edges()[0]
            .numpy()
        )

    for hop in (uniform, weighted):
        work.check(hop, src, dst, replace=False)
    rates = {"uniform": work.rates(uniform), "weighted": work.rates(weighted)}
    torch.set_num_threads(2)
    dgl.utils.set_num_threads(2)
    report(**rates, two_threads=work.rates(uniform))


if __name__ == "__main__":
    main()
