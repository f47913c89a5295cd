"""Where infctx keeps what it can make again."""

import os
from pathlib import Path


def cache_directory() -> Path:
    if chosen := os.environ.get("INFCTX_CACHE_DIR"):
        return Path(os.path.expanduser(chosen)).absolute()
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"), "infctx").absolute()
