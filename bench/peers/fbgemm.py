"""FBGEMM's table-batched embedding on the CPU, in process. The variant is the thread count."""

import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe
from fbgemm_gpu.split_embedding_configs import EmbOptimType

from ..table.workload import EPS, IDS_PER_STEP, LR, ROWS, Workload, report


def main() -> None:
    work = Workload.from_arguments()
    torch.set_num_threads(int(work.variant))
    table = tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [(ROWS, work.dim, tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)],
        optimizer=EmbOptimType.EXACT_ADAGRAD,
        learning_rate=LR,
        eps=EPS,
    )
    # One id to a bag is a plain lookup. The update is fused into `backward`.
    offsets, gradient = torch.arange(IDS_PER_STEP + 1), torch.from_numpy(work.gradient)
    timing = work.time(lambda batch: table(torch.from_numpy(batch), offsets).backward(gradient))
    rows = table.split_embedding_weights()[0].detach()[work.probes].numpy()
    report(**timing, error=work.adagrad_error(rows))


if __name__ == "__main__":
    main()
