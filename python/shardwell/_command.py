"""The `shardwell` command.

Servers are started by running this file as a script. That loads the extension module without the
package, so they start in milliseconds and carry no NumPy.
"""

import importlib
import signal
import sys

PROGRAM = [sys.executable, "-S", __file__]


def main() -> None:
    """Runs the command line, and exits with its status."""
    # Python's handler only sets a flag, which nothing would look at.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    if not __package__:
        sys.path.insert(0, __file__.rpartition("/")[0])
    native = importlib.import_module(f"{__package__}._native" if __package__ else "_native")
    sys.exit(native.main(PROGRAM, sys.argv[1:]))


if __name__ == "__main__":
    main()
