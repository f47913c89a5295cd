"""The optimizer step on one device or under ddp, the vote that keeps ranks in lockstep, and the weights' lock."""

import contextlib
import math
import threading
from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

from infctx.bptt.segment import NextPass
from infctx.model.rwkv import RWKV
from infctx.model.sequence_parallel import SequenceGroup
from infctx.weights.lazy import LazyTensor

OptimizerState = dict[str, dict[str, Any]]
"""An optimizer's state by parameter name. Per-element tensors, such as Adam's moments, are `LazyTensor`."""

_MIN_LOSS_SCALE = 1.0


class Lockstep(IntEnum):
    """The passes in which ranks exchange tensors, and which all of them must therefore run together."""

    NONE = 0
    LAST_PASS = 1
    BACKWARD_PASSES = 2
    EVERY_PASS = 3


class StepAbandoned(Exception):
    """This rank abandons the step. From `BACKWARD_PASSES` on, all ranks do so at the same pass."""


def lockstep_vote(
    lockstep: Lockstep, device: torch.device, should_stop: Callable[[], bool], group: SequenceGroup | None = None
) -> Callable[[NextPass], NextPass]:
    """Return the function with which the ranks agree on their next pass, or abandon the step if told to stop."""

    def agree(wanted: NextPass) -> NextPass:
        stops = should_stop()
        if group and lockstep is not Lockstep.EVERY_PASS:  # Its ranks run every pass together, and so stop together.
            stops = bool(group.gather(torch.tensor([stops], device=device)).any())
        is_shared = lockstep is Lockstep.EVERY_PASS or (
            lockstep is Lockstep.BACKWARD_PASSES and (stops or not wanted.state_only)
        )
        if is_shared:
            votes = torch.tensor([*wanted, stops], device=device)
            dist.all_reduce(votes, dist.ReduceOp.MAX)
            state_only, passes_left, stops = votes.tolist()
            wanted = NextPass(bool(state_only) and lockstep is Lockstep.EVERY_PASS, passes_left)
        if stops:
            raise StepAbandoned
        return wanted

    return agree


class Clipping(NamedTuple):
    limit: float
    """0 turns clipping off."""
    algorithm: str


class OptimizerStep:
    """Runs a step's backward passes, clips the gradient and updates the weights. Sharded strategies subclass it."""

    lockstep = Lockstep.LAST_PASS

    def __init__(self, module: LightningModule, model: RWKV, clipping: Clipping) -> None:
        self.module, self.model, self.clipping = module, model, clipping
        self.network: nn.Module = model
        """The model as the strategy has wrapped it, to call for each segment."""
        self._norm = math.nan

    @property
    def trainer(self) -> Trainer:
        return self.module.trainer

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        return self.trainer.optimizers[0]

    @property
    def loss_scale(self) -> float:
        """The factor that `backward` multiplies the loss by, so that small gradients survive fp16."""
        return 1.0 if self._grad_scaler is None else self._grad_scaler.get_scale()

    @property
    def can_lower_loss_scale(self) -> bool:
        return self.loss_scale > _MIN_LOSS_SCALE

    def backward(self, loss: Tensor, is_last: bool) -> None:
        if isinstance(self.trainer.model, DistributedDataParallel):
            self.trainer.model.require_backward_grad_sync = is_last
        self.module.manual_backward(loss)

    def apply(self) -> float:
        """Take the step, unless the gradient is not finite. Return its norm before clipping."""
        self._step_through_lightning()
        self.optimizer.zero_grad()
        if self._grad_scaler is not None and self.loss_scale < _MIN_LOSS_SCALE:
            self._grad_scaler.update(_MIN_LOSS_SCALE)
        return self._norm

    @torch.no_grad()
    def before_step(self) -> None:
        """Clip the gradient. This runs within `apply`, once the gradient is averaged over the ranks and unscaled."""
        gradients, limit = self.own_gradients(), self.clipping.limit
        self._norm = self.norm_of(gradients).item()
        if not math.isfinite(self._norm):
            self.optimizer.zero_grad()  # An optimizer skips parameters without a gradient.
        elif limit and self.clipping.algorithm == "value":
            torch._foreach_clamp_min_(gradients, -limit)
            torch._foreach_clamp_max_(gradients, limit)
        elif limit and self._norm + 1e-6 > limit:
            torch._foreach_mul_(gradients, limit / (self._norm + 1e-6))

    def own_gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self.model.parameters() if parameter.grad is not None]

    def norm_of(self, gradients: list[Tensor]) -> Tensor:
        return torch.nn.utils.get_total_norm(gradients)

    def restore(self, saved: OptimizerState) -> None:
        """Load an optimizer's state, whichever strategy saved it. The settings stay those of this run.

        Everything is copied: a view of the mmap would keep the file on disk after the run has deleted it.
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

    def _step_through_lightning(self) -> None:
        """Step through Lightning's wrapper, which counts the step and calls the hooks."""
        optimizer = self.module.optimizers()
        assert not isinstance(optimizer, list)
        optimizer.step()

    @property
    def _grad_scaler(self) -> torch.amp.GradScaler | None:
        return getattr(self.trainer.precision_plugin, "scaler", None)


class WeightsLock:
    """Held while the weights change, and while the emergency thread saves them."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.is_changing = False
        """While this is true, an error leaves weights that must not be saved."""
        self._changed: torch.cuda.Event | None = None

    def begin_change(self) -> None:
        if not self.is_changing:
            self.lock.acquire()
            self.is_changing = True

    def end_change(self, device: torch.device) -> None:
        if device.type == "cuda":
            self._changed = torch.cuda.current_stream(device).record_event()
        if self.is_changing:
            self.is_changing = False
            self.lock.release()

    def reading(self, device: torch.device) -> contextlib.AbstractContextManager[object]:
        """Read on a new CUDA stream: the main thread's may be waiting for a collective, and block the copies."""
        if self._changed is None:
            return contextlib.nullcontext()
        torch.cuda.set_device(device)  # For the calling thread only.
        stream = torch.cuda.Stream(device)
        stream.wait_event(self._changed)
        return torch.cuda.stream(stream)
