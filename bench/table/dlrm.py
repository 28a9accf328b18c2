"""A whole step of TorchRec's DLRM, on data of the shape of Criteo's, before and after `convert`."""

import statistics
import sys
import time

import numpy as np

from ..driver import BEST_CASE, measure, table
from .workload import WARMUP, ZIPF, report

# The distinct values of the 26 categories in the logs that Criteo gave to Kaggle.
SIZES = [1460, 583, 10131227, 2202608, 305, 24, 12517, 633, 3, 93145, 5683, 8351593, 3194, 27]
SIZES += [14992, 5461306, 10, 5652, 2173, 4, 7046547, 18, 15, 286181, 105, 142572]
MOST_ROWS, NUMBERS, DIM, BATCH, STEPS, ROUNDS = 1_000_000, 13, 16, 2048, 40, 3
CONTENDERS = {
    "TorchRec, sparse gradients": "sparse",
    "TorchRec, FBGEMM's fused update": "fused",
    "Shardwell": "converted",
}


def train(variant: str, threads: int) -> dict[str, float]:
    import torch
    import torchrec
    from torchrec.models.dlrm import DLRM
    from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection

    import shardwell as sw
    from shardwell.torch import convert

    torch.set_num_threads(threads)
    torch.manual_seed(0)
    sizes, names = np.minimum(SIZES, MOST_ROWS).tolist(), [f"c{at}" for at in range(len(SIZES))]
    configs = [
        torchrec.EmbeddingBagConfig(size, DIM, name=name, feature_names=[name])
        for name, size in zip(names, sizes, strict=True)
    ]
    bags, rule = torchrec.EmbeddingBagCollection(configs), {"lr": 0.02, "eps": 1e-8}
    model = DLRM(bags, NUMBERS, [512, 256, 64, DIM], [512, 256, 1])
    trained = list(model.parameters())
    with sw.local_cluster() as local, local.connect() as cluster:
        if variant == "converted":
            convert(model, cluster)
        elif variant == "fused":
            fused = FusedEmbeddingBagCollection(configs, torch.optim.Adagrad, rule)
            for name, bag in bags.embedding_bags.items():
                fused.embedding_bags[name].weight.data.copy_(bag.weight.data)
            model.sparse_arch.embedding_bag_collection, trained = fused, trained[len(names) :]
        else:
            for bag in bags.embedding_bags.values():
                bag.sparse = True
        optimizer, random = torch.optim.Adagrad(trained, **rule), np.random.default_rng(0)
        shares, steps = np.cumsum(np.arange(1.0, MOST_ROWS + 1) ** -ZIPF), WARMUP + STEPS
        draws = [random.random((steps, BATCH)) * shares[size - 1] for size in sizes]
        ids = torch.from_numpy(np.searchsorted(shares, np.stack(draws, 1)))
        torch.manual_seed(1)
        numbers, lengths = torch.rand(steps, BATCH, NUMBERS), torch.ones(ids[0].numel()).int()
        labels = (
            torch.rand(steps, BATCH) < (ids[:, :3] % 2).float().mean(1) * numbers[..., 0]
        ).float()
        losses, starts = [], []
        for step in range(steps):
            starts.append(time.perf_counter())
            features = torchrec.KeyedJaggedTensor(names, ids[step].flatten(), lengths=lengths)
            logits = model(numbers[step], features).squeeze(1)
            loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, labels[step])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return {
            "ms": (time.perf_counter() - starts[WARMUP]) / STEPS * 1e3,
            "loss": np.mean(losses[-10:]),
        }


def main() -> None:
    runs = {(name, threads): [] for name in CONTENDERS for threads in (1, 2)}
    for _ in range(ROUNDS):
        for (name, threads), found in runs.items():
            found.append(measure(None, "table.dlrm", CONTENDERS[name], threads, env=BEST_CASE))
    losses = [run["loss"] for found in runs.values() for run in found]
    if not np.ptp(losses) < 0.005:
        raise SystemExit(f"the losses differ: {losses}")
    rows = []
    for name in CONTENDERS:
        times = [statistics.median(run["ms"] for run in runs[name, it]) for it in (1, 2)]
        rows.append([name, *(f"{it:.1f}" for it in times), f"{runs[name, 2][0]['loss']:.4f}"])
    header = ["", "one thread", "two threads", "the last ten steps' loss"]
    table(f"A step of DLRM in ms, median of {ROUNDS} runs:", header, rows)


if __name__ == "__main__":
    report(**train(sys.argv[1], int(sys.argv[2])))
