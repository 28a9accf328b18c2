"""Systems whose pages are not those of x86-64."""

import re
from pathlib import Path

import numpy as np
import pytest
from support import counter, run

import shardwell as sw

HUGE_SIZE = "/sys/kernel/mm/transparent_hugepage/hpage_pmd_size"


@pytest.mark.parametrize(("size", "is_used"), [(2 << 20, True), (512 << 20, False)])
def test_huge_pages_are_asked_for_only_if_they_are_small_enough(serve, tmp_path, size, is_used):
    (told := tmp_path / "size").write_text(f"{size}\n")
    mount = f'mount --bind "$0" {HUGE_SIZE} && exec "$@"'
    under = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, str(told)]
    if run(*under, "true").returncode != 0:
        pytest.skip("cannot pretend that huge pages have another size")
    server = serve(under=under)
    with sw.connect(server.address) as cluster:
        table, ids = counter(cluster, dim=1024), np.arange(4096)
        for start in range(0, 40_960, len(ids)):
            table.assign(start + ids, np.ones((len(ids), 1024), np.float32))
        assert (table.pull(ids) == 1).all()
        flags = re.findall(r"VmFlags:(.*)", Path(f"/proc/{server.pid}/smaps").read_text())
    assert any("hg" in it.split() for it in flags) == is_used
