"""Weight averaging, such as EMA, for the settings of Lightning's `WeightAveraging` callbacks.

Lightning's callback copies the whole module while it is still empty, and changes the weights in place to validate.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EMAWeightAveraging, WeightAveraging
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from infctx.errors import UserError, first_line
from infctx.training.lightning_compat import averaging_arguments

log = logging.getLogger(__name__)

# The checkpoint's entries have Lightning's names. `state_dict` holds the average, so every reader gets that.
_RAW_WEIGHTS = "current_model_state"
_AVERAGING_STATE = "averaging_state"
# The initial weights' fraction in the final EMA: above the first we warn, and the advised decay gives the second.
_MAX_INITIAL_FRACTION, _ADVISED_INITIAL_FRACTION = 0.25, 0.05


class WeightAverage(Callback):
    """Averages the trained parameters. Until its first update, the raw weights are validated and saved."""

    def __init__(self, settings: WeightAveraging) -> None:
        self._settings = settings
        self._device, self._arguments = averaging_arguments(settings)
        self.is_on_host = str(self._device) == "cpu"
        self._parameters: dict[str, nn.Parameter] = {}
        self._saved: tuple[dict[str, Tensor], Tensor] | None = None
        self._raw: dict[str, Tensor] = {}
        """The raw weights, while the model holds the average."""
        try:
            self._average = self._new_average([torch.zeros(1)])
        except (RuntimeError, AssertionError, TypeError) as error:  # torch asserts that a device is available.
            raise UserError(f"In the init_args of {type(settings).__name__}: {first_line(error)}") from error

    def resume_from(self, checkpoint: dict[str, Any]) -> None:
        if _AVERAGING_STATE in checkpoint:
            self._saved = checkpoint["state_dict"], checkpoint[_AVERAGING_STATE]["n_averaged"]

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._parameters = {name: value for name, value in pl_module.named_parameters() if value.requires_grad}
        self._average = self._new_average(list(self._parameters.values()))
        if self._saved:
            (weights, count), self._saved = self._saved, None
            self._average.n_averaged.copy_(count)
            for name, average in self._averages().items():
                average.copy_(weights[name])

    def warn_if_slow(self, total_steps: int | None) -> None:
        """Warn if an exponential average would still be close to its first weights when the run ends."""
        settings, combine = self._settings, self._average.avg_fn
        if not isinstance(settings, EMAWeightAveraging) or total_steps is None or settings.update_every_n_steps < 1:
            return
        assert combine is not None
        decay = float(combine(torch.ones(()).double(), torch.zeros(()).double(), 1))  # Only that function has it.
        updates = len(range(settings.update_starting_at_step or 0, total_steps, settings.update_every_n_steps))
        if updates == 0:
            log.warning(f"EMAWeightAveraging has no effect: it starts after the last step, {total_steps:,}.")
        elif updates > 1 and (fraction := decay ** (updates - 1)) > _MAX_INITIAL_FRACTION:
            advised = _ADVISED_INITIAL_FRACTION ** (1 / (updates - 1))
            log.warning(
                f"With the decay {decay:g} and {updates:,} updates, the first weights will still make up "
                f"{fraction:.0%} of the average, which is what gets exported. Try a decay of {advised:.6g}."
            )

    def update(self, step: int, finished_epoch: int | None) -> None:
        """Add the new weights to the average. This is part of the step, so no checkpoint can miss it."""
        weights = nn.ParameterList(self._parameters.values())
        if self._settings.should_update(step_idx=step):
            self._average.update_parameters(weights)
        if finished_epoch is not None and self._settings.should_update(epoch_idx=finished_epoch):
            self._average.update_parameters(weights)

    def save_into(self, checkpoint: dict[str, Any]) -> None:
        if not self._average.n_averaged:
            return
        if "optimizer_states" in checkpoint:  # Weights alone cannot be resumed.
            raw = self._raw or self._parameters
            checkpoint[_RAW_WEIGHTS] = {name: weight.detach() for name, weight in raw.items()}
            checkpoint[_AVERAGING_STATE] = {"n_averaged": self._average.n_averaged}
        checkpoint["state_dict"] |= self._averages()

    def _use_average(self, *_: object, **__: object) -> None:
        """Point the parameters at the average. No value is overwritten, so a save is right at any moment."""
        if self._raw or not self._average.n_averaged:
            return
        with torch.inference_mode(False):
            self._raw = {name: parameter.data for name, parameter in self._parameters.items()}
            for name, average in self._averages().items():
                self._parameters[name].data = average.to(self._raw[name].device)

    def _use_raw_weights(self, *_: object, **__: object) -> None:
        for name, raw in self._raw.items():
            self._parameters[name].data = raw
        self._raw = {}

    on_validation_start = on_train_end = _use_average
    on_validation_end = _use_raw_weights

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Give the model its averaged weights within the block, outside a validation."""
        self._use_average()
        try:
            yield
        finally:
            self._use_raw_weights()

    def _new_average(self, weights: list[Tensor]) -> AveragedModel:
        placed = nn.ParameterList(weight.detach().to(device=self._device) for weight in weights)
        return AveragedModel(placed, device=placed[0].device, **self._arguments)

    def _averages(self) -> dict[str, Tensor]:
        averages = (average.detach() for average in self._average.module.parameters())
        return dict(zip(self._parameters, averages, strict=True))


def raw_weights(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return the entry with the weights that training resumes from, whether or not it still averages them."""
    return {"state_dict": checkpoint.get(_RAW_WEIGHTS, {})}
