"""Check that all ranks have the same run and kernels, since each reads its own files and compiles its own kernels."""

import logging
from dataclasses import asdict

import torch
from lightning.pytorch.strategies import Strategy

from infctx.errors import UserError
from infctx.model.rwkv import RWKV
from infctx.ops.backends import Backend
from infctx.training.run import Run, RunRecord

log = logging.getLogger(__name__)

# These may differ between nodes without changing the result.
_PER_NODE_OPTIONS = (
    "load_model",
    "wkv_backend",
    "fused_kernels",
    "boundary_memory_gb",
    "substep_cuda_cache_clear",
    "substep_logging",
)


def common_backend(model: RWKV, device: torch.device, dtype: torch.dtype) -> Backend:
    """Return the kernels that every rank can use. A faster rank would only wait, and round differently."""
    while True:
        backend = model.backend_on(device, dtype)
        if not torch.distributed.is_initialized():
            return backend
        by_rank: list[dict[str, str]] = [{}] * torch.distributed.get_world_size()
        torch.distributed.all_gather_object(by_rank, dict(backend.passed_over))
        if not (new := {name for unusable in by_rank for name in unusable} - model.excluded_kernels):
            return backend
        for rank, unusable in enumerate(by_rank):
            # Only rank 0's warnings are shown, and it has already warned of the kernels that it cannot use.
            for name in sorted(new & unusable.keys() - by_rank[0].keys()):
                log.warning(f"Rank {rank} cannot use the kernel {name!r}, so no rank does: {unusable[name]}.")
        model.excluded_kernels |= new  # The next iteration checks their fallbacks on every rank.


def require_same_run(run: Run, record: RunRecord, strategy: Strategy) -> None:
    """Stop if a node has another config, model, dataset or checkpoint. Training would otherwise not notice."""
    own = {
        "the step to resume from": run.resumed.step if run.resumed else None,
        "the starting model's fingerprint": record.base_fingerprint,
        "the number of training rows": record.train_rows,
        "the data's fingerprint": record.data_fingerprint,
        "the samples per step": record.samples_per_step,
        "trainer.target_batch_tokens": record.tokens_per_step,
        "the number of steps": run.total_steps,
        "trainer.gradient_clip_val": run.clipping.limit,
        "trainer.sequence_parallel": run.config.trainer.sequence_parallel,
        "trainer.microbatch_size": (run.config.trainer.microbatch_size, run.config.trainer.val_microbatch_size),
        "trainer.precision": run.hardware.precision,
        "data.dataloader_shuffle_training": run.shuffles,
        **{f"model.{key}": value for key, value in asdict(run.config.model).items() if key not in _PER_NODE_OPTIONS},
    }
    for what, first in strategy.broadcast(own).items():
        if own[what] != first:
            raise UserError(
                f"The ranks disagree on {what}: it is {first} on rank 0 and {own[what]} on rank "
                f"{torch.distributed.get_rank()}. Every node needs the same config, model, data and checkpoint."
            )
    strategy.barrier()
