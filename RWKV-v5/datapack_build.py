#!/usr/bin/env python3
"""The same as preload_datapath.py: python datapack_build.py CONFIG"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # This clone's package, installed or not.

from infctx.cli import launchers, run

if __name__ == "__main__":
    run(launchers.preload_datapath, sys.argv[1:])
