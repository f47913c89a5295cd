"""A machine with GPUs that `check` plans for from anywhere. It needs no GPU, and no DeepSpeed for a named strategy."""

import re
from dataclasses import dataclass, replace

import torch

from infctx.config.load import Config
from infctx.config.precision import LIGHTNING_NAMES, read_precision
from infctx.config.trainer import TrainerOptions
from infctx.training.hardware import Hardware, StrategyTraits

_ZERO_NAME = re.compile(r"deepspeed_stage_(1|[23](?:_offload)?)")


@dataclass(frozen=True)
class PlannedMachine:
    gpu_memory: float
    """The GB of each GPU."""
    gpus: int | None = None
    """The GPUs in each node. None leaves that to `trainer.devices`, where `auto` counts as 1."""

    def stand_in(self, config: Config) -> Config:
        """Return a config with as many CPU ranks, for which a trainer can be built here."""
        options = config.trainer
        gpus = self.gpus or _count(options.devices)
        options = replace(options, accelerator="cpu", devices=gpus, precision=32)
        if _ZERO_NAME.fullmatch(str(options.strategy)):
            options = replace(options, strategy="ddp", grad_accum_dtype="fp32")
        return replace(config, trainer=options)

    def hardware(self, options: TrainerOptions, stand_in: Hardware) -> Hardware:
        devices = tuple(torch.device("cuda", index) for index in range(len(stand_in.local_devices)))
        return Hardware(
            devices[0],
            devices,
            LIGHTNING_NAMES[read_precision(options.precision)],
            stand_in.topology,
            named_traits(options) or stand_in.strategy,
            planned_memory=1e9 * self.gpu_memory,
        )


def named_traits(options: TrainerOptions) -> StrategyTraits | None:
    """Return what the estimate needs to know of a sharded strategy that is given by name, with Lightning's defaults."""
    if options.strategy == "fsdp":
        return StrategyTraits("fsdp", is_sharded=True)
    if not (match := _ZERO_NAME.fullmatch(str(options.strategy))):
        return None
    stage, offloads = int(match[1][0]), match[1].endswith("offload")
    zero: dict[str, object] = {"stage": stage, "reduce_bucket_size": 2e8, "overlap_comm": stage > 1}
    if offloads:
        zero |= {key: {"device": "cpu"} for key in ["offload_optimizer", "offload_param"][: stage - 1]}
    sums = {"data_types": {"grad_accum_dtype": "fp32"}, "communication_data_type": "fp32"}
    config = {"zero_optimization": zero} | (sums if options.grad_accum_dtype == "fp32" else {})
    return StrategyTraits(match[0], True, stage, offloads, offloads, config)


def _count(devices: list[int] | int | str) -> int:
    """Count the GPUs in any of Lightning's spellings: 2, "2", [0, 3] or "0,3"."""
    if isinstance(devices, list) or "," in str(devices):
        return len(re.findall(r"\d+", str(devices)))
    return int(devices) if str(devices).isdigit() else 1
