#!/usr/bin/env python3
"""Write an untrained RWKV-5.2: python init_model.py --n_layer N --n_embd D --vocab_size neox OUTPUT.pth"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # This clone's package, installed or not.

from infctx.cli import launchers, run

if __name__ == "__main__":
    run(launchers.init_model, sys.argv[1:])
