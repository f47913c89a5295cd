"""Train RWKV language models on samples of any length. `from infctx import api` gives the Python API."""

from typing import TYPE_CHECKING

from infctx.errors import UserError
from infctx.ops.threads import prefer_passive_waiting

if TYPE_CHECKING:
    from infctx.weights.load import load_model

__all__ = ["UserError", "load_model"]

prefer_passive_waiting()


def __getattr__(name: str) -> object:
    # Imported on demand, so that `infctx --help` does not wait for torch.
    if name == "load_model":
        from infctx.weights.load import load_model

        return load_model
    raise AttributeError(f"module 'infctx' has no attribute {name!r}")
