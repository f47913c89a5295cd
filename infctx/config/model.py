"""The keys under `model:`. Each docstring also feeds `--help`, `config-example.yaml` and `docs/options.md`."""

import math
from dataclasses import dataclass, field
from typing import Literal

from infctx.config.optimizer import OptimizerOptions, RateOptions, refuse
from infctx.config.preference import PreferenceOptions
from infctx.config.tuning import TuningOptions
from infctx.errors import UserError

DEFAULT_CTX_LEN = 2048


@dataclass(frozen=True, kw_only=True)
class WeightOptions:
    """The starting model"""

    load_model: str | None = None
    """The model to start from: a .pth or .safetensors file, a checkpoint, a Hugging Face or fla directory, or
    hf://owner/repository/file.pth. Required; `infctx init` makes an untrained one.
    The generation and every size are read from the weights."""
    n_layer: int | None = -1
    """The expected number of layers: the run stops if the model has another. Set it, or the sizes below, to catch a
    wrong file. -1 or null skips the check."""
    n_embd: int | None = -1
    """The expected width (embedding size) of the model."""
    vocab_size: int | None = -1
    """The expected size of the model's vocabulary."""
    dim_att: int | None = None
    """The expected width of the time mix, RWKV's counterpart of attention."""
    dim_ffn: int | None = None
    """The expected hidden width of the channel mix, RWKV's feed-forward layer."""


@dataclass(frozen=True, kw_only=True)
class MemoryOptions:
    """Memory and speed (the result stays the same)"""

    ctx_len: int | Literal["auto"] = DEFAULT_CTX_LEN
    """How many tokens of a sample are in memory at once. A longer sample is processed in segments of this size and
    still gets its exact gradient. auto takes the fastest length that fits in memory, or 2048 with
    bptt_learning_range, bptt_truncated_learning or ctx_len_cutoffs, whose result depends on it."""
    grad_cp: bool | Literal["auto"] = "auto"
    """Gradient checkpointing: recompute each layer but the last in the backward pass instead of keeping its
    activations. This saves most of their memory and costs one more forward pass. auto turns it on only where memory
    is short."""
    bptt_learning: bool = True
    """Backpropagate through long samples segment by segment (BPTT). With false, a whole sample is in memory at once:
    the gradient is the same, and memory grows with its length. Leave it on."""
    boundary_memory_gb: float | None = None
    """How many GB of CPU memory each device may use for the states between a long sample's segments. Further states are
    written to a file in the cache directory. null is 2 with a GPU, which would have to wait for the disk, and 0.05 on a
    CPU, where a segment takes far longer than writing its state. Raise it if that disk is slow or small."""
    wkv_backend: str = "auto"
    """The kernel that runs the WKV recurrence: auto, cuda (NVIDIA GPUs), fla (any GPU; needs the fla extra), cpp
    (CPUs), torch (any device, slow) or reference (for checks). cuda is cuda_chunked, on tensor cores, where that
    applies, and otherwise cuda_recurrent; you can name either. auto takes the first that works, and warns when it falls
    back; a backend that you name never falls back."""
    fused_kernels: bool = True
    """Run the norms, the token shift, the gates and the loss in fused kernels, on a CPU or an NVIDIA GPU. With false,
    or with wkv_backend torch or reference, they run in plain PyTorch: the same result up to rounding, but slower and
    with more memory. Leave it on."""
    torch_compile: bool | None = None
    """Let torch.compile fuse the blocks' small operations in place of infctx's own fused kernels. It is for devices
    that lack those, such as AMD's, and costs some minutes at the start, once for all lengths. null turns it on if
    RWKV_TORCH_COMPILE=1. It does not work with deepspeed_stage_3."""
    substep_cuda_cache_clear: bool = False
    """Call torch.cuda.empty_cache() after each segment. Slow; try it only against memory fragmentation."""
    torch_set_float32_matmul_precision: Literal["highest", "high", "medium"] | None = "high"
    """How exact a GPU's fp32 matmuls are: high allows the faster, coarser TF32, highest does not, null keeps torch's
    setting. Use highest with precision 32 to compare with a CPU, which always computes them in full."""


