"""`python -m confluir`."""

import sys

from confluir.cli import main

if __name__ == "__main__":
    sys.exit(main())
