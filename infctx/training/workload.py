"""The sizes of a pass, and the values that `auto` may give them, ranked by a model of a step's time.

Nothing is timed, so that the same run on the same hardware always gets the same sizes.
"""

import math
from functools import cached_property
from itertools import product
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import torch

from infctx.bptt.split import EXCHANGE_TOKENS
from infctx.config.load import Config
from infctx.config.model import DEFAULT_CTX_LEN
from infctx.training.run import RunSetup

KEYS = {"microbatch_size": "trainer.microbatch_size", "ctx_len": "model.ctx_len", "grad_cp": "model.grad_cp"}
_ROWS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
_WIDTHS = tuple(2**power for power in range(7, 17))
_TYPICAL_ROWS = 1024
"""The number of rows whose lengths stand for the dataset's."""
_TIE = 1.02
"""Sizes whose times are within this ratio count as equally fast, and the usual ctx_len and fewer rows come first."""
_SHRINK = 0.75
"""After running out of memory, a pass gets at most this fraction of its tokens, or else gradient checkpointing."""
_HOST_SECONDS = 3.6e-3
"""Python's and autograd's time for one layer of one pass, from benchmarks/host_time.py."""
_GPU_FLOPS_PER_BYTE = 5e3
"""A GPU's sustained FLOPs per second roughly follow its memory: 400e12 for 80 GB, and 120e12 for 24 GB."""
_CPU_CACHED_TOKENS, _CPU_SLOWDOWN = 2048, 0.02
"""A CPU loses this much speed for every further such number of tokens in a pass. See docs/performance.md."""


class Sizes(NamedTuple):
    """The settings that trade memory for speed. The defaults stand in wherever `auto` is not free to choose."""

    microbatch_size: int = 1
    ctx_len: int = DEFAULT_CTX_LEN
    grad_cp: bool = True

    def within(self, config: Config) -> "Sizes":
        """Return these sizes where `auto` is free to choose, and the config's elsewhere."""
        given = {key: value for key, value in configured(config).items() if value != "auto"}
        return Sizes(**given)._replace(**{key: getattr(self, key) for key in free_keys(config)})  # type: ignore[arg-type]

    def __str__(self) -> str:
        return f"{self.microbatch_size} x {self.ctx_len:,} tokens with grad_cp {'on' if self.grad_cp else 'off'}"


def configured(config: Config) -> dict[str, int | str]:
    return {size: attrgetter(key)(config) for size, key in KEYS.items()}


def dependent_options(config: Config) -> dict[str, list[str]]:
    """Return, for each size, the options in use that make the result depend on it."""
    uses = {
        "microbatch_size": ("dropout", "lora_dropout"),  # The masks follow the shape of a pass.
        "ctx_len": ("bptt_learning_range", "bptt_truncated_learning", "ctx_len_cutoffs"),
        "grad_cp": (),
    }
    return {
        size: [f"model.{key}" for key in keys if np.any(np.greater(getattr(config.model, key), 0))]
        for size, keys in uses.items()
    }


def free_keys(config: Config) -> list[str]:
    """Return the sizes that `auto` chooses."""
    dependent = dependent_options(config)
    return [key for key, value in configured(config).items() if value == "auto" and not dependent[key]]


class _Layout(NamedTuple):
    """An estimate of a typical step on one rank."""

    tokens: float
    rerun_tokens: float
    """The tokens that also get a forward pass without gradients."""
    padding: float
    """The positions that are wasted if a pass has several batch rows."""
    cells: float
    """The batch rows of all passes together."""
    chain: int
    """The segments of the longest sample."""


