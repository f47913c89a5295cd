#!/usr/bin/env python3
"""Write one model into another: python merge_model.py SOURCE.pth TARGET.pth OUTPUT.pth [--write_mode average]"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # This clone's package, installed or not.

from infctx.cli import models, run

if __name__ == "__main__":
    run(models.merge, sys.argv[1:])
