#!/usr/bin/env python3
"""Tokenize a config's data: python preload_datapath.py CONFIG"""

import sys

from infctx.cli import launchers, run

if __name__ == "__main__":
    run(launchers.preload_datapath, sys.argv[1:])
