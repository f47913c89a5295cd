"""DeepSpeed's CPU Adam, for an offloaded optimizer. It is compiled on first use, and a run can do without it."""

import contextlib
import hashlib
import logging
import os
import platform
from importlib.metadata import version
from typing import Any
from unittest import mock

import torch
from filelock import FileLock

from infctx.cache import cache_directory
from infctx.errors import first_line

log = logging.getLogger(__name__)


def cpu_adam(groups: list[dict[str, Any]]) -> torch.optim.Optimizer | None:
    """None, with a notice, where it does not build."""
    try:
        _load_operator()
    except Exception as error:  # Compilers, ninja and DeepSpeed's own checks all fail in their own ways.
        reason = first_line(error)
        log.warning(f"DeepSpeed's CPU Adam did not build ({reason}). torch's AdamW does the same, a little slower.")
        return None
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    optimizer = DeepSpeedCPUAdam(groups)
    optimizer.register_step_pre_hook(_forget_step_count)
    return optimizer


def _load_operator() -> None:
    import ninja
    from cpuinfo import get_cpu_info
    from deepspeed.ops.op_builder import CPUAdamBuilder

    # It is built for the very CPU that it is on, and the nodes of a cluster may share the cache.
    target = (version("torch"), version("deepspeed"), platform.python_version(), get_cpu_info().get("flags"))
    folder = cache_directory() / "deepspeed" / hashlib.sha256(repr(target).encode()).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    search_path = os.pathsep.join([ninja.BIN_DIR, *os.get_exec_path()])
    with (
        FileLock(folder / "build.lock"),
        mock.patch.dict(os.environ, TORCH_EXTENSIONS_DIR=str(folder), PATH=search_path),
    ):
        # torch's own lock outlives a killed build, and the next one would wait for it for ever.
        for stale in folder.glob("*/lock"):
            with contextlib.suppress(OSError):
                stale.unlink()
        if not any(folder.glob("*/*.so")):
            log.info("Building DeepSpeed's CPU Adam, which takes a minute or two, once.")
        CPUAdamBuilder().load()


def _forget_step_count(optimizer: Any, *_: Any) -> None:
    """It keeps beta^step as a running product, which a resumed run would not get to the last bit."""
    nothing = [torch.zeros(1) for _ in range(4)]
    optimizer.ds_opt_adam.adam_update(optimizer.opt_id, 0, 0.0, 0.5, 0.5, 1.0, 0.0, False, *nothing)
