"""Only for benchmarks/kernels.py, until it imports these from selfcheck."""

from infctx.ops.selfcheck import OPERATORS, Difference, worst_difference
from infctx.ops.selfcheck import make_wkv_case as make_trial

__all__ = ["OPERATORS", "Difference", "make_trial", "worst_difference"]
