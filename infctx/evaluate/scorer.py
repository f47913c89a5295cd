"""Scores any number of examples of any length in constant memory, with a progress bar."""

import logging
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from tqdm import tqdm

from infctx.bptt.examples import Example
from infctx.bptt.plan import lay_out
from infctx.bptt.score import TokenScores, score
from infctx.bptt.segment import Runner
from infctx.config.precision import read_precision
from infctx.errors import UserError
from infctx.evaluate.options import EvaluationConfig
from infctx.model.rwkv import RWKV
from infctx.ops.devices import choose_device, usable_precision
from infctx.ops.host_memory import reuse_memory
from infctx.weights.load import ModelFiles
from infctx.weights.metadata import ModelMetadata

log = logging.getLogger(__name__)

_SEGMENTS_PER_GROUP = 16
"""Examples are packed in groups that fill about this many segments."""
_SECONDS_BETWEEN_LOG_LINES = 30
_PROGRESS = "{desc} {n_fmt}/{total_fmt} tokens |{bar}| {elapsed}, {remaining} left, {rate_noinv_fmt}"


class Scores(NamedTuple):
    """One segment's scores, in host memory. Each array has an entry for each scored token."""

    targets: np.ndarray
    example_ids: np.ndarray
    target_indices: np.ndarray
    losses: np.ndarray
    predictions: np.ndarray | None
    first_unfinished: int
    """If the examples came in the order of their ids, no lower id appears here or in a later segment."""


@dataclass(frozen=True)
class Scorer:
    model: RWKV
    ctx_len: int
    microbatch_size: int
    autocast: torch.dtype | None = None

    def score(self, examples: Iterable[Example], total: int, predict_among: int = 0) -> Iterator[Scores]:
        """Run `score` on the examples as they arrive. `total` is their summed length, for the progress bar."""
        runner = Runner(self.model)
        with _Progress(total) as progress:
            for group in _groups(examples, self.ctx_len, self.microbatch_size):
                segments, length = lay_out(group, self.ctx_len, self.microbatch_size), sum(map(len, group))
                results = score(runner, segments, predict_among)
                for index in range(len(segments)):
                    yield self._next_scores(results, runner.device, group[0].id)
                    progress.add(length * (index + 1) // len(segments) - length * index // len(segments))

    def _next_scores(self, results: Iterator[TokenScores], device: torch.device, first_unfinished: int) -> Scores:
        try:
            with torch.autocast(device.type, self.autocast, enabled=self.autocast is not None):
                segment, losses, predictions = next(results)
        except torch.OutOfMemoryError as error:
            raise UserError(
                f"The device ran out of memory. Lower --microbatch_size ({self.microbatch_size}) or --ctx_len "
                f"({self.ctx_len}), which leaves the result the same."
            ) from error
        if not losses.isfinite().all():
            remedy = "Try --precision 32." if self.autocast else "Its weights may be damaged: try an earlier save."
            raise UserError(f"The model's output is infinite or not a number. {remedy}")
        return Scores(
            segment.targets.numpy(),
            segment.example_ids.numpy(),
            segment.target_indices.numpy(),
            losses.cpu().double().numpy(),
            None if predictions is None else predictions.cpu().numpy(),
            first_unfinished,
        )


@dataclass(frozen=True)
class Setup:
    """The model under evaluation and how it runs. The weights are loaded last, after everything else is checked."""

    files: ModelFiles
    metadata: ModelMetadata
    device: torch.device
    precision: str

    @classmethod
    def of(
        cls, model: str | Path | ModelFiles, config: EvaluationConfig, device: str, precision: str | int | None
    ) -> "Setup":
        files, chosen = _with_configured_files(ModelFiles.of(model), config), choose_device(device)
        precision = usable_precision(read_precision(precision) if precision else config.precision, chosen)
        metadata = ModelMetadata.read(files.spec().vocab_size, files.state, files.adapter, files.path)
        return cls(files, metadata, chosen, precision)

    def load_scorer(self, task: str, total: int, ctx_len: int, microbatch_size: int | None) -> Scorer:
        if microbatch_size is None:
            microbatch_size = 1 if self.device.type == "cpu" else 8
        if min(ctx_len, microbatch_size) < 1:
            raise UserError(f"ctx_len ({ctx_len}) and microbatch_size ({microbatch_size}) must be at least 1.")
        log.info(f"{task}: {total:,} tokens to read, on {self.device} at precision {self.precision}.")
        model, autocast = self.files.load(self.precision, self.device)
        if self.device.type == "cpu":
            reuse_memory()
        return Scorer(model.requires_grad_(False), ctx_len, microbatch_size, autocast)


def _with_configured_files(files: ModelFiles, config: EvaluationConfig) -> ModelFiles:
    """Add the config's adapter and state if the model is its `load_model`. A checkpoint of the run holds its own."""
    options = config.model
    if options.quantization:
        log.warning(
            f"model.quantization is not applied: {str(files.path)!r} is measured as it is, so `infctx validate` "
            "gives a slightly different loss."
        )
    if Path(str(options.load_model)).expanduser().resolve() != Path(files.path).expanduser().resolve():
        return files
    for name in ("adapter", "state"):
        if (path := getattr(options, f"load_{name}")) and not getattr(files, name):
            log.info(f"Applying the config's model.load_{name}, {path!r}.")
            files = replace(files, **{name: path})
    return files


def _groups(examples: Iterable[Example], ctx_len: int, batch_rows: int) -> Iterator[list[Example]]:
    """Yield groups that are large enough to pack well and to fill every batch row."""
    group: list[Example] = []
    tokens = 0
    for example in examples:
        group.append(example)
        tokens += len(example)
        if tokens >= _SEGMENTS_PER_GROUP * ctx_len * batch_rows and len(group) % batch_rows == 0:
            yield group
            group, tokens = [], 0
    if group:
        yield group


class _Progress(tqdm):
    """A progress bar at a terminal, and an occasional log line elsewhere."""

    def __init__(self, total: int) -> None:
        super().__init__(
            desc="Reading", total=total, unit=" tok", unit_scale=True, bar_format=_PROGRESS, disable=None, leave=False
        )
        self._done = 0
        self._started = self._logged = time.monotonic()

    def add(self, tokens: int) -> None:
        self._done += tokens
        self.update(tokens)
        if self.disable and self._done and (now := time.monotonic()) - self._logged >= _SECONDS_BETWEEN_LOG_LINES:
            seconds_left, self._logged = (now - self._started) * (self.total - self._done) / self._done, now
            log.info(f"Read {self._done:,} of {self.total:,} tokens; {self.format_interval(seconds_left)} left.")
