"""What the strategies that spread a model or its optimizer over the ranks have in common."""

from abc import abstractmethod
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn
from torch.optim import Optimizer

from infctx.model.rwkv import RWKV
from infctx.training.checkpoint import storage
from infctx.training.updates import Update
from infctx.weights.stored import Weights
from infctx.weights.write import staging_path, writing


class ShardedStrategy(DDPStrategy):
    """Starts and connects its ranks as ddp does. It gets the model empty, and fills and shards it unit by unit."""

    update: Update

    @abstractmethod
    def shard(self, module: Any, model: RWKV, weights: Weights) -> None:
        """Set `update`, and `optimizers` if the run trains."""

    @abstractmethod
    def write_shards(self, checkpoint: dict[str, Any], folder: Path) -> None:
        """On all ranks: write the tensors and `checkpoint` into `folder / storage.CONTENT`."""

    @abstractmethod
    def gather(self, parameter: Tensor) -> Tensor:
        """On all ranks: the whole parameter, at the precision that it is trained in."""

    def setup(self, trainer: Any) -> None:
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        module = trainer.lightning_module
        self.shard(module, module.model, module.take_weights())

    def teardown(self) -> None:
        """Lightning would move the model and the optimizer to the CPU, which their shards cannot follow."""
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
                (staged / storage.CONTENT).mkdir(parents=True, exist_ok=True)
                self.write_shards(checkpoint, staged)
            self.barrier()
            if self.is_global_zero:
                storage.publish(staged, path)
        except BaseException:
            storage.discard(staged)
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
        """The parameters and buffers that belong in a checkpoint."""
        model = self.update.model
        tensors = dict(model.named_parameters()) | dict(model.named_buffers())
        return {name: tensors[name] for name in self.update.module.tuning.shapes}
