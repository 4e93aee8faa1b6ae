"""`python -m shardwise`, which is also how torchrun starts the command: `torchrun -m shardwise train`."""

import sys

from shardwise.cli import main

if __name__ == "__main__":
    sys.exit(main())
