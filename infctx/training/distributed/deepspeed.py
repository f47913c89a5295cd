"""`strategy: deepspeed_*`, on GPUs and CPUs. The engine wraps the model and is called once for each segment.

Everything that touches DeepSpeed's private names during training is in this file.
"""

import contextlib
import hashlib
import io
import logging
import os
import platform
from collections.abc import Callable, Iterator
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins import Precision
from lightning.pytorch.strategies import DeepSpeedStrategy
from torch import Tensor
from torch.optim import Optimizer

from infctx.errors import UserError, first_line
from infctx.files import cache_directory, locked
from infctx.model.building import fill
from infctx.model.rwkv import RWKV
from infctx.ops.host_memory import trim_heap
from infctx.training.checkpoint import storage
from infctx.training.distributed.deepspeed_config import zero_config, zero_traits
from infctx.training.distributed.sharded import Shard, ShardedStrategy
from infctx.training.distributed.step import Clipping, Lockstep, OptimizerState, OptimizerStep
from infctx.training.hardware import environment_variables
from infctx.training.lightning_compat import InfctxTrainer, run_closure, timeout_of
from infctx.weights.lazy import LazyTensor, Weights
from infctx.weights.sharded import ZERO_UNTRAINED
from infctx.weights.write import save_durably

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine

log = logging.getLogger(__name__)

_SCALER_STATE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


def require_deepspeed(on_cpu: bool) -> None:
    """Import DeepSpeed before Lightning does, or say how to install it."""
    if (spec := find_spec("deepspeed")) is None or spec.origin is None:  # A plain directory of that name has no origin.
        raise UserError(
            "trainer.strategy needs DeepSpeed, which is not installed. Run: "
            'pip install "deepspeed~=0.20.3"\nOr use ddp or fsdp, which train the same model without it.'
        )
    if on_cpu:  # DeepSpeed would take a GPU if there is one, and decides as it is imported.
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
    import_deepspeed()


def import_deepspeed() -> ModuleType:
    """Import DeepSpeed quietly, and without the operator that it would compile at the start of every run on a CPU."""
    with contextlib.redirect_stdout(io.StringIO()):
        import deepspeed

    # Only that operator is looked up here. Reading the table would fill it by running every builder's noisy probe.
    deepspeed.ops.__compatible_ops__ = {}
    deepspeed.utils.logging.logger.setLevel(logging.ERROR)
    return deepspeed


class ZeroPrecision(Precision):
    """Uses no autocast: the model has 16-bit copies of the fp32 master weights, and the engine scales the loss."""

    engine: "DeepSpeedEngine"

    def backward(self, tensor: Tensor, *_: object, **__: object) -> None:
        self.engine.backward(tensor)

    def optimizer_step(  # type: ignore[override]
        self, optimizer: Optimizer, model: LightningModule, closure: Callable[[], object], **_: object
    ) -> None:
        run_closure(self, model, optimizer, closure)
        self.engine.step()

    def state_dict(self) -> dict[str, float]:
        scaler = getattr(self.engine.optimizer, "loss_scaler", None)
        return {name: getattr(scaler, name) for name in _SCALER_STATE if getattr(scaler, "dynamic", False)}

    def load_state_dict(self, state_dict: dict[str, float]) -> None:
        if self.state_dict():  # Only a dynamic loss scale has any.
            vars(self.engine.optimizer.loss_scaler).update(state_dict)


