"""The example in which a follower answers while the model trains."""

import re
import sys

from support import ROOT, run


def test_the_follower_retrieves_as_well_as_the_server_and_better_than_popularity():
    done = run(sys.executable, ROOT / "examples/two_tower.py", "--epochs", 3)
    assert done.returncode == 0, done.stderr
    follower, server, popular = map(float, re.findall(r"(?m)^recall@20 .*: (\S+)$", done.stdout))
    assert abs(follower - server) < 0.005
    assert follower > 1.3 * popular
