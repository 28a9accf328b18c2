"""The end of a script.

The extension sends the last writes and ends the jobs when the process exits, which is after every
exit handler. This module tells it what only Python knows, and covers the exits that skip C's hooks.
"""

from __future__ import annotations

import atexit
import os
import sys
import threading
from typing import TYPE_CHECKING, NoReturn

from . import _native
from ._callers import is_inside

if TYPE_CHECKING:
    from ._job import Job

# The jobs that this process must end, with the exception that an interactive session had last
# printed when each began.
_jobs: dict[Job, BaseException | None] = {}
# The process that `watch` has been called in, and whether it was a child of `multiprocessing` then.
_watched: tuple[int, bool] | None = None
_plain_exit = os._exit


def watch() -> None:
    """Sees to it that what this process has yet to send is sent at its end, or fails it."""
    global _watched
    # Every queued push comes here, and an import statement would take a microsecond.
    parent_process = getattr(sys.modules.get("multiprocessing"), "parent_process", None)
    process = os.getpid(), parent_process is not None and parent_process() is not None
    if process == _watched:
        return
    from multiprocessing.util import Finalize

    _watched = process
    atexit.register(_settle)
    _native.settle_after_shutdown()
    Finalize(None, _before_joining_children, exitpriority=1)
    if process[1]:
        os._exit = _exit_child


def watch_job(job: Job) -> None:
    """Keeps a job until `forget_job`, or else ends it by the exit status."""
    watch()
    _jobs[job] = getattr(sys, "last_value", None)
    job._native.end_at_exit()


def forget_job(job: Job) -> None:
    _jobs.pop(job, None)


def is_failure(error: BaseException | None) -> bool:
    return error is not None and not (isinstance(error, SystemExit) and not error.code)


def is_ending() -> bool:
    """Whether the caller is an exit handler, whose exceptions do not change the exit status."""
    main = threading.main_thread()
    has_returned = threading.get_ident() == main.ident and not main.is_alive()
    return has_returned or is_inside("multiprocessing.util", "_exit_function")


def _failed_jobs() -> dict[Job, BaseException]:
    """The jobs whose script has ended with an exception."""
    uncaught = getattr(sys, "last_value", None)
    # A child of `multiprocessing` is still passing its exception on.
    passing = sys.exc_info()[1]
    errors = {job: passing if uncaught is earlier else uncaught for job, earlier in _jobs.items()}
    return {job: error for job, error in errors.items() if error and is_failure(error)}


def _settle() -> None:
    """Sends what it can while servers and tunnels that the script will stop at exit still run."""
    _note_failures()
    _native.settle()


def _note_failures() -> None:
    for job, error in _failed_jobs().items():
        job._native.fail_at_exit(f"failed with {type(error).__name__}")


def _before_joining_children() -> None:
    import multiprocessing

    _note_failures()
    # They may be ranks that wait for this one, which will never come.
    if any(not child.daemon for child in multiprocessing.active_children()):
        for job, error in _failed_jobs().items():
            job._end(error)


def _exit_child(status: int) -> NoReturn:
    """Stands in for `os._exit`, with which `multiprocessing` ends a forked child."""
    caller = sys._getframe(1).f_globals.get("__name__")
    try:
        if caller in ("multiprocessing.popen_fork", "multiprocessing.forkserver"):
            status = _native.conclude(status)
    finally:
        _plain_exit(status)
