"""The values of `trainer.precision`."""

from infctx.errors import UserError

LIGHTNING_NAMES = {"bf16": "bf16-mixed", "16": "16-mixed", "32": "32-true", "64": "64-true"}


def read_precision(configured: object) -> str:
    """Return a key of LIGHTNING_NAMES, from either spelling."""
    text = "bf16" if configured is None else str(configured)
    for name, long_name in LIGHTNING_NAMES.items():
        if text in (name, long_name):
            return name
    why = " Weights of 16 bits would round small updates away." if text.endswith("16-true") else ""
    raise UserError(f"trainer.precision is {configured!r}; it must be one of {', '.join(LIGHTNING_NAMES)}.{why}")
