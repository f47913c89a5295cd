#!/usr/bin/env python3
"""Train or validate: python lightning_trainer.py fit -c config.yml"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # This clone's package, installed or not.

from infctx.cli import main

if __name__ == "__main__":
    main()
