"""Lightning and Accelerate, with the real packages."""

from pathlib import Path

import pytest
from support import shardwell


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("framework", ["lightning", "accelerate"])
def test_tables_train_and_resume_as_embeddings_do(tmp_path, framework, workers):
    script = Path(__file__).with_name("frameworks.py")
    done = shardwell("run", "--workers", workers, script, framework, tmp_path)
    assert (done.returncode, done.stdout.count("agreed")) == (0, workers), done.stderr
