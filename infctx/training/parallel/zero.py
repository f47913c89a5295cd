"""`strategy: deepspeed_*`, on GPUs and CPUs. The engine wraps the network and is called once for each segment."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
from lightning.pytorch.plugins import Precision
from lightning.pytorch.strategies import DeepSpeedStrategy
from torch import Tensor
from torch.optim import Optimizer

from infctx.errors import UserError
from infctx.model.building import fill
from infctx.model.rwkv import RWKV
from infctx.training.checkpoint import storage
from infctx.training.hardware import PRODUCT_DTYPES
from infctx.training.parallel.pace import Lockstep
from infctx.training.parallel.sharded import Shard, ShardedStrategy
from infctx.training.parallel.zero_config import import_deepspeed, offloads_optimizer, zero_config
from infctx.training.updates import OptimizerState, Update
from infctx.weights.folders import ZERO_UNTRAINED
from infctx.weights.stored import Stored, Weights
from infctx.weights.write import save_durably

_SCALER_STATE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


class ZeroPrecision(Precision):
    """No autocast: the network's weights are 16-bit copies of the optimizer's, and the engine scales the loss."""

    engine: Any

    def __init__(self, precision: Any) -> None:
        super().__init__()
        self.precision = precision

    def backward(self, tensor: Tensor, *_: Any, **__: Any) -> None:
        self.engine.backward(tensor)

    def optimizer_step(self, optimizer: Any, model: Any, closure: Callable[[], Any], **_: Any) -> None:  # type: ignore[override]
        self._wrap_closure(model, optimizer, closure)
        self.engine.step()

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(scaler, name) for name in _SCALER_STATE} if (scaler := self._dynamic_scaler) else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._dynamic_scaler:
            vars(self._dynamic_scaler).update(state_dict)

    @property
    def _dynamic_scaler(self) -> Any:
        scaler = getattr(self.engine.optimizer, "loss_scaler", None)
        return scaler if getattr(scaler, "dynamic", False) else None


class ZeroStrategy(ShardedStrategy):
    engine: Any

    def __init__(
        self, stock: DeepSpeedStrategy, precision: str, clip_norm: float, fp32_accumulation: bool, **cluster: Any
    ) -> None:
        self.config = zero_config(stock, precision, clip_norm, fp32_accumulation)
        self._precision = ZeroPrecision(precision)
        super().__init__(precision_plugin=self._precision, **cluster)
        self.stage: int = self.config["zero_optimization"]["stage"]
        self.offloads = offloads_optimizer(self.config)
        self.wants_cpu_adam = self.offloads and self.config.get("zero_force_ds_cpu_optimizer", True)
        self.config["zero_force_ds_cpu_optimizer"] = False
        self.strategy_name = f"deepspeed_stage_{self.stage}{'_offload' * self.offloads}"

    def check_setup(self) -> None:
        """Before the data is built."""
        deepspeed, devices = import_deepspeed(), self.parallel_devices or []
        if (found := deepspeed.get_accelerator().device_name()) != self.root_device.type:
            raise UserError(
                f"trainer.accelerator gives {self.root_device.type}, but DeepSpeed has picked {found}. "
                f"Set DS_ACCELERATOR={self.root_device.type} in the environment."
            )
        if found != "cpu" and [device.index for device in devices] != list(range(len(devices))):
            raise UserError(
                f"DeepSpeed takes the first GPUs that it sees. Set trainer.devices to {len(devices)}, and "
                f"CUDA_VISIBLE_DEVICES={','.join(str(device.index) for device in devices)} in the environment."
            )
        try:
            deepspeed.runtime.zero.config.get_zero_config(self.config)
        except ValueError as error:
            raise UserError(f"In the DeepSpeed config: {' '.join(str(error).splitlines()[1:3]) or error}") from error

    def setup_distributed(self) -> None:
        super().setup_distributed()
        os.environ |= {"RANK": str(self.global_rank), "WORLD_SIZE": str(self.world_size)}
        os.environ["LOCAL_RANK"] = str(self.local_rank)
        deepspeed = import_deepspeed()
        deepspeed.init_distributed(self.process_group_backend, auto_mpi_discovery=False, verbose=False)
        # The copy of the world group that it would make has the backend's default timeout: 10 minutes under NCCL.
        deepspeed.utils.groups._WORLD_GROUP = dist.new_group(timeout=self._timeout)

    def shard(self, module: Any, model: RWKV, weights: Weights) -> None:
        deepspeed, dtype = import_deepspeed(), PRODUCT_DTYPES[self._precision.precision]
        for parameter in model.parameters():
            parameter.data = parameter.data.to(dtype)
        for name, unit in model.units():
            fill(unit, weights, name, self.root_device)
            if self.stage == 3:
                deepspeed.zero.Init(unit, config_dict_or_path=self.config, dtype=dtype)
        trains = module.trainer.state.fn == "fit"
        self.config["gradient_clipping"] = module.trainer.clip_value
        if trains:
            self.setup_optimizers(module.trainer)
        self.engine = self._precision.engine = deepspeed.initialize(
            model=model,
            optimizer=self.optimizers[0] if trains else None,
            config=self.config if trains or self.stage == 3 else self.config | {"zero_optimization": {"stage": 0}},
            dist_init_required=False,
        )[0]
        self.update = _ZeroUpdate(module, self.engine)
        if trains:
            self.engine.checkpoint_engine.save = lambda state_dict, path: save_durably(state_dict, path)
            self.update.take_master_weights(weights)

    def write_shards(self, checkpoint: dict[str, Any], folder: Path) -> None:
        run = {key: value for key, value in checkpoint.items() if key not in ("state_dict", "optimizer_states")}
        leaves_out_base, saved = self.update.module.tuning.leaves_out_base, self.saved_tensors()
        if leaves_out_base:
            untrained = (name for name, tensor in saved.items() if not tensor.requires_grad)
            run[ZERO_UNTRAINED] = {name: self.gather(saved[name]) for name in untrained}
        self.engine.save_checkpoint(
            str(folder), storage.CONTENT, run, save_latest=False, exclude_frozen_parameters=leaves_out_base
        )

    def own_shard(self) -> Shard:
        update, shapes = cast(_ZeroUpdate, self.update), self.update.module.tuning.shapes
        weights, states, whole = {}, {}, {}
        for name, _, vector, place in update.fragments(with_empty=True):
            weights[name] = vector.data[place]
            states[name] = {
                key: value[place] if isinstance(value, Tensor) and value.dim() else value
                for key, value in update.optimizer.state.get(vector, {}).items()
            }
        for name, tensor in self.saved_tensors().items():
            if name not in weights and hasattr(tensor, "ds_tensor"):  # Frozen, under stage 3.
                weights[name] = tensor.ds_tensor.data
            elif name not in weights:
                whole[name] = tensor.data
        return Shard(weights, states, {name: torch.Size(shapes[name]) for name in weights}, whole)

    def gather(self, parameter: Tensor) -> Tensor:
        deepspeed = import_deepspeed()
        if parameter.requires_grad:
            return deepspeed.utils.safe_get_full_fp32_param(parameter)
        with deepspeed.zero.GatheredParameters(parameter):
            return parameter.clone()


class _Fragment(NamedTuple):
    """The entries of a parameter from `start` on, which lie at `place` in one of this rank's flat fp32 vectors."""

    name: str
    start: int
    vector: Tensor
    place: slice

    def read(self, stored: Stored) -> Tensor:
        return stored.cut(self.start, [self.place.stop - self.place.start]).read().to(self.vector.device)


