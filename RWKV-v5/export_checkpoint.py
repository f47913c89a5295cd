#!/usr/bin/env python3
"""Turn a checkpoint into a model file: python export_checkpoint.py CHECKPOINT [OUTPUT] [bf16|fp32]"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # This clone's package, installed or not.

from infctx.cli import main

if __name__ == "__main__":
    main(["export", *sys.argv[1:]])
