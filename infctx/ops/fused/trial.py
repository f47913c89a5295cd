"""Only for benchmarks/kernels.py, until it imports this from selfcheck."""

from infctx.ops.selfcheck import run_fused_case as run_trial

__all__ = ["run_trial"]
