"""The base class of the strategies that shard a model or its optimizer over the ranks."""

from abc import abstractmethod
from pathlib import Path
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn
from torch.optim import Optimizer

from infctx.files import discard, staging_path, writing
from infctx.training.checkpoint import storage
from infctx.training.checkpoint.listing import STEP_MARKER
from infctx.training.distributed.step import Clipping, OptimizerStep
from infctx.training.hardware import StrategyTraits
from infctx.training.lightning_compat import InfctxTrainer
from infctx.training.starting_model import StartingModel
from infctx.weights.lazy import Weights
from infctx.weights.sharded import FSDP_RUN, FSDP_SHARD
from infctx.weights.write import save_durably


class Shard(NamedTuple):
    """One rank's part of a checkpoint. Concatenating the flattened pieces in rank order gives the full tensors."""

    weights: dict[str, Tensor]
    state: dict[str, dict[str, Any]]
    shapes: dict[str, torch.Size]
    whole: dict[str, Tensor]
    """The tensors that are replicated on every rank."""


def _make_content(directory: Path, checkpoint: dict[str, Any]) -> Path:
    content = directory / storage.CONTENT
    content.mkdir(parents=True, exist_ok=True)
    (content / STEP_MARKER.format(checkpoint["global_step"])).touch()
    return content


class ShardedStrategy(DDPStrategy):
    """Launches its ranks as DDP does. It loads and shards the empty model one unit (such as a block) at a time."""

    traits: StrategyTraits
    stepper: OptimizerStep

    def attach(self, start: StartingModel, clipping: Clipping) -> None:
        """Give the strategy the run's model, before Lightning sets it up."""
        self.start, self.clipping = start, clipping

    @abstractmethod
    def shard(self, trainer: InfctxTrainer, weights: Weights) -> OptimizerStep:
        """Fill and shard the model, and set `optimizers` if the run trains."""

    def write_shards(self, checkpoint: dict[str, Any], directory: Path) -> None:
        """Write the tensors and `checkpoint` into `directory / storage.CONTENT`. Call it on all ranks."""
        self.write_own_shard(checkpoint, directory)

    @abstractmethod
    def own_shard(self) -> Shard:
        """Return this rank's part of a checkpoint. It uses no collective, and works in the middle of a pass."""

    def write_own_shard(self, checkpoint: dict[str, Any], directory: Path) -> None:
        """Write this rank's files of a checkpoint in FSDP's layout, without waiting for any other rank."""
        shard, content = self.own_shard(), _make_content(directory, checkpoint)
        save_durably({"weights": shard.weights, "state": shard.state}, content / FSDP_SHARD.format(self.global_rank))
        if self.is_global_zero:
            layout = {"ranks": self.world_size, "shapes": shard.shapes, "buffers": shard.whole}
            save_durably(checkpoint | layout, content / FSDP_RUN)

    @abstractmethod
    def gather(self, parameter: Tensor) -> Tensor:
        """Return the whole parameter, at the precision that it is trained in. Call it on all ranks."""

    def setup(self, trainer: Trainer) -> None:
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        trainer = InfctxTrainer.of(trainer)
        self.stepper = self.shard(trainer, self.start.take_weights(trainer.compute_dtype))

    def teardown(self) -> None:
        """Skip Lightning's move of the model and the optimizer to the CPU, which does not work on shards."""
        assert self.accelerator is not None
        self.accelerator.teardown()

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return {}

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return {}

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None) -> None:
        path = Path(self.broadcast(filepath))
        if "optimizer_states" not in checkpoint:
            super().save_checkpoint(checkpoint | {"state_dict": self._weights_on_first_rank()}, path)
            return
        staged = self.broadcast(staging_path(path))
        try:
            with writing(path):
                _make_content(staged, checkpoint)
                self.write_shards(checkpoint, staged)
            self.barrier()
            if self.is_global_zero:
                storage.publish(staged, path)
        except BaseException:
            discard(staged)
            raise

    @torch.no_grad()
    def _weights_on_first_rank(self) -> dict[str, Tensor]:
        weights = {}
        for name, tensor in self.saved_tensors().items():
            whole = self.gather(tensor) if isinstance(tensor, nn.Parameter) else tensor
            if self.is_global_zero:
                weights[f"model.{name}"] = whole.to("cpu", copy=True)
        return weights

    def saved_tensors(self) -> dict[str, Tensor]:
        """Return the parameters and buffers that belong in a checkpoint."""
        model = self.start.model
        tensors = dict(model.named_parameters()) | dict(model.named_buffers())
        return {name: tensors[name] for name in self.start.tuning.shapes}
