"""The keys under `model:`. Each docstring also feeds `--help`, `config-example.yaml` and `docs/options.md`."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal, NoReturn

from infctx.config.preference import PreferenceOptions
from infctx.errors import UserError

DEFAULT_CTX_LEN = 2048


def refuse(options: object, key: str, requirement: str) -> NoReturn:
    raise UserError(f"model.{key} is {getattr(options, key)!r}; it must be {requirement}.")


@dataclass(frozen=True, kw_only=True)
class RateOptions:
    """Learning rate: warm-up, then decay, then constant"""

    lr_init: float = -1.0
    """The peak learning rate, which the decay starts from. Required for training. Try 6e-4 for a small new model and
    1e-5 to fine-tune a large one. If the loss jumps or climbs, lower it."""
    lr_final: float = -1.0
    """The learning rate that the decay ends at and stays at. Small last updates let the model settle: start with a
    tenth of lr_init. A negative value keeps lr_init throughout, or is 0 with lr_type wsd. One above lr_init is
    refused."""
    lr_period: float = -1
    """When the learning rate reaches lr_final, counted from the start of the run. 0 uses lr_final at once. -1 is the
    end of the run, or 10 epochs if the run has no end. Set it if you will stop the run by hand or with
    trainer.max_time; later steps use lr_final, which wsd then needs."""
    lr_period_type: Literal["epoch", "step", "run"] = "epoch"
    """The unit of lr_period: passes over the data, optimizer steps, or the whole run, so that 0.8 is 80% of it."""
    lr_type: Literal["cosine", "linear", "wsd", "constant", "exponential"] = "cosine"
    """The shape of the decay. cosine and linear go from lr_init to lr_final, and differ little. wsd (warm-up, stable,
    decay) holds lr_init and decays linearly at the end. It keeps a checkpoint where the decay begins, so choose it for
    a run that you may want to extend. constant stays at lr_init. exponential multiplies by lr_gamma after each
    epoch."""
    lr_decay_ratio: float = 0.2
    """With lr_type wsd, the last share of the run (or of lr_period) that the decay takes. Less leaves fewer steps to
    repeat when you extend the run, but under 0.1 the model has little time to settle."""
    lr_gamma: float = 0.85
    """With lr_type exponential, the factor for each epoch. Lower it for few epochs. A positive lr_final is a floor."""
    warmup_steps: int = -1
    """Learning rate warm-up: rise from a fifth of the learning rate to its full value over the first N steps. Start
    with 10, and raise it if the loss jumps early on. -1 turns it off."""
    warmup_ratio: float = 0.0
    """The warm-up as a fraction of the run, instead of warmup_steps, so that it follows the run's length. Try 0.03."""
    layerwise_lr: bool = True
    """Train the state's decay at twice the learning rate, and RWKV-4's time_first at three times, as RWKV-LM does. Turn
    it off only to match a trainer that has one learning rate for all."""

    def check_rates(self) -> None:
        if not 0 <= self.warmup_ratio <= 1:
            refuse(self, "warmup_ratio", "a fraction of the run, between 0 and 1")
        if self.lr_period_type == "run" and self.lr_period > 1:
            refuse(self, "lr_period", "at most 1 with lr_period_type run")
        if self.warmup_ratio and self.warmup_steps > 0:
            refuse(self, "warmup_ratio", f"0 while model.warmup_steps is {self.warmup_steps}. Set one of them")
        for key in ("lr_gamma", "lr_decay_ratio"):
            if not 0 < getattr(self, key) <= 1:
                refuse(self, key, "more than 0 and at most 1")


@dataclass(frozen=True, kw_only=True)
class OptimizerOptions:
    """The optimizer"""

    optimizer: dict[str, Any] | None = None
    """adamw (the default), muon, or a class, as in {class_path: torch.optim.SGD, init_args: {momentum: 0.9}}. muon uses
    Muon for the blocks' large matrices and AdamW for the rest. Try it for pre-training, with AdamW's learning rate; it
    does not work with DeepSpeed. A class gets the learning rate and weight_decay from the keys under model:, and beta1,
    beta2 and adam_eps too unless its init_args have them. It will usually need a different learning rate."""
    beta1: float = 0.9
    """Adam's beta1, the decay of its running average of the gradient. Higher gives smoother updates that react later.
    Rarely changed."""
    beta2: float = 0.99
    """Adam's beta2, the decay of its running average of the squared gradient. Try 0.95 against spikes in the loss, at
    the price of noisier updates."""
    adam_eps: float | None = None
    """Adam's epsilon: gradients smaller than this get smaller updates. null is 1e-18 for RWKV-7 with adamw or muon, as
    in RWKV-LM, so that weights with tiny gradients learn too, and otherwise 1e-8. Rarely changed."""
    weight_decay: float = 0.01
    """Weight decay on the large matrices, which counters overfitting. Try 0.1 for long pre-training; too much makes the
    model forget."""

    def check_optimizer(self) -> None:
        for key in ("beta1", "beta2"):
            if not 0 <= getattr(self, key) < 1:
                refuse(self, key, "at least 0 and less than 1")
        if self.weight_decay < 0:
            refuse(self, "weight_decay", "0 or more")
        if self.adam_eps is not None and self.adam_eps <= 0:
            refuse(self, "adam_eps", "more than 0")


