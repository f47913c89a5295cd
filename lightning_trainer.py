#!/usr/bin/env python3
"""Train or validate: python lightning_trainer.py fit -c config.yml"""

from infctx.cli import main

if __name__ == "__main__":
    main()