class ZeroStrategy(ShardedStrategy):
    engine: "DeepSpeedEngine"

    def __init__(
        self, stock: DeepSpeedStrategy, precision: str, clip_norm: float, fp32_accumulation: bool, **cluster: Any
    ) -> None:
        self.config = zero_config(stock, precision, clip_norm, fp32_accumulation)
        self._precision = ZeroPrecision()
        self._precision.precision = precision  # type: ignore[assignment]
        super().__init__(precision_plugin=self._precision, **cluster)
        self.traits = zero_traits(self.config)
        self.config["zero_force_ds_cpu_optimizer"] = False

    def check_setup(self) -> None:
        """Check the devices and the config, before the data is built."""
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
        deepspeed.utils.groups._WORLD_GROUP = dist.new_group(timeout=timeout_of(self))

    def shard(self, trainer: InfctxTrainer, weights: Weights) -> OptimizerStep:
        deepspeed, model, dtype = import_deepspeed(), self.start.model, trainer.compute_dtype
        shards_weights = self.traits.zero_stage == 3
        for parameter in model.parameters():
            parameter.data = parameter.data.to(dtype)
        for name, unit in model.units():
            fill(unit, weights, name, self.root_device)
            if shards_weights:
                deepspeed.zero.Init(unit, config_dict_or_path=self.config, dtype=dtype)
                trim_heap()  # On a CPU, the whole units leave gaps between the shards.
        trains = trainer.state.fn == "fit"
        self.config["gradient_clipping"] = self.clipping.limit
        if trains:
            self.setup_optimizers(trainer)
        self.engine = self._precision.engine = deepspeed.initialize(
            model=model,
            optimizer=self.optimizers[0] if trains else None,
            config=self.config if trains or shards_weights else self.config | {"zero_optimization": {"stage": 0}},
            dist_init_required=False,
        )[0]
        stepper = _ZeroStep(trainer.lightning_module, model, self.clipping, self.engine)
        if trains:
            stepper.take_master_weights(weights, dtype)
        return stepper

    def write_shards(self, checkpoint: dict[str, Any], directory: Path) -> None:
        run = {key: value for key, value in checkpoint.items() if key not in ("state_dict", "optimizer_states")}
        leaves_out_base, saved = self.start.tuning.leaves_out_base, self.saved_tensors
        if leaves_out_base:
            untrained = (name for name, tensor in saved.items() if not tensor.requires_grad)
            run[ZERO_UNTRAINED] = {name: self.gather(saved[name]) for name in untrained}
        failures: list[Exception] = []

        def save(state_dict: dict[str, object], path: str) -> None:
            try:
                save_durably(state_dict, path)
            except Exception as error:
                failures.append(error)

        self.engine.checkpoint_engine.save = save
        self.engine.save_checkpoint(
            str(directory), storage.CONTENT, run, save_latest=False, exclude_frozen_parameters=leaves_out_base
        )
        if failures:  # The engine's save ends with a barrier.
            raise failures[0]

    def own_shard(self) -> Shard:
        stepper, weights, states = cast(_ZeroStep, self.stepper), {}, {}
        for name, _, vector, span in stepper.fragments(with_empty=True):
            weights[name] = vector.data[span]
            states[name] = {
                key: value[span] if isinstance(value, Tensor) and value.dim() else value
                for key, value in stepper.optimizer.state.get(vector, {}).items()
            }
        for name, tensor in self.saved_tensors.items():
            if name not in weights and hasattr(tensor, "ds_tensor"):  # Frozen, under stage 3.
                weights[name] = tensor.ds_tensor.data
        return weights, states

    def gather(self, parameter: Tensor) -> Tensor:
        deepspeed = import_deepspeed()
        if parameter.requires_grad:
            return deepspeed.utils.safe_get_full_fp32_param(parameter)
        with deepspeed.zero.GatheredParameters(parameter):
            return parameter.clone()


class _Fragment(NamedTuple):
    """A parameter's elements from `start` on, stored at `span` in one of this rank's flat fp32 vectors."""

    name: str
    start: int
    vector: Tensor
    span: slice

    def read(self, stored: LazyTensor) -> Tensor:
        return stored.cut(self.start, [self.span.stop - self.span.start]).read().to(self.vector.device)


