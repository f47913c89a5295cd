#!/usr/bin/env python3
"""Let a model continue a fixed prompt: python dragon_test.py MODEL [DEVICE|ref] [LENGTH]"""

import sys

from infctx.cli import launchers, run

if __name__ == "__main__":
    run(launchers.dragon_test, sys.argv[1:])