@dataclass(frozen=True, kw_only=True)
class TuningOptions:
    """Fine-tuning only a part of the model"""

    lora_r: int = 0
    """The LoRA rank. Above 0, the model is frozen, and low-rank matrices A and B are trained beside each linear layer
    of its blocks. That needs a fraction of the memory and gives small checkpoints, but can learn less. Start with 16
    and an lr_init of 2e-4; raise it to teach much new material. 0 trains the full model."""
    lora_alpha: float | None = None
    """LoRA's output is scaled by lora_alpha / lora_r, so a higher value acts like a higher learning rate. null is twice
    lora_r, which rarely needs changing."""
    lora_dropout: float = 0.0
    """The dropout probability for the adapter's inputs. Try 0.05 if the validation loss rises while the training
    loss falls; it costs a little speed."""
    lora_target_modules: list[str] = field(default_factory=list)
    """The linear layers that get an adapter, by the end of their names, such as [att.key, att.value] or [ffn.*]. Fewer
    save a little memory and learn less. An empty list selects all of the blocks' linear layers."""
    lora_modules_to_save: list[str] = field(default_factory=list)
    """Modules that are trained in full beside an adapter, and saved with it. After `infctx resize`, give [emb, head],
    or the new tokens learn nothing. Each costs as much memory as in full training."""
    miss_r: int = 0
    """The rank of MiSS, the adapter that RWKV-PEFT recommends, to use instead of LoRA. It trains one small matrix
    beside each linear layer. Start with 32, which has as many parameters as a lora_r of 16, and an lr_init of 2e-5.
    lora_dropout, lora_target_modules and lora_modules_to_save apply to it too."""
    load_adapter: str | None = None
    """A directory from `infctx export --format adapter`, or from the peft library, to train further. It turns LoRA or
    MiSS on with the adapter's rank, alpha and layers; if you set those keys too, they must match."""
    state_tuning: bool = False
    """Freeze the model and train only the state that every sample starts from, which acts like a learned prompt. It is
    the cheapest way to set a style or a task, and teaches no new facts. Start with lr_init 1 and lr_final 0.01. It
    works for RWKV-5 to 7, and can be combined with LoRA or MiSS."""
    state_lr: float | None = None
    """The state's peak learning rate when it is tuned beside LoRA or MiSS. It follows their schedule in proportion.
    null is lr_init, at which the state hardly moves. Try 0.01, and compare the validation loss."""
    load_state: str | None = None
    """A file from `infctx export --format state` to train further, instead of starting from zero. It turns
    state_tuning on."""
    freeze_layers: int = 0
    """Freeze the first N blocks, which saves their gradients and optimizer state. With emb in freeze_patterns it saves
    their backward pass too. Try half of them on little data."""
    freeze_patterns: list[str] = field(default_factory=list)
    """Freeze the modules or parameters with these names, such as [emb, head] or [blocks.*.ffn, time_decay]; * matches
    any text. This saves their gradients and optimizer state."""
    quantization: Literal["int8", "nf4"] | None = None
    """With an adapter or state tuning, keep the blocks' frozen matrices in 8 or 4 bits instead of 16. Use it when the
    model does not fit otherwise: steps are slower, and nf4 costs some quality. It needs the quantization extra."""

    @property
    def uses_lora(self) -> bool:
        """Whether the run trains an adapter, of LoRA or of MiSS."""
        return self.lora_r > 0 or self.miss_r > 0 or bool(self.load_adapter)

    @property
    def tunes_state(self) -> bool:
        return self.state_tuning or bool(self.load_state)

    def check_tuning(self) -> None:
        for key in ("lora_r", "miss_r", "freeze_layers"):
            if getattr(self, key) < 0:
                raise UserError(f"model.{key} is {getattr(self, key)}; it must be 0 or more.")
        for key in ("lora_alpha", "state_lr"):
            if getattr(self, key) is not None and not getattr(self, key) > 0:
                raise UserError(f"model.{key} is {getattr(self, key)}; it must be more than 0, or null.")
        if self.miss_r and self.lora_r:
            raise UserError("model.miss_r and model.lora_r are both set. For MiSS, set model.lora_r to 0.")
        if self.miss_r and self.lora_alpha:
            raise UserError("model.lora_alpha is set, but MiSS has no scale. Set the key to null.")
        if self.state_lr and not self.tunes_state:
            raise UserError("model.state_lr is set, but no state is tuned. Set model.state_tuning, or remove the key.")
        if self.state_lr and not self.uses_lora:
            raise UserError("model.state_lr is for a state beside an adapter. Without one, set model.lr_init instead.")
        # A warning would not do: without the rank, the whole model would be trained at LoRA's learning rate.
        for key in ("lora_alpha", "lora_dropout", "lora_target_modules", "lora_modules_to_save"):
            if getattr(self, key) and not self.uses_lora:
                raise UserError(f"model.{key} is set, but LoRA is off. Set model.lora_r (try 16), or remove the key.")
        if self.quantization and not (self.uses_lora or self.tunes_state):
            raise UserError(
                f"model.quantization is {self.quantization!r}, and quantized weights cannot be trained. "
                "Set model.lora_r or model.state_tuning, or remove the key."
            )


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