class _ZeroStep(OptimizerStep):
    """Leaves gradient clipping, and skipping a step with a non-finite gradient, to DeepSpeed's engine."""

    def __init__(self, module: LightningModule, model: RWKV, clipping: Clipping, engine: "DeepSpeedEngine") -> None:
        super().__init__(module, model, clipping)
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

    def backward(self, loss: Tensor, is_last: bool) -> None:
        self._engine.set_gradient_accumulation_boundary(is_last)
        self.module.manual_backward(loss)

    def before_step(self) -> None:
        pass

    def apply(self) -> float:
        self._step_through_lightning()
        return float("nan") if self._engine.optimizer.overflow else float(self._engine.get_global_grad_norm())

    def take_master_weights(self, weights: Weights, compute_dtype: torch.dtype) -> None:
        """Put the exact weights into the fp32 master copies, which the engine made from the rounded ones."""
        for fragment in self.fragments():
            rounded, exact = fragment.vector.data[fragment.span], fragment.read(weights.stored[fragment.name])
            if not torch.equal(rounded, exact.to(compute_dtype).float()):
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
                if isinstance(value, LazyTensor):
                    if key not in state:
                        state[key] = torch.zeros_like(fragment.vector)
                    state[key][fragment.span] = fragment.read(value)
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
                if self.lockstep is Lockstep.EVERY_PASS:  # Stage 3: an equal shard of each parameter.
                    index, offset, shard_size = zero.grad_position[zero.get_param_id(parameter)]
                    vector, start = zero.fp32_partitioned_groups_flat[index], rank * shard_size
                    count = min(shard_size, parameter.ds_numel - start)
                else:  # The parameters are views of one flat buffer. This rank's vector is one partition of it.
                    (vector,) = group["params"]
                    position = parameter.storage_offset() - rank * len(vector)
                    offset, start = max(0, position), max(0, -position)
                    count = min(parameter.numel() - start, len(vector) - offset)
                if count > 0 or with_empty:
                    yield _Fragment(name, start, vector, slice(offset, offset + max(0, count)))


def cpu_adam(groups: list[dict[str, Any]]) -> torch.optim.Optimizer | None:
    """Return DeepSpeed's CPU Adam, which is compiled on first use, or None with a warning if it does not build."""
    try:
        _load_operator()
    except Exception as error:  # Compilers, ninja and DeepSpeed's own checks all fail in their own ways.
        log.warning(f"DeepSpeed's CPU Adam did not build ({first_line(error)}). torch's AdamW takes its place.")
        return None
    optimizer = import_deepspeed().ops.adam.DeepSpeedCPUAdam(groups)
    optimizer.register_step_pre_hook(_reset_beta_powers)
    return optimizer


def _load_operator() -> None:
    import ninja
    from cpuinfo import get_cpu_info
    from deepspeed.ops.op_builder import CPUAdamBuilder

    # It is compiled for this machine's CPU, and the nodes of a cluster may share the cache.
    target = (version("torch"), version("deepspeed"), platform.python_version(), get_cpu_info().get("flags"))
    directory = cache_directory() / "deepspeed" / hashlib.sha256(repr(target).encode()).hexdigest()[:16]
    directory.mkdir(parents=True, exist_ok=True)
    search_path = os.pathsep.join([ninja.BIN_DIR, *os.get_exec_path()])
    with locked(directory / "build.lock"), environment_variables(TORCH_EXTENSIONS_DIR=str(directory), PATH=search_path):
        # torch's own lock outlives a killed build, and the next one would wait for it forever.
        for stale in directory.glob("*/lock"):
            with contextlib.suppress(OSError):
                stale.unlink()
        if not any(directory.glob("*/*.so")):
            log.info("Building DeepSpeed's CPU Adam, which takes a minute or two, once.")
        CPUAdamBuilder().load()


def _reset_beta_powers(optimizer: Any, *_: object) -> None:
    """Make the kernel recompute beta^step. Its running product would differ in the last bit after resuming."""
    dummies = [torch.zeros(1) for _ in range(4)]
    optimizer.ds_opt_adam.adam_update(optimizer.opt_id, 0, 0.0, 0.5, 0.5, 1.0, 0.0, False, *dummies)
