"""The keys under `model:`. Each docstring also feeds `--help`, `config-example.yaml` and `docs/options.md`."""

import math
from dataclasses import dataclass, field
from typing import Literal, NoReturn

from infctx.errors import UserError


@dataclass(frozen=True, kw_only=True)
class WeightOptions:
    """The starting model"""

    load_model: str | None = None
    """The .pth file or checkpoint to start from. Required; `infctx init` makes an untrained one.
    The generation and every size are read from the file."""
    n_layer: int | None = -1
    """A check: the run stops unless the file has this many layers. -1 or null skips it."""
    n_embd: int | None = -1
    """A check on the model's width."""
    vocab_size: int | None = -1
    """A check on the size of the model's vocabulary."""
    dim_att: int | None = None
    """A check on the width of the time mix."""
    dim_ffn: int | None = None
    """A check on the width of the channel mix."""


@dataclass(frozen=True, kw_only=True)
class MemoryOptions:
    """Memory and speed (the result stays the same)"""

    ctx_len: int = 2048
    """How many tokens of a sample are in memory at once. A longer sample is worked through in segments of this size
    and still gets its exact gradient. Lower it if memory runs out; raise it to keep a GPU busy."""
    grad_cp: bool = True
    """Compute each layer again in the backward pass instead of keeping its activations. This saves most of the
    activation memory for one more forward pass. Turn it off if the run fits without."""
    bptt_learning: bool = True
    """Work through long samples segment by segment. With false, a whole sample is in memory at once: the gradient is
    the same, and memory grows with its length."""
    wkv_backend: str = "auto"
    """The code that runs the recurrence: auto, cuda (NVIDIA GPUs), fla (any GPU; needs the fla extra), cpp (CPUs),
    torch (any device, slow) or reference (for checks). auto takes the first that works, and says so when it falls
    back; a backend that you name fails instead."""
    substep_cuda_cache_clear: bool = False
    """Hand unused GPU memory back after each segment. Slow; try it only against memory fragmentation."""
    torch_set_float32_matmul_precision: Literal["highest", "high", "medium"] | None = "high"
    """How exact a GPU's fp32 matrix products are: high allows TF32, highest does not, null keeps torch's setting.
    A CPU always computes them in full."""


@dataclass(frozen=True, kw_only=True)
class RateOptions:
    """Learning rate: warm-up, then decay, then constant"""

    lr_init: float = -1.0
    """The size of the updates at the start. Required for training. Try 6e-4 for a small new model and 1e-5 to
    fine-tune a large one. If the loss jumps or climbs, it is too high."""
    lr_final: float = -1.0
    """The rate that the decay ends at and stays at. A negative value keeps lr_init throughout."""
    lr_period: float = -1
    """When the rate reaches lr_final, counted from the start of the run. 0 uses lr_final at once.
    -1 is the end of the run, or 10 epochs if the run has no end."""
    lr_period_type: Literal["epoch", "step"] = "epoch"
    """The unit of lr_period: passes over the data, or optimizer steps."""
    lr_type: Literal["cosine", "linear"] = "cosine"
    """The shape of the decay."""
    warmup_steps: int = -1
    """Climb from a fifth of the rate to all of it over this many first steps. 10 steadies a new model; -1 is none."""
    layerwise_lr: bool = True
    """Train the state's decay at twice the rate, and RWKV-4's time_first at three times, as RWKV-LM does."""


@dataclass(frozen=True, kw_only=True)
class OptimizerOptions:
    """The AdamW optimizer"""

    beta1: float = 0.9
    """How slowly the running average of the gradient forgets. Rarely changed."""
    beta2: float = 0.99
    """How slowly the running average of the squared gradient forgets. Rarely changed."""
    adam_eps: float = 1e-8
    """Gradients smaller than this get smaller updates. RWKV-LM trains RWKV-7 with 1e-18."""
    weight_decay: float = 0.01
    """How strongly the large matrices are pulled towards zero, which counters overfitting."""


