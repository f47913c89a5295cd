"""`strategy: fsdp`, on torch's `fully_shard`. The shards are fp32, and matrices are gathered in the matmuls' dtype."""

import math
from functools import partial

import torch
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from infctx.model.building import fill_quantized, matrices
from infctx.model.rwkv import RWKV
from infctx.training.distributed.sharded import Shard, ShardedStrategy
from infctx.training.distributed.step import Lockstep, OptimizerStep
from infctx.training.hardware import StrategyTraits
from infctx.training.lightning_compat import InfctxTrainer
from infctx.weights.lazy import LazyTensor, Weights


class FsdpStrategy(ShardedStrategy):
    traits = StrategyTraits("fsdp", is_sharded=True)

    def shard(self, trainer: InfctxTrainer, weights: Weights) -> OptimizerStep:
        model = self.start.model
        if self.precision_plugin.precision == "64-true":
            model.double()
        mesh = init_device_mesh(self.root_device.type, (self.world_size,))
        for _, unit in model.units():
            # The head's backward pass follows its forward pass at once.
            fully_shard(unit, mesh=mesh, reshard_after_forward=unit is not model.head)
        fully_shard(model, mesh=mesh)
        model.to_empty(device=self.root_device)
        for name, tensor in model.state_dict().items():
            _load_local_shard(weights.stored[name], tensor)
        fill_quantized(model, weights, "", self.root_device)
        if trainer.compute_dtype.itemsize == 2:
            _gather_matrices_in(model, trainer.compute_dtype)
        if trainer.state.fn == "fit":
            self.setup_optimizers(trainer)
        return _FsdpStep(trainer.lightning_module, model, self.clipping)

    def own_shard(self) -> Shard:
        weights, states, optimizer_state = {}, {}, self.optimizers[0].state
        for name, tensor in self.saved_tensors.items():
            if isinstance(tensor, DTensor):
                weights[name] = tensor.to_local().detach()
            if tensor.requires_grad:  # Even an empty state records that the tensor was trained.
                states[name] = {key: _local_shard(value) for key, value in optimizer_state.get(tensor, {}).items()}
        return weights, states

    def gather(self, parameter: Tensor) -> Tensor:
        return parameter.full_tensor() if isinstance(parameter, DTensor) else parameter


class _FsdpStep(OptimizerStep):
    lockstep = Lockstep.EVERY_PASS

    def own_gradients(self) -> list[Tensor]:
        groups = self.optimizer.param_groups
        return [_local_shard(parameter.grad) for group in groups for parameter in group["params"]]

    def norm_of(self, gradients: list[Tensor]) -> Tensor:
        return self.trainer.strategy.reduce(super().norm_of(gradients).square(), reduce_op="sum").sqrt()

    def load_state(self, stored: LazyTensor, parameter: Tensor) -> Tensor:
        tensor = torch.empty_like(parameter)
        _load_local_shard(stored, tensor)
        return tensor


def _gather_matrices_in(model: RWKV, dtype: torch.dtype) -> None:
    """Round each matrix before it is all-gathered, as its matmul would afterward. The rest stays fp32.

    `fully_shard` takes one policy for a whole unit, which would also round the decays and the gradients. But it
    applies that policy to each parameter separately, and gathers parameters of mixed dtypes in one collective.
    """
    policy, chosen = MixedPrecisionPolicy(param_dtype=dtype), {id(matrix) for matrix in matrices(model).values()}
    for _, unit in model.units():
        assert isinstance(unit, FSDPModule)
        group = unit._get_fsdp_state()._fsdp_param_group
        for parameter in group.fsdp_params if group else ():
            owner = parameter._module_info
            if id(getattr(owner.module, owner.param_name)) in chosen:
                with_our_policy = partial(lambda init, _: init(policy), parameter.init_dtype_attrs)
                parameter.init_dtype_attrs = with_our_policy  # type: ignore[method-assign]
        # The gathered parameters are made once and then refilled, so they keep this setting.
        unit.unshard()
        for gathered in unit.parameters():
            if gathered.requires_grad:
                gathered.grad_dtype = torch.float32
        unit.reshard()


def _local_shard(value: Tensor) -> Tensor:
    return value.to_local() if isinstance(value, DTensor) else value


@torch.no_grad()
def _load_local_shard(stored: LazyTensor, tensor: Tensor) -> None:
    start, rows = 0, _local_shard(tensor)
    if isinstance(tensor, DTensor):
        mesh = tensor.device_mesh
        start = mesh.get_local_rank() * math.ceil(len(tensor) / mesh.size()) * math.prod(tensor.shape[1:])
    rows.copy_(stored.cut(start, rows.shape).read())
