"""Each rank reads its own files and builds its own kernels. Before they train as one, they compare notes."""

import logging
from dataclasses import asdict
from typing import Any

from infctx.errors import UserError

log = logging.getLogger(__name__)

# These may differ between nodes without changing the result.
_OWN_OPTIONS = ("load_model", "wkv_backend", "boundary_memory_gb", "substep_cuda_cache_clear", "substep_logging")


def announce_own_fallback(module: Any) -> None:
    """Only the first rank's notices are shown."""
    trainer = module.trainer
    if (first := trainer.strategy.broadcast(module.backend)) != module.backend:
        try:
            module.model.backend_on(trainer.strategy.root_device, trainer.product_dtype, first)
        except UserError as reason:
            log.error(
                f"RANK {module.global_rank} FALLS BACK to {module.backend!r}, and all ranks wait for it. {reason}"
            )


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