class Workload:
    """The samples that one rank gets in a step, and what passes of given sizes make of them."""

    def __init__(self, run: RunSetup) -> None:
        self.run, self._options, self._on_cpu = run, run.config.model, run.hardware.device.type == "cpu"
        hardware, strategy = run.hardware, run.hardware.strategy
        devices, sharers = hardware.topology.world_size, run.config.trainer.sequence_parallel
        samples, train = run.typical_samples, run.train_split
        samples = min(samples, len(train)) if train else samples
        self.sharers = max(1, devices // samples) if sharers == "auto" else sharers
        """The number of ranks that share a sample in a typical step."""
        self._samples = math.ceil(samples * self.sharers / devices)
        self._most_samples = samples if sharers == "auto" else self._samples
        """A step that splits its samples over all ranks gives each rank a part of every one."""
        if train is None:
            self._typical, self._longest = np.array([max(1, (run.longest_row or DEFAULT_CTX_LEN) - 1)]), None
        else:
            self._typical = np.sort(train.lengths[:: -(-len(train) // _TYPICAL_ROWS)]) - 1
            self._longest = np.partition(train.lengths, -self._most_samples)[-self._most_samples :] - 1
        self._longest_length = int((self._typical if self._longest is None else self._longest).max())
        moves_far = strategy.is_sharded and strategy.zero_stage != 1 and (devices > 1 or strategy.offloads_optimizer)
        self._tokens_per_pass = (64 if self._on_cpu else 300) * (12 if moves_far else 1)
        """The time that every pass spends on moving the weights and their gradient, in tokens' worth."""
        self._flops_per_launch = 0.0
        """What a GPU could compute while the host launches one layer. On a CPU, that is in `_tokens_per_pass`."""
        if hardware.device.type == "cuda":
            memory = hardware.planned_memory or torch.cuda.get_device_properties(hardware.device).total_memory
            self._flops_per_launch = _HOST_SECONDS * _GPU_FLOPS_PER_BYTE * memory

    @cached_property
    def ranked(self) -> list[Sizes]:
        """All the sizes that the config allows, fastest first. A run that only validates takes the defaults."""
        free, fixed = free_keys(self.run.config), Sizes().within(self.run.config)
        if not self.run.trains:
            return [fixed]
        whole = 64 * math.ceil(self._longest_length / self.sharers / 64)  # The longest sample in one segment.
        is_bounded = self._options.bptt_learning or self.run.longest_row
        values = {
            "microbatch_size": _ROWS if is_bounded else [1],
            "ctx_len": {*_WIDTHS, whole},
            "grad_cp": (False, True),
        }
        axes = [values[key] if key in free else [value] for key, value in fixed._asdict().items()]
        allowed = [Sizes(*sizes) for sizes in product(*axes)]  # type: ignore[arg-type]
        most = max(4096 if self._on_cpu else 65536, min(sizes.microbatch_size * sizes.ctx_len for sizes in allowed))
        times = {sizes: self._time(sizes) for sizes in allowed if sizes.microbatch_size * sizes.ctx_len <= most}
        best = min(times.values())

        def rank(sizes: Sizes) -> tuple[float, ...]:
            ties = int(math.log(times[sizes] / best, _TIE))
            return ties, abs(math.log(sizes.ctx_len / DEFAULT_CTX_LEN)), sizes.microbatch_size, times[sizes]

        return sorted(times, key=rank)

    def smaller(self, sizes: Sizes) -> Sizes | None:
        """Return the fastest sizes that need clearly less memory than these, if there are any."""
        tokens = math.prod(self.fullest_segment(sizes))
        for other in self.ranked:
            limit = 1 if other.grad_cp > sizes.grad_cp else _SHRINK
            if other.grad_cp >= sizes.grad_cp and math.prod(self.fullest_segment(other)) <= limit * tokens:
                return other
        return None

    def fullest_segment(self, sizes: Sizes) -> tuple[int, int]:
        """Return the rows and the width of the largest segment. Without loaded rows, it is taken to be full."""
        rows, width = sizes.microbatch_size, self._width(sizes)
        if self._longest is not None:
            if (total := int(self._longest.sum())) <= width:
                return 1, total
            rows = min(rows, math.ceil(2 * total / width))  # Any two batch rows are together more than full.
        # Each document of a pack may take a batch row, and a step in tokens may have more samples than a typical one.
        is_unbounded = self.run.data_options.packing_enable or self.run.batch.tokens_per_step
        return rows if is_unbounded else min(rows, self._most_samples), width

    def boundary_states(self, sizes: Sizes) -> int:
        """Return the most states that this rank holds between segments."""
        if self._options.bptt_truncated_learning:
            return 0
        rows, width = self.fullest_segment(sizes)
        return min(rows, self._samples) * ((self._longest_length - 1) // (width * self.sharers))

    def _width(self, sizes: Sizes) -> int:
        if self._options.bptt_learning:
            return sizes.ctx_len
        return max(sizes.ctx_len, math.ceil(self._longest_length / self.sharers))

    def _time(self, sizes: Sizes) -> float:
        """Estimate a typical step's time, as the FLOPs that the device could do meanwhile."""
        tokens, rerun_tokens, padding, cells, chain = self._layout(self._width(sizes))
        passes = max(math.ceil(cells / sizes.microbatch_size), chain)
        tokens += padding * (sizes.microbatch_size > 1)
        # The forward passes without gradients that a chain of segments needs take about a third of the time.
        timed_passes = passes * (1 + rerun_tokens / tokens / 3)
        flops, layers = self.run.start.token_flops, self.run.spec.n_layer
        work = tokens * (sum(flops) + sizes.grad_cp * flops.forward * (1 - 1 / layers)) + rerun_tokens * flops.forward
        if self._on_cpu:
            work *= 1 + _CPU_SLOWDOWN * max(0, tokens / passes / _CPU_CACHED_TOKENS - 1)
        launches = (timed_passes + sizes.grad_cp * passes) * layers * self._flops_per_launch
        exchanges = passes * EXCHANGE_TOKENS * (self.sharers > 1 and not self._on_cpu)
        return max(work, launches) + (timed_passes * self._tokens_per_pass + exchanges) * sum(flops)

    def _layout(self, width: int) -> _Layout:
        lengths, samples = self._typical, self._samples
        earlier, last = np.divmod(lengths - 1, width * self.sharers)
        last = last // self.sharers + 1  # The ranks share the last segment evenly too.
        last_cells = samples * np.where(2 * last > width, 1, last / width).mean()  # Short pieces share a cell.
        return _Layout(
            tokens=samples * (earlier * width + last).mean(),
            rerun_tokens=0 if self._options.bptt_truncated_learning else samples * width * earlier.mean(),
            padding=last_cells * min(last.std(), last.mean() / 4),
            cells=samples * earlier.mean() + last_cells,
            chain=int(earlier[len(lengths) * samples // (samples + 1)]) + 1,
        )
