"""Headless Chromium."""

import os
import tempfile

from support import run, service

QUIET = ["background-networking", "component-update", "gpu", "quic", "sync"]


def chromium(url, *flags):
    """What it prints."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        command = [
            service("chromium"),
            "--headless",
            "--no-first-run",
            f"--user-data-dir={profile}",
        ]
        command += [f"--disable-{it}" for it in QUIET] + ["--no-sandbox"] * (os.geteuid() == 0)
        command += ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        done = run(*command, *flags, url)
    assert done.returncode == 0, done.stderr
    return done.stdout