@dataclass(frozen=True, kw_only=True)
class ShortcutOptions:
    """Shortcuts on long samples (these change what is learned)"""

    bptt_learning_range: int = -1
    """Learn only from each sample's last N x ctx_len predictions; earlier tokens only build up the state. That saves
    time but no memory, and suits samples of which only the end matters. -1 learns from the whole sample."""
    bptt_truncated_learning: bool = False
    """Truncated BPTT: stop the gradient at every segment boundary. It saves one forward pass, but the model is no
    longer taught what to remember for later segments. Leave it off unless you are repeating a run that was trained that
    way."""
    seq_len_warmup_ratio: float = 0.0
    """Sequence length warm-up: for this first fraction of the run, truncate samples to a length that rises from
    seq_len_warmup_min to the full one. That steadies and speeds up the start of a new model, but what is cut off is not
    learned. Try 0.1; 0 is off."""
    seq_len_warmup_min: int = 64
    """The length in tokens at which the sequence length warm-up starts. Keep it longer than your prompts, or early
    steps have no answers to train on."""
    seq_len_warmup_max: int | None = None
    """The length at which the sequence length warm-up ends. null is the longest sample's; set it if a few samples are
    far longer than most."""
    ctx_len_cutoffs: list[int] = field(default_factory=list)
    """Truncate each training sample that is longer than ctx_len to the largest of these lengths that it reaches, as in
    [8192, 32768]. That bounds the time that very long samples take; what is cut off is not learned."""
    ctx_len_warmup_steps: list[int] = field(default_factory=list)
    """For each of ctx_len_cutoffs, the number of burn-in tokens at the start of a sample, which only build up the
    state, as in [0, 8192]. They cost only a forward pass, and are not learned. Empty means none."""


@dataclass(frozen=True, kw_only=True)
class LossOptions:
    """Dropout and token weights"""

    dropout: float = 0.0
    """The dropout probability for the model's activations. Dropout reduces overfitting and slows learning. 0.01 to 0.05
    can help with many epochs on little data."""
    token_loss_threshold: float = 0.0
    """Do not learn from tokens whose loss is already at or below this; 0.1 skips those that the model gives 90% or
    more. Try it on data full of boilerplate. It saves no time. 0 learns from all."""
    token_dropout_rate: float = 0.0
    """The fraction of tokens that are left out of the loss, picked at random in each step. Try 0.1 if many epochs make
    the model recite its rows; each epoch then teaches less."""
    position_loss_bias: float = 1.0
    """The loss weight of a sample's first trained token. The weight changes linearly to 2 minus this at the last token.
    Try 0.5 to emphasize the end of long samples, which needs the longest memory, at the expense of their start. 1
    weights all tokens equally."""
    position_loss_bias_in_validation: bool = False
    """Weight validation/loss in the same way, so that it is comparable with train/loss, but no longer with other
    runs."""


@dataclass(frozen=True, kw_only=True)
class LogOptions:
    """Logging"""

    consolidated_logging: bool = True
    """Log the training loss averaged over all devices. With false it covers only the first device's samples, which is
    noisier and no faster. Leave it on."""
    substep_logging: bool = False
    """Print a line for each backward pass within a step, to watch very long steps advance."""


@dataclass(frozen=True, kw_only=True)
class SampleOptions:
    """Sample generations at each validation (training stays the same)"""

    sample_prompts: list[str] = field(default_factory=list)
    """Texts that the model answers or continues after each validation, as in ["Who are you?"], so that you can read
    what it has learned. The results are printed, and kept in samples.txt beside the logs. Training waits meanwhile."""
    sample_tokens: int = 100
    """The maximum number of tokens to generate for each prompt. They are computed one at a time, so keep it low if you
    validate often, especially under deepspeed_stage_3 or fsdp."""
    sample_chat: bool | None = None
    """Whether each prompt is a user's message, put in the training data's template as generate --chat does. null means
    true if the data has prompts and answers. With false, the model continues the prompts as they are."""
    sample_temperature: float = 1.0
    """The sampling temperature: 0 is greedy decoding, and higher values give more varied text. Every validation samples
    with the run's seed, so the output changes only because the model has."""
    sample_top_p: float = 0.7
    """Nucleus sampling: sample from the likeliest tokens that together have this probability. Lower it for safer,
    duller text."""


