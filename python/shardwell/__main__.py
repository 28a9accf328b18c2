"""`python -m shardwell`."""

from ._command import main

main()
