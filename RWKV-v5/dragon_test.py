#!/usr/bin/env python3
"""Let a model continue a fixed prompt: python dragon_test.py MODEL [DEVICE|ref] [LENGTH]"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # This clone's package, installed or not.

from infctx.cli import launchers, run

if __name__ == "__main__":
    run(launchers.dragon_test, sys.argv[1:])
