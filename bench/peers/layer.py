"""The embedding layer in process: FBGEMM's table-batched kernel, or PyTorch's sparse bags."""

import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe
from fbgemm_gpu.split_embedding_configs import EmbOptimType

from ..table.shapes import ROWS, Layer
from ..table.workload import EPS, LR, report


def fbgemm(work: Layer) -> dict[str, float]:
    tables = tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [(ROWS, work.dim, tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)] * work.tables,
        optimizer=EmbOptimType.EXACT_ADAGRAD,
        learning_rate=LR,
        eps=EPS,
    )
    gradient = torch.from_numpy(work.gradient)
    inputs = [tuple(map(torch.from_numpy, batch)) for batch in work.packed()]
    # The update is fused into `backward`.
    timing = work.time(lambda batch: tables(*batch).backward(gradient), inputs)
    weights = tables.split_embedding_weights()
    return {**timing, "error": work.error(lambda at, ids: weights[at].detach()[ids])}


def sparse_bags(work: Layer) -> dict[str, float]:
    bags = torch.nn.ModuleList(
        torch.nn.EmbeddingBag.from_pretrained(
            torch.zeros(ROWS, work.dim), freeze=False, mode="sum", sparse=True
        )
        for _ in range(work.tables)
    )
    optimizer = torch.optim.Adagrad(bags.parameters(), lr=LR, eps=EPS)
    gradient = torch.from_numpy(work.gradient)

    def step(batch: list[torch.Tensor]) -> None:
        optimizer.zero_grad()
        torch.cat([bag(ids) for bag, ids in zip(bags, batch, strict=True)], 1).backward(gradient)
        optimizer.step()

    timing = work.time(step, [list(ids) for ids in torch.from_numpy(work.batches)])
    return {**timing, "error": work.error(lambda at, ids: bags[at].weight.detach()[ids])}


def main() -> None:
    work, runs = Layer.from_arguments(), []
    for threads in 1, 2:
        torch.set_num_threads(threads)
        runs.append({"fbgemm": fbgemm, "sparse": sparse_bags}[work.variant](work))
    best = max(runs, key=lambda run: run["ids_per_s"])
    report(**{**best, "error": max(run["error"] for run in runs)})


if __name__ == "__main__":
    main()