@dataclass(frozen=True, kw_only=True)
class ModelOptions(
    WeightOptions,
    TuningOptions,
    PreferenceOptions,
    MemoryOptions,
    RateOptions,
    OptimizerOptions,
    ShortcutOptions,
    LossOptions,
    LogOptions,
    SampleOptions,
):
    """Every key under `model:`."""

    def __post_init__(self) -> None:
        for key, value in vars(self).items():
            if isinstance(value, float) and not math.isfinite(value):
                refuse(self, key, "a finite number")
        if self.segment_length < 1:
            refuse(self, "ctx_len", "at least 1, or auto")
        for key in ("dropout", "lora_dropout", "token_dropout_rate"):
            if not 0 <= getattr(self, key) < 1:
                refuse(self, key, "at least 0 and less than 1")
        for key in ("token_loss_threshold", "boundary_memory_gb"):
            if (getattr(self, key) or 0) < 0:
                refuse(self, key, "0 or more")
        if not 0 <= self.position_loss_bias <= 2:
            refuse(self, "position_loss_bias", "between 0 and 2")
        self._check_cutoffs()
        self._check_length_warmup()
        self._check_samples()
        self.check_tuning()
        self.check_rates()
        self.check_optimizer()
        self.check_preference()
        self._check_whole_answers()

    def _check_whole_answers(self) -> None:
        changes = {
            "bptt_learning_range": self.bptt_learning_range > 0,
            "bptt_truncated_learning": self.bptt_truncated_learning,
            "seq_len_warmup_ratio": self.seq_len_warmup_ratio,
            "ctx_len_cutoffs": self.ctx_len_cutoffs,
            "token_loss_threshold": self.token_loss_threshold,
            "token_dropout_rate": self.token_dropout_rate,
            "position_loss_bias": self.position_loss_bias != 1,
        }
        if self.preference_rows and (keys := [f"model.{key}" for key, is_set in changes.items() if is_set]):
            raise UserError(
                f"model.objective {self.objective} compares whole answers, with every token counted alike, so it "
                f"cannot be used with {' or '.join(keys)}. Remove that. Long rows need no shortcut to fit in memory, "
                "and data.max_token_size drops those that would take too long."
            )

    def _check_samples(self) -> None:
        if self.sample_tokens < 1:
            refuse(self, "sample_tokens", "at least 1")
        if self.sample_temperature < 0:
            refuse(self, "sample_temperature", "0 or more")
        if not 0 <= self.sample_top_p <= 1:
            refuse(self, "sample_top_p", "between 0 and 1")
        if any("\ud800" <= character <= "\udfff" for prompt in self.sample_prompts for character in prompt):
            refuse(self, "sample_prompts", "text in UTF-8, without halves of characters")

    def _check_length_warmup(self) -> None:
        if not 0 <= self.seq_len_warmup_ratio <= 1:
            refuse(self, "seq_len_warmup_ratio", "a fraction of the run, between 0 and 1")
        if self.seq_len_warmup_min < 2:
            refuse(self, "seq_len_warmup_min", "at least 2")
        for key in ("seq_len_warmup_min", "seq_len_warmup_max"):
            if getattr(self, key) != getattr(ShortcutOptions, key) and not self.seq_len_warmup_ratio:
                refuse(self, "seq_len_warmup_ratio", f"more than 0 for model.{key} to apply")

    def _check_cutoffs(self) -> None:
        cutoffs, warmups = self.ctx_len_cutoffs, self.ctx_len_warmup_steps
        if any(cutoff < 2 for cutoff in cutoffs) or len(set(cutoffs)) < len(cutoffs):
            refuse(self, "ctx_len_cutoffs", "a list of different lengths, each at least 2")
        if warmups and len(warmups) != len(cutoffs):
            refuse(self, "ctx_len_warmup_steps", f"empty, or have one entry for each of ctx_len_cutoffs {cutoffs}")
        if not all(0 <= warmup < cutoff - 1 for cutoff, warmup in zip(cutoffs, warmups, strict=False)):
            refuse(self, "ctx_len_warmup_steps", f"numbers of tokens that leave some of each cutoff {cutoffs} to train")

    @property
    def segment_length(self) -> int:
        """`ctx_len` as a number. Until training has resolved `auto`, that counts as the default."""
        return DEFAULT_CTX_LEN if self.ctx_len == "auto" else self.ctx_len

    def boundary_bytes(self, on_cpu: bool) -> float:
        default = 0.05 if on_cpu else 2
        return 1e9 * (default if self.boundary_memory_gb is None else self.boundary_memory_gb)
