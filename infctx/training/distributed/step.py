"""From the backward passes of a step to new weights, on one device or under ddp. Sharded strategies vary it."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

from infctx.model.rwkv import RWKV
from infctx.training.distributed.lockstep import Lockstep
from infctx.weights.lazy import LazyTensor

OptimizerState = dict[str, dict[str, Any]]
"""By parameter name. Tensors with an entry for each of the parameter's are `LazyTensor`."""

_MIN_LOSS_SCALE = 1.0


class Update:
    lockstep = Lockstep.LAST_PASS

    def __init__(self, module: Any) -> None:
        self.module, self.trainer = module, module.trainer
        self.model: RWKV = module.model
        self.network: nn.Module = module.model
        """What to call for a segment."""

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        return self.trainer.optimizers[0]

    @property
    def loss_scale(self) -> float:
        """What `backward` multiplies its objective by, so that small gradients survive fp16."""
        return 1.0 if self._grad_scaler is None else self._grad_scaler.get_scale()

    @property
    def can_lower_loss_scale(self) -> bool:
        return self.loss_scale > _MIN_LOSS_SCALE

    def backward(self, objective: Tensor, is_last: bool) -> None:
        if isinstance(self.trainer.model, DistributedDataParallel):
            self.trainer.model.require_backward_grad_sync = is_last
        self.module.manual_backward(objective)

    def apply(self) -> float:
        """Take the step, unless the gradient is not finite. Returns its norm before clipping."""
        self.module.optimizers().step()
        self.optimizer.zero_grad()
        if self._grad_scaler is not None and self.loss_scale < _MIN_LOSS_SCALE:
            self._grad_scaler.update(_MIN_LOSS_SCALE)
        return self._norm

    @torch.no_grad()
    def before_step(self) -> None:
        """Within `apply`, once the gradient has been averaged over the ranks and its loss scale removed."""
        gradients, limit = self.own_gradients(), self.trainer.clip_value
        self._norm = self.norm_of(gradients).item()
        if not math.isfinite(self._norm):
            self.optimizer.zero_grad()  # An optimizer passes over parameters without a gradient.
        elif limit and self.trainer.clip_algorithm == "value":
            torch._foreach_clamp_min_(gradients, -limit)
            torch._foreach_clamp_max_(gradients, limit)
        elif limit and self._norm + 1e-6 > limit:
            torch._foreach_mul_(gradients, limit / (self._norm + 1e-6))

    def own_gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self.model.parameters() if parameter.grad is not None]

    def norm_of(self, gradients: list[Tensor]) -> Tensor:
        return torch.nn.utils.get_total_norm(gradients)

    def restore(self, saved: OptimizerState) -> None:
        """Take up an optimizer's state, whichever strategy saved it. The settings stay those of this run.

        Everything is copied: a view would keep the file's space taken after the run has replaced it.
        """
        groups = self.optimizer.param_groups
        named = [pair for group in groups for pair in zip(group["param_names"], group["params"], strict=True)]
        state = {
            index: {
                key: self.load_state(value, parameter)
                if isinstance(value, LazyTensor)
                else tree_map_only(Tensor, Tensor.clone, value)
                for key, value in saved[name].items()
            }
            for index, (name, parameter) in enumerate(named)
            if saved.get(name)
        }
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})

    def load_state(self, stored: LazyTensor, parameter: Tensor) -> Tensor:
        return stored.read().to(parameter.device, copy=True)

    @property
    def _grad_scaler(self) -> torch.amp.GradScaler | None:
        return getattr(self.trainer.precision_plugin, "scaler", None)
