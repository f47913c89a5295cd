"""The base class of the strategies that shard a model or its optimizer over the ranks."""

from abc import abstractmethod
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn
from torch.optim import Optimizer

from infctx.files import discard, staging_path, writing
from infctx.training.checkpoint import storage
from infctx.training.distributed.step import Clipping, OptimizerState, OptimizerStep
from infctx.training.hardware import StrategyTraits
from infctx.training.lightning_compat import InfctxTrainer
from infctx.training.starting_model import StartingModel
from infctx.weights.lazy import Weights
from infctx.weights.sharded import FSDP_RUN, FSDP_SHARD
from infctx.weights.write import save_durably

Shard = tuple[dict[str, Tensor], OptimizerState]
"""One rank's pieces of the weights and of their optimizer state. Flattened and in rank order, they form the tensors."""


def _make_content(directory: Path, checkpoint: dict[str, Any]) -> Path:
    content = directory / storage.CONTENT
    content.mkdir(parents=True, exist_ok=True)
    (content / storage.STEP_MARKER.format(checkpoint["global_step"])).touch()
    return content


class ShardedStrategy(DDPStrategy):
    """Launches its ranks as DDP does. It loads and shards the empty model one unit (such as a block) at a time."""

    traits: StrategyTraits
    stepper: OptimizerStep
    saved_tensors: dict[str, Tensor]
    """The parameters and buffers of a checkpoint. During a pass, the model may hold gathered ones in their place."""

    def attach(self, start: StartingModel, clipping: Clipping) -> None:
        """Give the strategy the run's model, before Lightning sets it up."""
        self.start, self.clipping = start, clipping

    @abstractmethod
    def shard(self, trainer: InfctxTrainer, weights: Weights) -> OptimizerStep:
        """Fill and shard the model, and set `optimizers` if the run trains."""

    def write_shards(self, checkpoint: dict[str, Any], directory: Path) -> None:
        """Write the tensors and `checkpoint` into `directory / storage.CONTENT`. Call it on all ranks.

        A rank that fails waits for the others before it raises, since it then removes the directory.
        """
        try:
            self.write_own_shard(checkpoint, directory)
        finally:
            self.barrier()

    @abstractmethod
    def own_shard(self) -> Shard:
        """Return this rank's part of a checkpoint. It uses no collective, and works in the middle of a pass."""

    def write_own_shard(self, checkpoint: dict[str, Any], directory: Path) -> None:
        """Write this rank's files of a checkpoint in FSDP's layout, without waiting for any other rank."""
        (weights, state), content = self.own_shard(), _make_content(directory, checkpoint)
        save_durably({"weights": weights, "state": state}, content / FSDP_SHARD.format(self.global_rank))
        if self.is_global_zero:
            shapes = {name: torch.Size(self.start.tuning.shapes[name]) for name in weights}
            whole = {name: tensor.data for name, tensor in self.saved_tensors.items() if name not in weights}
            layout = {"ranks": self.world_size, "shapes": shapes, "buffers": whole}
            save_durably(checkpoint | layout, content / FSDP_RUN)

    @abstractmethod
    def gather(self, parameter: Tensor) -> Tensor:
        """Return the whole parameter, at the precision that it is trained in. Call it on all ranks."""

    def setup(self, trainer: Trainer) -> None:
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        trainer = InfctxTrainer.of(trainer)
        self.stepper = self.shard(trainer, self.start.take_weights(trainer.compute_dtype))
        tensors = dict(self.start.model.named_parameters()) | dict(self.start.model.named_buffers())
        self.saved_tensors = {name: tensors[name] for name in self.start.tuning.shapes}

    def teardown(self) -> None:
        """Skip Lightning's move of the model and the optimizer to the CPU, which does not work on shards."""
        assert self.accelerator is not None
        self.accelerator.teardown()

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return {}

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return {}

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: object = None) -> None:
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
        for name, tensor in self.saved_tensors.items():
            whole = self.gather(tensor) if isinstance(tensor, nn.Parameter) else tensor
            if self.is_global_zero:
                weights[f"model.{name}"] = whole.to("cpu", copy=True)
        return weights
