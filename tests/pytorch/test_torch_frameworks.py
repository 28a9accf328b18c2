"""Lightning and Accelerate, with the real packages."""

import copy
from pathlib import Path

import pytest
import torch
from habits import IDS, Net, compare, train
from support import shardwell
from torch.utils.data import DataLoader

import shardwell as sw
from shardwell.torch import Embedding


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("framework", ["lightning", "accelerate"])
def test_tables_train_and_resume_as_embeddings_do(tmp_path, framework, workers):
    script = Path(__file__).with_name("frameworks.py")
    done = shardwell("run", "--workers", workers, script, framework, tmp_path)
    assert (done.returncode, done.stdout.count("agreed")) == (0, workers), done.stderr


def test_accelerates_hooks_leave_the_rows_in_all_other_states(single, tmp_path):
    from accelerate import Accelerator
    from safetensors.torch import load_file

    from shardwell.torch.accelerate import register_table_hooks

    def habit(prepare):
        accelerator, model = Accelerator(cpu=True), prepare(Net())
        if isinstance(model.embedding, Embedding):
            register_table_hooks(accelerator, model)
        model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), 0.1))
        accelerator.save_state(tmp_path / "state")
        best, twin = train(model, optimizer), copy.deepcopy(model)
        accelerator.load_state(tmp_path / "state")
        loaded = model()
        model.load_state_dict(best)
        accelerator.save_model(model, tmp_path)
        return loaded, model(), twin(), load_file(tmp_path / "model.safetensors")

    compare(single, habit)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_passed", [True, False])
def test_lightnings_plugin_leaves_the_rows_in_all_other_states(single, tmp_path, is_passed):
    import lightning
    from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint
    from lightning.pytorch.plugins.environments import LightningEnvironment

    from shardwell.torch.lightning import TableCheckpointIO

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, batch):
            return self.net(batch)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.1)

    def habit(prepare):
        resumed = None
        for epochs in (1, 2):
            model = prepare(Module())
            has_tables = isinstance(model.net.embedding, Embedding)
            plugins = [TableCheckpointIO(model)] if has_tables else []
            folder = tmp_path / str(has_tables)
            lightning.Trainer(
                accelerator="cpu",
                max_epochs=epochs,
                plugins=[LightningEnvironment(), *(plugins if is_passed else [])],
                callbacks=[EMAWeightAveraging(decay=0.5), ModelCheckpoint(folder, "{epoch}")],
                logger=False,
                enable_progress_bar=False,
            ).fit(model, DataLoader([IDS] * 4), ckpt_path=resumed)
            resumed = folder / "epoch=0.ckpt"
        assert (folder / "epoch=1.ckpt.tables").exists() == (has_tables and is_passed)
        return model.state_dict()

    compare(single, habit)


def test_a_rank_with_a_private_server_is_told_to_start_workers(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(sw.InvalidInputError, match="shardwell run --workers"):
        sw.connect()
