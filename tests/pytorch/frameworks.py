"""Trains under Lightning or Accelerate, on `nn.Embedding` and on tables, and compares the two.

Each run clips, accumulates, uses mixed precision, and is resumed by a new model halfway.
"""

import os
import sys
from pathlib import Path

import torch
from habits import IDS, Net
from torch import nn, optim
from torch.testing import assert_close
from torch.utils.data import DataLoader

import shardwell as sw
from shardwell.torch import _contents, convert

# Lightning removes the variable when a fit ends.
SIZE = int(os.environ.get("WORLD_SIZE", "1"))
# Every batch has all rows, but in another mix.
SAMPLES = [torch.cat([IDS.flatten(), torch.full((3,), at % 6)]) for at in range(8)]


def optimize(model):
    optimizer = optim.Adam(model.parameters(), 0.05)
    return optimizer, optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def with_lightning(prepare, folder, has_plugin):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.plugins.environments import LightningEnvironment

    from shardwell.torch.lightning import TableCheckpointIO

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, batch):
            return self.net(batch).float()

        def configure_optimizers(self):
            return tuple([it] for it in optimize(self))

    for epochs, resumed in ((2, None), (4, folder / "epoch=1.ckpt")):
        model = prepare(Module())
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=SIZE,
            strategy="ddp" if SIZE > 1 else "auto",
            precision="bf16-mixed",
            gradient_clip_val=0.1,
            accumulate_grad_batches=2,
            max_epochs=epochs,
            plugins=[LightningEnvironment(), *([TableCheckpointIO(model)] if has_plugin else [])],
            callbacks=[ModelCheckpoint(folder, "{epoch}")],
            logger=False,
            enable_progress_bar=False,
        )
        trainer.fit(model, DataLoader(SAMPLES), ckpt_path=resumed)
    trainer.strategy.barrier()
    assert (folder / "epoch=3.ckpt.tables").exists() == has_plugin
    assert not list(folder.glob("epoch=2*"))
    return model.net


def with_accelerate(prepare, folder, has_plugin):
    from accelerate import Accelerator

    from shardwell.torch.accelerate import register_table_hooks

    for is_resumed in (False, True):
        accelerator = Accelerator(cpu=True, mixed_precision="bf16", gradient_accumulation_steps=2)
        net = prepare(Net())
        if has_plugin:
            register_table_hooks(accelerator, net)
        model, optimizer, scheduler, loader = accelerator.prepare(
            net, *optimize(net), DataLoader(SAMPLES)
        )
        if is_resumed:
            accelerator.load_state(folder)
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(batch))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        accelerator.save_state(folder)
        accelerator.wait_for_everyone()
    return net


if __name__ == "__main__":
    run, folder = globals()[f"with_{sys.argv[1]}"], Path(sys.argv[2])
    with sw.connect() as cluster:
        results = []
        for side in ("plain", "tables", "plugin"):
            torch.manual_seed(0)
            if side == "plugin":
                _contents.MOST_BYTES = 0
            prepare = (lambda it: it) if side == "plain" else (lambda it: convert(it, cluster))
            net = run(prepare, folder / side, side == "plugin")
            results.append(
                [net.embedding(IDS), nn.utils.parameters_to_vector(net.out.parameters())]
            )
        assert_close(results[1:], results[:1] * 2, atol=1e-4, rtol=1e-3)
    print("agreed")