@dataclass(frozen=True, kw_only=True)
class ShortcutOptions:
    """Shortcuts on long samples (these change what is learned)"""

    bptt_learning_range: int = -1
    """Learn only from each sample's last k x ctx_len predictions; the tokens before them just build the state.
    -1 learns from all of it."""
    bptt_truncated_learning: bool = False
    """Stop the gradient at every segment boundary. It saves one forward pass, but the model is no longer taught what
    to remember for later segments."""
    ctx_len_cutoffs: list[int] = field(default_factory=list)
    """Cut each training sample that is longer than ctx_len to the largest of these lengths that it reaches."""
    ctx_len_warmup_steps: list[int] = field(default_factory=list)
    """For each cutoff, how many leading tokens of a sample cut to it just build the state. Empty means none."""


@dataclass(frozen=True, kw_only=True)
class LossOptions:
    """Dropout and token weights"""

    dropout: float = 0.0
    """The share of the model's activations zeroed at random in training. 0.01 to 0.05 can help with many epochs on
    little data."""
    token_loss_threshold: float = 0.0
    """Do not learn from tokens whose loss is already at or below this. 0 learns from all."""
    token_dropout_rate: float = 0.0
    """The share of tokens, picked at random in each step, not to learn from."""
    position_loss_bias: float = 1.0
    """The weight of a sample's first trained token; weights run evenly to 2 minus this at its last.
    Below 1 stresses the end of each sample."""
    position_loss_bias_in_validation: bool = False
    """Weight validation/loss in the same way."""


@dataclass(frozen=True, kw_only=True)
class LogOptions:
    """Logging"""

    consolidated_logging: bool = True
    """Log the training loss of all devices together. With false it is that of the first device's samples."""
    substep_logging: bool = False
    """Print a line for each backward pass within a step, to watch very long steps advance."""


@dataclass(frozen=True, kw_only=True)
class ModelOptions(
    WeightOptions, MemoryOptions, RateOptions, OptimizerOptions, ShortcutOptions, LossOptions, LogOptions
):
    """Every key under `model:`."""

    def __post_init__(self) -> None:
        for key, value in vars(self).items():
            if isinstance(value, float) and not math.isfinite(value):
                self._refuse(key, "a finite number")
        if self.ctx_len < 1:
            self._refuse("ctx_len", "at least 1")
        for key in ("beta1", "beta2", "dropout", "token_dropout_rate"):
            if not 0 <= getattr(self, key) < 1:
                self._refuse(key, "at least 0 and less than 1")
        for key in ("weight_decay", "token_loss_threshold"):
            if getattr(self, key) < 0:
                self._refuse(key, "0 or more")
        if self.adam_eps <= 0:
            self._refuse("adam_eps", "more than 0")
        if not 0 <= self.position_loss_bias <= 2:
            self._refuse("position_loss_bias", "between 0 and 2")
        self._check_cutoffs()

    def _check_cutoffs(self) -> None:
        cutoffs, warmups = self.ctx_len_cutoffs, self.ctx_len_warmup_steps
        if any(cutoff < 2 for cutoff in cutoffs) or len(set(cutoffs)) < len(cutoffs):
            self._refuse("ctx_len_cutoffs", "a list of different lengths, each at least 2")
        if warmups and len(warmups) != len(cutoffs):
            self._refuse("ctx_len_warmup_steps", f"empty, or have one entry for each of ctx_len_cutoffs {cutoffs}")
        if not all(0 <= warmup < cutoff - 1 for cutoff, warmup in zip(cutoffs, warmups, strict=False)):
            self._refuse("ctx_len_warmup_steps", f"numbers of tokens that leave some of each cutoff {cutoffs} to train")

    def _refuse(self, key: str, requirement: str) -> NoReturn:
        raise UserError(f"model.{key} is {getattr(self, key)!r}; it must be {requirement}.")
