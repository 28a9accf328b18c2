"""Keeps a peer off the network: some listen on the host's name, and some send telemetry."""

import os
import sys


def isolate() -> None:
    """Starts this program again in a network namespace that has only loopback."""
    if "PEER_ISOLATED" in os.environ:
        return
    os.environ.update(PEER_ISOLATED="1", OMP_NUM_THREADS="1", MKL_NUM_THREADS="1")
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    setup = 'ip link set lo up && hostname localhost && exec "$@"'
    command = ["sh", "-c", setup, "sh", sys.executable, *sys.orig_argv[1:]]
    os.execvp("unshare", ["unshare", *as_root, "--net", "--uts", *command])
