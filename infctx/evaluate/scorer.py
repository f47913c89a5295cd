"""Scores any number of examples of any length in constant memory, with a progress bar."""

import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from tqdm import tqdm

from infctx.bptt.examples import Example, make_example
from infctx.bptt.score import TokenScores
from infctx.bptt.segment import Runner
from infctx.config.precision import read_precision
from infctx.errors import UserError
from infctx.evaluate.hardware import Hardware
from infctx.evaluate.options import EvaluationConfig
from infctx.evaluate.workers import Request, Workers
from infctx.model.rwkv import RWKV
from infctx.ops.devices import choose_device, usable_precision
from infctx.ops.host_memory import reuse_memory
from infctx.tokenizer import Tokenizer
from infctx.weights.load import ModelFiles
from infctx.weights.metadata import ModelMetadata, tokenizer_for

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


def continuation_example(number: int, context: Sequence[ArrayLike], continuation: ArrayLike) -> Example | None:
    """Return an example that reads the parts of `context` and scores `continuation`, or None if that is empty."""
    parts = [np.asarray(part, np.int32) for part in (*context, continuation)]
    tokens = np.concatenate(parts)
    example = make_example(tokens, np.arange(len(tokens)) >= len(tokens) - len(parts[-1]))
    return example and replace(example, id=number)


@dataclass(frozen=True)
class Scorer:
    model: RWKV
    ctx_len: int
    microbatch_size: int
    autocast: torch.dtype | None = None
    workers: Workers | None = None
    """The further devices, over which each segment is split."""

    def score(self, examples: Iterable[Example], total: int, predict_among: int = 0) -> Iterator[Scores]:
        """Run `score` on the examples as they arrive. `total` is their summed length, for the progress bar."""
        width = self.ctx_len * (self.workers.ranks if self.workers else 1)
        with self.workers.started() if self.workers else nullcontext() as ranks, _Progress(total) as progress:
            runner = Runner(self.model, group=ranks)
            for group in _groups(examples, width, self.microbatch_size):
                request, unread = Request(group, width, self.microbatch_size, predict_among), sum(map(len, group))
                if self.workers:
                    self.workers.send(request)
                try:
                    for parts in request.score(runner, self.autocast):
                        yield self._joined(parts, group[0].id)
                        progress.add(read := min(unread, sum(part.segment.tokens.numel() for part in parts)))
                        unread -= read
                except torch.OutOfMemoryError as error:
                    raise UserError(
                        f"The device ran out of memory. Lower --microbatch_size ({self.microbatch_size}) or --ctx_len "
                        f"({self.ctx_len}), which leaves the result the same."
                    ) from error

    def totals(
        self, examples: Iterable[Example], count: int, total: int, predict_among: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return, for each id below `count`, the summed loss, and whether greedy decoding would write every target."""
        losses, misses = np.zeros((2, count))
        for scores in self.score(examples, total, predict_among):
            np.add.at(losses, scores.example_ids, scores.losses)
            np.add.at(misses, scores.example_ids, scores.predictions != scores.targets)
        return losses, misses == 0

    def _joined(self, parts: Sequence[TokenScores], first_unfinished: int) -> Scores:
        """Join the ranks' scores of one segment."""
        segments, losses, predictions = zip(*parts, strict=True)
        if not torch.cat(losses).isfinite().all():
            remedy = "Try --precision 32." if self.autocast else "Its weights may be damaged: try an earlier save."
            raise UserError(f"The model's output is infinite or not a number. {remedy}")
        return Scores(
            np.concatenate([segment.targets for segment in segments]),
            np.concatenate([segment.example_ids for segment in segments]),
            np.concatenate([segment.target_indices for segment in segments]),
            torch.cat(losses).double().numpy(),
            None if predictions[0] is None else np.concatenate(predictions),
            first_unfinished,
        )


@dataclass(frozen=True)
class Setup:
    """The model under evaluation and how it runs. The weights are loaded last, after everything else is checked."""

    files: ModelFiles
    metadata: ModelMetadata
    device: torch.device
    precision: str
    hardware: Hardware

    @classmethod
    def of(cls, model: str | Path | ModelFiles, config: EvaluationConfig, hardware: Hardware) -> "Setup":
        files, device = _with_configured_files(ModelFiles.of(model), config), choose_device(hardware.device)
        wanted = read_precision(hardware.precision) if hardware.precision else config.precision
        metadata = ModelMetadata.read(files.spec().vocab_size, files.state, files.adapter, files.path)
        return cls(files, metadata, device, usable_precision(wanted, device), hardware)

    def load_tokenizer(self, name: str | None, config: EvaluationConfig) -> Tokenizer:
        """Load the named tokenizer, else the config's, else the model's own."""
        name, settings = name or config.data.get("tokenizer"), config.data.get("autoTokenizer")
        return tokenizer_for(
            self.metadata, None if name == "binidx" else name, {"auto_tokenizer": settings} if settings else None
        )

    def load_scorer(self, task: str, total: int | None = None) -> Scorer:
        """Announce the task with its number of tokens, and load the weights."""
        devices = self.hardware.devices
        microbatch_size = self.hardware.microbatch_size or (1 if self.device.type == "cpu" else 8)
        workers = None if devices == 1 else Workers(self.files, self.precision, self.device, devices)
        where = f"{devices} x {self.device.type}" if workers else self.device
        amount = "" if total is None else f": {total:,} tokens to read"
        log.info(f"{task}{amount}, on {where} at precision {self.precision}.")
        model, autocast = self.files.load(self.precision, self.device)
        if self.device.type == "cpu":
            reuse_memory()
        return Scorer(model.requires_grad_(False), self.hardware.ctx_len, microbatch_size, autocast, workers)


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
