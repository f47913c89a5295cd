"""`Run`: what is decided before Lightning starts, and `RunRecord`: what its checkpoints keep of that."""

import math
import random
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from infctx.bptt.plan import Topology
from infctx.config.data import DataOptions
from infctx.config.load import Config
from infctx.config.model import DEFAULT_CTX_LEN
from infctx.config.trainer import TrainerOptions
from infctx.data.metadata import TokenizerMetadata, metadata_of_prepared, metadata_of_stream
from infctx.data.sampler import TokenBatches, epoch_steps
from infctx.data.store.dataset import Split
from infctx.data.store.fingerprint import ResumedRun
from infctx.data.store.prepared import PreparedData
from infctx.data.streaming import StreamedData
from infctx.model.rwkv import RWKV
from infctx.model.spec import ModelSpec
from infctx.training.callbacks.averaging import WeightAverage
from infctx.training.distributed.step import Clipping
from infctx.training.hardware import Hardware
from infctx.training.optimizer import Defaults
from infctx.training.schedule import SavedSchedules, Schedules
from infctx.training.starting_model import StartingModel
from infctx.weights.data_tokenizer import DataTokenizer
from infctx.weights.read import CHECKPOINT_KEY, CHECKPOINT_VERSION

_VALIDATION_SAMPLES = 32
_COUNTERS = ("samples", "tokens", "rows_without_target", "skipped_steps", "nonfinite_in_a_row", "cut_tokens")


@dataclass
class RunRecord:
    """A run's identity and counters. The seed and the step count determine the row order and all randomness."""

    seed: int
    samples_per_step: int
    train_rows: int | None
    """None for a stream, whose position is `samples`."""
    data_fingerprint: str | None
    base_model: str
    base_fingerprint: str
    samples: int = 0
    tokens: int = 0
    rows_without_target: int = 0
    skipped_steps: int = 0
    nonfinite_in_a_row: int = 0
    cut_tokens: int = 0
    tuning: dict[str, Any] | None = None
    """Set if the checkpoint holds only what an adapter or state tuning adds to `base_model`."""
    optimizer: str = "AdamW"
    other_inputs: list[str] = field(default_factory=list)
    """The adapter and the state that the run began with, which an export must not replace."""
    schedules: SavedSchedules | None = None
    defaults: dict[str, float] | None = None
    """The optimizer's `Defaults` that the run began with."""
    usage: dict[str, Any] | None = None
    """The tokenizer and the template, as `TokenizerMetadata.to_json` gives them."""
    validation_loss: float | None = None
    """The latest validation loss. If it is not finite, the run has failed."""
    # Checkpoint format 1 lacks the fields from here on.
    start_fingerprint: str | None = None
    """The fingerprint of `other_inputs`, or empty if there are none."""
    shuffles: bool | None = None
    requested_batch: int | None = None
    """The batch size that the config's keys came to on one device."""
    sizes: tuple[int, int, bool] | None = None
    """The microbatch_size, ctx_len and grad_cp in use."""
    sizing_conditions: str | None = None
    """The hardware and the settings that `sizes` were chosen for."""
    tokens_per_step: int | None = None
    """Set if steps are counted in tokens. `samples_per_step` is then 0."""
    objective: str = "cross_entropy"

    def has_batch_of(self, requested: int, target: int, ranks: int) -> bool:
        """Return whether a config asks for this run's batch. In format 1, a target below the ranks was rounded up."""
        is_rounded_up = self.requested_batch is None and 0 < target < ranks == self.samples_per_step
        return requested == self.requested_batch or target == self.samples_per_step or is_rounded_up

    def save_into(self, checkpoint: dict[str, Any], model: RWKV) -> None:
        # The global generators are saved for users' callbacks. Training depends on the seed and the step alone.
        kind, keys, *rest = np.random.get_state()
        numpy_state = (kind, keys.tolist(), *rest)  # type: ignore[attr-defined]
        checkpoint[CHECKPOINT_KEY] = {
            "format_version": CHECKPOINT_VERSION,
            "model": asdict(model.spec),
            "random_state": {"python": random.getstate(), "numpy": numpy_state, "torch": torch.get_rng_state()},
            **asdict(self),
        }

    def resume_from(self, saved: "RunRecord") -> None:
        kept = ["seed", *_COUNTERS, "validation_loss"]
        if not self.tuning:  # Otherwise the checkpoint needs the base model's current path, which may be new.
            kept += ["base_model", "base_fingerprint"]
        if not self.start_fingerprint:
            kept.append("start_fingerprint")
        for name in kept:
            setattr(self, name, getattr(saved, name))


def restore_random_state(checkpoint: dict[str, Any]) -> None:
    state = checkpoint[CHECKPOINT_KEY]["random_state"]
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"].clone())


@dataclass(frozen=True)
class ResumedCheckpoint:
    """What a run needs to know of its checkpoint before Lightning loads it. It holds no tensor of the file."""

    path: Path
    step: int
    record: RunRecord
    learning_rate: float | None
    """The optimizer's last learning rate. It is needed for checkpoint format 1, which records no schedule."""
    log_ids: dict[str, Any]
    """The states of the callbacks that identify the run's logs."""


