"""Entry point of `python -m fmkernels`."""

import sys

from fmkernels.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
