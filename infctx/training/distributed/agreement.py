"""Each rank reads its own files and builds its own kernels. Before they train as one, they compare notes."""

import logging
from dataclasses import asdict
from typing import Any

import torch

from infctx.errors import UserError
from infctx.model.rwkv import RWKV
from infctx.ops.backends import Backend

log = logging.getLogger(__name__)

# These may differ between nodes without changing the result.
_OWN_OPTIONS = (
    "load_model",
    "wkv_backend",
    "fused_kernels",
    "boundary_memory_gb",
    "substep_cuda_cache_clear",
    "substep_logging",
)


def common_backend(model: RWKV, device: torch.device, dtype: torch.dtype) -> Backend:
    """The kernels that every rank can use. A faster rank would only wait for the others, and round differently."""
    while True:
        backend = model.backend_on(device, dtype)
        if not torch.distributed.is_initialized():  # One device, or `check`, which has one process.
            return backend
        by_rank: list[dict[str, str]] = [{}] * torch.distributed.get_world_size()
        torch.distributed.all_gather_object(by_rank, dict(backend.passed_over))
        if not (new := {name for unusable in by_rank for name in unusable} - model.excluded_kernels):
            return backend
        for rank, unusable in enumerate(by_rank):
            # Only the first rank's warnings are shown, and it has given its own reasons.
            for name in sorted(new & unusable.keys() - by_rank[0].keys()):
                log.warning(f"Rank {rank} cannot use the kernel {name!r}, so no rank does: {unusable[name]}.")
        model.excluded_kernels |= new  # The next in line is then checked on every rank.


def require_same_run(module: Any) -> None:
    """A node with other data, or without the checkpoint, would otherwise train on without a word."""
    trainer, record = module.trainer, module.record
    own = {
        "the step to resume from": module.resumed_step,
        "the starting model's fingerprint": record.base_fingerprint,
        "the number of training rows": record.train_rows,
        "the data's fingerprint": record.data_fingerprint,
        "the samples per step": record.samples_per_step,
        "the number of steps": getattr(module, "total_steps", None),
        "trainer.gradient_clip_val": trainer.clip_value,
        "trainer.precision": trainer.precision,
        "data.dataloader_shuffle_training": trainer.datamodule.shuffles,
        **{f"model.{key}": value for key, value in asdict(module.options).items() if key not in _OWN_OPTIONS},
    }
    for what, first in trainer.strategy.broadcast(own).items():
        if own[what] != first:
            raise UserError(
                f"The ranks disagree on {what}: it is {first} on rank 0 and {own[what]} on rank {module.global_rank}. "
                "Every node needs the same config, model, data and checkpoint."
            )
    trainer.strategy.barrier()