@dataclass(frozen=True)
class Batch:
    samples_per_step: int
    """The total over all data-parallel ranks, or 0 if steps are counted in tokens."""
    val_batch_size: int
    requested: int
    """What the config's keys come to on one device."""
    tokens_per_step: int | None = None

    @classmethod
    def of(cls, options: TrainerOptions, topology: Topology, saved: RunRecord | None = None) -> "Batch":
        """A resumed run keeps the batch of its `saved` record on any number of devices, unless its keys changed."""
        if options.target_batch_tokens:
            return cls(0, options.val_batch_size or _VALIDATION_SAMPLES, 0, options.target_batch_tokens)
        requested, ranks = options.target_batch_size, topology.world_size
        if requested > 0:
            samples = requested // ranks * ranks or requested
        else:
            requested = options.accumulate_grad_batches * options.samples_per_microbatch
            samples = requested * ranks
        if saved and saved.has_batch_of(requested, options.target_batch_size, ranks):
            samples = saved.samples_per_step
        return cls(samples, options.val_batch_size or samples, requested)


@dataclass(frozen=True, eq=False)
class RunSetup:
    """The part of a run that is known without its data, which may take hours to build."""

    config: Config
    trains: bool
    """False if the run only validates."""
    seed: int
    """A resumed run takes the checkpoint's seed. All ranks use rank 0's."""
    hardware: Hardware
    batch: Batch
    start: StartingModel
    resumed: ResumedCheckpoint | None
    data_options: DataOptions
    """The config's data options, with the model's tokenizer filled in."""
    data_tokenizer: DataTokenizer
    average: WeightAverage | None
    compiles: bool

    @property
    def spec(self) -> ModelSpec:
        return self.start.model.spec

    @property
    def first_step(self) -> int:
        return self.resumed.step if self.resumed else 0

    @property
    def resumed_data(self) -> ResumedRun | None:
        return ResumedRun(self.resumed.record.data_fingerprint, self.trains) if self.resumed else None

    @property
    def train_split(self) -> Split | None:
        """The training rows, unless they are streamed or not loaded."""
        return None

    @property
    def typical_samples(self) -> int:
        """The number of samples in a step, or their mean if steps are counted in tokens."""
        if not (tokens := self.batch.tokens_per_step):
            return self.batch.samples_per_step
        train = self.train_split
        return math.ceil(tokens / (train.tokens / len(train) if train else self.longest_row or DEFAULT_CTX_LEN))

    @property
    def longest_row(self) -> int | None:
        """The longest row's length in tokens. If no rows are loaded, it is the limit that the options set, if any."""
        if self.train_split is None:
            return max(0, self.data_options.chunk_size or self.data_options.max_token_size) or None
        return int(self.train_split.lengths.max())


@dataclass(frozen=True, eq=False)
class Run(RunSetup):
    """A whole run: its setup, its data, and what follows from the two. The defaults are those of `validate`."""

    data: PreparedData | StreamedData
    shuffles: bool
    token_batches: TokenBatches | None
    """Set if the steps of prepared data are counted in tokens."""
    available_steps: int = 0
    """The steps of an epoch before `limit_train_batches`. For a stream, the whole run counts as one epoch."""
    steps_per_epoch: int = 1
    total_steps: int | None = 0
    """Where the run ends, unless the clock or a callback ends it first."""
    validates: bool = True
    schedules: Schedules = field(default_factory=Schedules)
    defaults: Defaults = field(default_factory=Defaults)

    @property
    def train_split(self) -> Split | None:
        return self.data.train if isinstance(self.data, PreparedData) else None

    @property
    def train_rows(self) -> int | None:
        return None if self.train_split is None else len(self.train_split)

    def epoch_steps(self, epoch: int, seed: int) -> Iterable[np.ndarray]:
        """Return the training rows of each step of an epoch."""
        if self.token_batches:
            return self.token_batches.epoch_steps(epoch, seed)
        return epoch_steps(self.train_rows or 0, self.batch.samples_per_step, epoch, seed if self.shuffles else None)

    @cached_property
    def tokenizer_metadata(self) -> TokenizerMetadata:
        """The tokenizer and the template that turned the data's text into tokens."""
        if isinstance(self.data, StreamedData):
            found = metadata_of_stream(self.data_options, self.data.tokenizer)
        else:
            found = metadata_of_prepared(self.data_options, self.data)
        return self.data_tokenizer.metadata(found, self.data_options)

    @property
    def validates_at_start(self) -> bool:
        """Whether the starting model is validated, as the baseline of the run."""
        options = self.config.trainer
        is_wanted = options.num_sanity_val_steps is None and not (options.fast_dev_run or options.barebones)
        return is_wanted and self.trains and self.validates and not self.resumed

    @property
    def adam_eps(self) -> float:
        return self.config.model.adam_eps or self.defaults.adam_eps

    @property
    def clipping(self) -> Clipping:
        options = self.config.trainer
        limit = self.hardware.strategy.deepspeed_config.get("gradient_clipping") or options.gradient_clip_val
        if limit is None:
            limit = self.defaults.gradient_clip_val if options.clip_algorithm == "norm" else 0.0
        return Clipping(limit, options.clip_algorithm)

    def new_record(self) -> RunRecord:
        """Return what checkpoints record of the run, with the counters at its first step."""
        record = RunRecord(
            self.seed,
            self.batch.samples_per_step,
            self.train_rows,
            self.data.fingerprint,
            self.start.path,
            self.start.fingerprint.full,
            tuning=self.start.tuning.record(),
            optimizer=self.start.optimizer_class.__name__,
            other_inputs=self.start.addition_paths,
            start_fingerprint=self.start.additions_fingerprint,
            shuffles=self.shuffles,
            requested_batch=self.batch.requested,
            tokens_per_step=self.batch.tokens_per_step,
            objective=self.config.model.objective,
        )
        if self.trains:
            record.schedules, record.defaults = self.schedules.saved(), self.defaults._asdict()
            record.usage = self.tokenizer_metadata.to_json()
            if self.resumed:
                record.resume_from(self.resumed.record)
        return record
