"""Scores any number of examples of any length in constant memory, with a progress bar."""

import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypedDict

import numpy as np
import torch
from numpy.typing import ArrayLike
from tqdm import tqdm

from infctx.bptt.examples import Example, make_example
from infctx.bptt.score import TokenScores
from infctx.bptt.segment import Runner
from infctx.config.load import Config
from infctx.config.model import ModelOptions
from infctx.config.precision import read_precision
from infctx.errors import UserError
from infctx.evaluate.options import require_positive
from infctx.evaluate.workers import Request, Workers
from infctx.generate.api import load_frozen
from infctx.model.rwkv import RWKV
from infctx.ops.devices import choose_device, usable_precision
from infctx.tokenizer import Tokenizer
from infctx.weights.load import ModelFiles
from infctx.weights.metadata import ModelMetadata, tokenizer_for

log = logging.getLogger(__name__)

_SEGMENTS_PER_GROUP = 16
"""Examples are packed in groups that fill about this many segments."""
_SECONDS_BETWEEN_LOG_LINES = 30
_PROGRESS = "Reading {n_fmt}/{total_fmt} tokens |{bar}| {elapsed}, {remaining} left, {rate_noinv_fmt}"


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

    def score(
        self, examples: Iterable[Example], total: int, predict_among: int = 0
    ) -> Iterator[tuple[TokenScores, int]]:
        """Yield each segment's scores in host memory, and the lowest example id that can appear from there on.

        The examples are read as they are needed. `total` is their summed length, for the progress bar.
        """
        width = self.ctx_len * (self.workers.ranks if self.workers else 1)
        with self.workers.started() if self.workers else nullcontext() as ranks, _Progress(total) as progress:
            runner = Runner(self.model, group=ranks)
            for group in _groups(examples, width, self.microbatch_size):
                request, unread = Request(group, width, self.microbatch_size, predict_among), sum(map(len, group))
                if self.workers:
                    self.workers.send(request)
                try:
                    for scores in request.score(runner, self.autocast):
                        yield self._checked(scores), group[0].id
                        progress.add(read := min(unread, scores.segment.tokens.numel()))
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
        sums, is_greedy = np.zeros(count), np.ones(count, bool)
        for (segment, losses, predictions), _ in self.score(examples, total, predict_among):
            np.add.at(sums, segment.example_ids.numpy(), losses.numpy())
            if predictions is not None:
                is_greedy[segment.example_ids[predictions != segment.targets].numpy()] = False
        return sums, is_greedy

    def _checked(self, scores: TokenScores) -> TokenScores:
        if not scores.losses.isfinite().all():
            remedy = "Try --precision 32." if self.autocast else "Its weights may be damaged: try an earlier save."
            raise UserError(f"The model's output is infinite or not a number. {remedy}")
        return scores


class Hardware(TypedDict, total=False):
    """The arguments that all measurements share. `api.evaluate` describes them, and `Setup` has their defaults."""

    device: str
    devices: int
    precision: str | int | None
    ctx_len: int
    microbatch_size: int | None


class Setup:
    """The model under evaluation and how it runs. The weights are loaded last, after everything else is checked."""

    def __init__(
        self,
        model: str | Path | ModelFiles,
        config: Config,
        device: str = "auto",
        devices: int = 1,
        precision: str | int | None = None,
        ctx_len: int = 1024,
        microbatch_size: int | None = None,
    ) -> None:
        require_positive(ctx_len=ctx_len, microbatch_size=microbatch_size)
        self.files = files = _with_configured_files(ModelFiles.of(model), config.model)
        self.device = choose_device(device)
        # A config that has only data keys says nothing about the precision.
        if not precision and any(name.startswith(("model.", "trainer.")) for name in config.stated):
            precision = config.trainer.precision
        self.metadata = ModelMetadata.read(files.spec().vocab_size, files.state, files.adapter, files.path)
        self.precision = usable_precision(read_precision(precision) if precision else None, self.device)
        self.workers = None if devices == 1 else Workers(files, self.precision, self.device, devices)
        self._data, self._sizes = config.data, (ctx_len, microbatch_size or (1 if self.device.type == "cpu" else 8))

    def settings(self, **others: object) -> dict[str, object]:
        """Return the `settings` of a result."""
        files = {"adapter": self.files.adapter, "state": self.files.state}
        return {**files, "device": str(self.device), "precision": self.precision, **others}

    def load_tokenizer(self, name: str | None) -> Tokenizer:
        """Load the named tokenizer, else the config's, else the model's own."""
        name, settings = name or self._data.tokenizer, self._data.autoTokenizer
        return tokenizer_for(
            self.metadata, None if name == "binidx" else name, {"auto_tokenizer": settings} if settings else None
        )

    def load_scorer(self, task: str, total: int | None = None) -> Scorer:
        """Announce the task with its number of tokens, and load the weights."""
        where = f"{self.workers.ranks} x {self.device.type}" if self.workers else self.device
        amount = "" if total is None else f": {total:,} tokens to read"
        log.info(f"{task}{amount}, on {where} at precision {self.precision}.")
        model, autocast = load_frozen(self.files, self.precision, self.device)
        return Scorer(model, *self._sizes, autocast, self.workers)


def _with_configured_files(files: ModelFiles, options: ModelOptions) -> ModelFiles:
    """Add the config's adapter and state if the model is its `load_model`. A checkpoint of the run holds its own."""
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
        super().__init__(total=total, unit=" tok", unit_scale=True, bar_format=_PROGRESS, disable=None, leave=False)
        self._done = 0
        self._started = self._logged = time.monotonic()

    def add(self, tokens: int) -> None:
        self._done += tokens
        self.update(tokens)
        if self.disable and self._done and (now := time.monotonic()) - self._logged >= _SECONDS_BETWEEN_LOG_LINES:
            seconds_left, self._logged = (now - self._started) * (self.total - self._done) / self._done, now
            log.info(f"Read {self._done:,} of {self.total:,} tokens; {self.format_interval(seconds_left)} left.")
