"""Run nncompress from a checkout: python apps/compress.py --recipe recipes/agp.yaml"""

import sys
from pathlib import Path

if __name__ == "__main__":
    # This file's folder leads sys.path, where it would shadow the package of the same name.
    here = Path(__file__).resolve().parent
    sys.path[:] = [str(here.parent), *(entry for entry in sys.path if Path(entry).resolve() != here)]

    from compress.cli import main

    sys.exit(main())