class _ZeroUpdate(Update):
    """The engine clips, and leaves out a step whose gradient is not finite."""

    def __init__(self, module: Any, engine: Any) -> None:
        super().__init__(module)
        self.network = self._engine = engine
        stage = engine.zero_optimization_stage()
        self.lockstep = {2: Lockstep.BACKWARD_PASSES, 3: Lockstep.EVERY_PASS}.get(stage, Lockstep.LAST_PASS)
        self._scaler = getattr(engine.optimizer, "loss_scaler", None)
        if self._scaler is not None:
            self._scaler.raise_error_at_min_scale = False

    @property
    def loss_scale(self) -> float:
        return 1.0 if self._scaler is None else self._scaler.cur_scale

    @property
    def can_lower_loss_scale(self) -> bool:
        return self.loss_scale > getattr(self._scaler, "min_scale", self.loss_scale)

    def backward(self, objective: Tensor, is_last: bool) -> None:
        self._engine.set_gradient_accumulation_boundary(is_last)
        self.module.manual_backward(objective)

    def before_step(self) -> None:
        pass

    def apply(self) -> float:
        self.module.optimizers().step()
        return float("nan") if self._engine.optimizer.overflow else float(self._engine.get_global_grad_norm())

    def take_master_weights(self, weights: Weights) -> None:
        """The engine made its fp32 copies from the network's, which are rounded."""
        for fragment in self.fragments():
            rounded, exact = fragment.vector.data[fragment.place], fragment.read(weights.stored[fragment.name])
            if not torch.equal(rounded, exact.to(self.trainer.product_dtype).float()):
                raise UserError(
                    f"DeepSpeed has not put {fragment.name} where infctx expects it, so this run could not be trusted. "
                    "Use the DeepSpeed version in requirements.txt, a plainer DeepSpeed config, or fsdp."
                )
            rounded.copy_(exact)

    def restore(self, saved: OptimizerState) -> None:
        optimizer: Optimizer = self.optimizer
        for fragment in self.fragments():
            state = optimizer.state[fragment.vector]
            for key, value in saved.get(fragment.name, {}).items():
                if isinstance(value, Stored):
                    if key not in state:
                        state[key] = torch.zeros_like(fragment.vector)
                    state[key][fragment.place] = fragment.read(value)
                elif key != "step":
                    state[key] = value
                elif isinstance(optimizer, import_deepspeed().ops.adam.DeepSpeedCPUAdam):
                    state[key] = int(value)
                else:
                    device = fragment.vector.device if optimizer.defaults.get("fused") else "cpu"
                    state[key] = torch.tensor(float(value), device=device)

    def fragments(self, with_empty: bool = False) -> Iterator[_Fragment]:
        zero, rank = self._engine.optimizer, self.trainer.global_rank
        # Not `get_parameter`: in the middle of a pass, stage 3 answers a lookup by name with a collective.
        parameters = dict(self.model.named_parameters())
        for group in self.optimizer.param_groups:
            for name in group["param_names"]:
                parameter: Any = parameters[name]
                if self.lockstep is Lockstep.EVERY_PASS:  # Stage 3: an equal share of each parameter.
                    index, offset, share = zero.grad_position[zero.get_param_id(parameter)]
                    vector, start = zero.fp32_partitioned_groups_flat[index], rank * share
                    count = min(share, parameter.ds_numel - start)
                else:  # The parameters are views of one long vector, of which this rank's mirrors a stretch.
                    (vector,) = group["params"]
                    position = parameter.storage_offset() - rank * len(vector)
                    offset, start = max(0, position), max(0, -position)
                    count = min(parameter.numel() - start, len(vector) - offset)
                if count > 0 or with_empty:
                    yield _Fragment(name, start, vector, slice(offset, offset + max(0, count)))
