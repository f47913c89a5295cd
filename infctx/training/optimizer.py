"""AdamW with RWKV-LM's parameter groups, and the learning-rate schedule."""

import logging
import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from infctx.errors import UserError
from infctx.model.rwkv import RWKV
from infctx.options.model import ModelOptions

log = logging.getLogger(__name__)

_WARMUP_START = 0.2
_ENDLESS_RUN_DECAY_EPOCHS = 10


@dataclass(frozen=True)
class Schedule:
    """Linear warm-up to `peak`, decay that reaches `final` at step `decay_end`, then constant."""

    peak: float
    final: float
    warmup_steps: int
    decay_end: float
    shape: str

    def rate(self, step: int) -> float:
        """The rate of the update that follows `step` finished ones."""
        if step < self.warmup_steps:
            return self.peak * (_WARMUP_START + (1 - _WARMUP_START) * step / self.warmup_steps)
        if step >= self.decay_end:
            return self.final
        progress = (step - self.warmup_steps) / (self.decay_end - self.warmup_steps)
        remaining = 1 - progress if self.shape == "linear" else (1 + math.cos(math.pi * progress)) / 2
        return self.final + (self.peak - self.final) * remaining

    def __str__(self) -> str:
        warmup = f" after {self.warmup_steps:,} warm-up steps" if self.warmup_steps else ""
        if self.final == self.peak:
            return f"{self.peak:g}{warmup}, constant"
        if self.decay_end <= self.warmup_steps:
            return f"{self.peak:g}{warmup}, which leave no time for a decay"
        change = "decay" if self.final < self.peak else "RISE"
        return f"{self.peak:g}{warmup}, {self.shape} {change} to {self.final:g} at step {math.ceil(self.decay_end):,}"


def require_rate(options: ModelOptions) -> None:
    if options.lr_init < 0:
        raise UserError(
            "model.lr_init is not set, and training needs it. "
            "Try 6e-4 for a small new model, or 1e-5 to fine-tune a large one."
        )


def make_schedule(options: ModelOptions, steps_per_epoch: int, total_steps: int | None) -> Schedule:
    require_rate(options)
    final = options.lr_init if options.lr_final < 0 else options.lr_final
    warmup_steps = max(0, options.warmup_steps)
    decay_end: float = _ENDLESS_RUN_DECAY_EPOCHS * steps_per_epoch if total_steps is None else total_steps
    if options.lr_period >= 0:
        decay_end = options.lr_period * (steps_per_epoch if options.lr_period_type == "epoch" else 1)
        if 0 < decay_end <= warmup_steps and final != options.lr_init:
            raise UserError(
                f"model.lr_period ends the decay at step {decay_end:g}, but model.warmup_steps is {warmup_steps}. "
                "Shorten the warm-up or lengthen the period."
            )
    if final > options.lr_init and options.lr_period != 0:
        log.warning(
            f"The learning rate will RISE, from model.lr_init {options.lr_init:g} to model.lr_final {final:g}. "
            "If you lowered lr_init, lower lr_final too."
        )
    if final == options.lr_init == 0:
        log.warning("model.lr_init is 0, so the model will not change.")
    if total_steps is not None and warmup_steps >= total_steps > 0:
        log.warning(f"The run ends after {total_steps:,} steps, within its {warmup_steps:,} model.warmup_steps.")
    return Schedule(
        final if options.lr_period == 0 else options.lr_init, final, warmup_steps, decay_end, options.lr_type
    )


def parameter_groups(model: RWKV) -> list[dict[str, Any]]:
    """The groups depend on the model alone, so that a checkpoint resumes under any options."""
    multipliers = model.lr_multipliers()
    groups: dict[tuple[float, bool], list[tuple[str, nn.Parameter]]] = defaultdict(list)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            is_large_matrix = name.endswith(".weight") and parameter.dim() == 2
            groups[multipliers.get(name, 1.0), is_large_matrix].append((name, parameter))
    return [
        {"params": parameters, "lr_multiplier": multiplier, "decays": decays}
        for (multiplier, decays), parameters in sorted(groups.items())
    ]


def make_optimizer(model: RWKV, fused: bool) -> torch.optim.AdamW:
    return torch.optim.AdamW(parameter_groups(model), fused=fused)


def configure_step(optimizer: torch.optim.Optimizer, options: ModelOptions, rate: float) -> None:
    """Set everything before each step, since a checkpoint brings back the settings that it was saved with."""
    for group in optimizer.param_groups:
        group["lr"] = rate * (group["lr_multiplier"] if options.layerwise_lr else 1.0)
        group["weight_decay"] = options.weight_decay if group["decays"] else 0.0
        group["betas"] = (options.beta1, options.beta2)
        group["eps"] = options.adam_eps
