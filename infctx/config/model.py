"""The keys under `model:`. Each docstring also feeds `--help`, `config-example.yaml` and `docs/options.md`."""

import math
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NoReturn

from infctx.config.preference import DEFAULT_BETAS, PreferenceOptions
from infctx.config.schema import (
    Fraction,
    FractionAbove0,
    FractionBelow1,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Range,
    check_groups,
    keys_of,
    refuse,
)
from infctx.errors import UserError

DEFAULT_CTX_LEN = 2048


@dataclass(frozen=True, kw_only=True)
class WeightOptions:
    """The starting model"""

    load_model: str | None = None
    """Required: a .pth or .safetensors file, a checkpoint, a Hugging Face or fla directory, or
    hf://owner/repository/file.pth. Its weights give the generation and every size. `infctx init` makes a new one."""
    n_layer: int | None = -1
    """The expected number of layers. Set it, or a size below, to stop on a wrong file. -1 or null skips the check."""
    n_embd: int | None = -1
    """The expected width (embedding size)."""
    vocab_size: int | None = -1
    """The expected vocabulary size."""
    dim_att: int | None = None
    """The expected width of the time mix, RWKV's counterpart of attention."""
    dim_ffn: int | None = None
    """The expected hidden width of the channel mix, RWKV's feed-forward layer."""


@dataclass(frozen=True, kw_only=True)
class TuningOptions:
    """Fine-tuning only a part of the model"""

    lora_r: NonNegativeInt = 0
    """The LoRA rank; 0 trains the full model. LoRA freezes the model and trains low-rank matrices A and B beside its
    blocks' linear layers. It needs far less memory and gives small checkpoints, but can learn less. Start with 16 and
    an lr_init of 2e-4; raise it to teach much new material."""
    lora_alpha: PositiveFloat | None = None
    """Scales LoRA's output by lora_alpha / lora_r, much like a learning rate. null is twice lora_r. Rarely changed."""
    lora_dropout: FractionBelow1 = 0.0
    """Dropout on the adapter's inputs, at a small cost in speed. Try 0.05 if only the training loss falls."""
    lora_target_modules: list[str] = field(default_factory=list)
    """The blocks' linear layers that get an adapter, by the end of their names, such as [att.key, att.value] or
    [ffn.*]. Empty means all. Fewer save a little memory and learn less."""
    lora_modules_to_save: list[str] = field(default_factory=list)
    """Modules to train in full beside an adapter, at full memory cost, and to save with it. After `infctx resize`, give
    [emb, head], or the new tokens learn nothing."""
    miss_r: NonNegativeInt = 0
    """The rank of MiSS, RWKV-PEFT's recommended alternative to LoRA, with one small matrix for each linear layer. Start
    with 32, which has as many parameters as a lora_r of 16, and an lr_init of 2e-5. lora_dropout, lora_target_modules
    and lora_modules_to_save apply to it too."""
    load_adapter: str | None = None
    """A directory from `infctx export --format adapter` or the peft library, to train further. It turns on LoRA or MiSS
    with its own rank, alpha and layers; if you set those keys too, they must match."""
    state_tuning: bool = False
    """Freeze the model and train only the initial state, which acts like a learned prompt. It is the cheapest way to
    set a style or a task, and teaches no new facts. Start with lr_init 1 and lr_final 0.01. It works for RWKV-5 to 7,
    also with LoRA or MiSS."""
    state_lr: PositiveFloat | None = None
    """The state's peak learning rate beside LoRA or MiSS, on their schedule. null is lr_init, at which the state hardly
    moves. Try 0.01, and compare the validation loss."""
    load_state: str | None = None
    """A file from `infctx export --format state` to train further, instead of zeros. It turns state_tuning on."""
    freeze_layers: NonNegativeInt = 0
    """Freeze the first N blocks. That saves their gradients and optimizer state and, with emb in freeze_patterns, their
    backward pass. Try half of them on little data."""
    freeze_patterns: list[str] = field(default_factory=list)
    """Modules or parameters to freeze likewise, such as [emb, head] or [blocks.*.ffn, time_decay]; * is any text."""
    quantization: Literal["int8", "nf4"] | None = None
    """With an adapter or state tuning, keep the blocks' frozen matrices in 8 or 4 bits instead of 16, to make the model
    fit. Steps are slower, and nf4 costs some quality. It needs the quantization extra."""

    @property
    def uses_lora(self) -> bool:
        """Whether the run trains an adapter, of LoRA or of MiSS."""
        return self.lora_r > 0 or self.miss_r > 0 or bool(self.load_adapter)

    @property
    def tunes_state(self) -> bool:
        return self.state_tuning or bool(self.load_state)


@dataclass(frozen=True, kw_only=True)
class MemoryOptions:
    """Memory and speed (the result stays the same)"""

    ctx_len: PositiveInt | Literal["auto"] = DEFAULT_CTX_LEN
    """How many tokens of a sample are in memory at once. A longer sample is processed in segments of this size, and
    still gets its exact gradient. auto takes the fastest length that fits, or 2048 with bptt_learning_range,
    bptt_truncated_learning or ctx_len_cutoffs, whose result depends on it."""
    grad_cp: bool | Literal["auto"] = "auto"
    """Gradient checkpointing: recompute each layer but the last in the backward pass. It saves most of the activations'
    memory, and costs one more forward pass. auto turns it on only where memory is short."""
    bptt_learning: bool = True
    """Backpropagate through long samples segment by segment (BPTT). Leave it on: with false the gradient is the same,
    but memory grows with a sample's length."""
    boundary_memory_gb: NonNegativeFloat | None = None
    """GB of CPU memory per device for the states between a long sample's segments. Further states go to a file in the
    cache directory, so raise it if that disk is slow or small. null is 2 with a GPU, and 0.05 on a CPU."""
    wkv_backend: str = "auto"
    """The kernel for the WKV recurrence: auto, cuda (NVIDIA GPUs), fla (any GPU; needs the fla extra), cpp (CPUs),
    torch (any device, slow) or reference (for checks). cuda is cuda_chunked, on tensor cores, where that applies, and
    otherwise cuda_recurrent; you can name either. Only auto falls back to the next that works, with a warning."""
    fused_kernels: bool = True
    """Use fused kernels for the norms, token shift, gates and loss, on a CPU or an NVIDIA GPU. With false, or with
    wkv_backend torch or reference, plain PyTorch gives the same result up to rounding, with more time and memory."""
    torch_compile: bool | None = None
    """Use torch.compile in place of the fused kernels, for devices that lack them, such as AMD's. It takes minutes at
    the start, once for all lengths, and does not work with deepspeed_stage_3. null is true if RWKV_TORCH_COMPILE=1."""
    substep_cuda_cache_clear: bool = False
    """Call torch.cuda.empty_cache() after each segment. Slow; try it only against memory fragmentation."""
    torch_set_float32_matmul_precision: Literal["highest", "high", "medium"] | None = "high"
    """How exact a GPU's fp32 matmuls are: high allows the faster, coarser TF32, highest does not, and null keeps
    torch's setting. Use highest with precision 32 to compare with a CPU, which always computes them in full."""


@dataclass(frozen=True, kw_only=True)
class LearningRateOptions:
    """Learning rate: warm-up, then decay, then constant"""

    lr_init: float = -1.0
    """The peak learning rate, required for training. Try 6e-4 for a small new model and 1e-5 to fine-tune a large one.
    If the loss jumps or climbs, lower it."""
    lr_final: float = -1.0
    """The learning rate after the decay, at most lr_init. Start with a tenth of lr_init, to let the model settle. A
    negative value keeps lr_init throughout, or is 0 with lr_type wsd."""
    lr_period: float = -1
    """When the learning rate reaches lr_final, counted from the start; 0 is at once. -1 is the end of the run, or 10
    epochs if it has none. Set it if you will stop the run by hand or with trainer.max_time; later steps use lr_final,
    which wsd then needs."""
    lr_period_type: Literal["epoch", "step", "run"] = "epoch"
    """The unit of lr_period: epochs, optimizer steps, or the whole run, so that 0.8 is 80% of it."""
    lr_type: Literal["cosine", "linear", "wsd", "constant", "exponential"] = "cosine"
    """The shape of the decay. cosine and linear differ little. wsd (warm-up, stable, decay) holds lr_init, then keeps a
    checkpoint and decays linearly, so choose it for a run that you may extend. constant stays at lr_init. exponential
    multiplies by lr_gamma after each epoch."""
    lr_decay_ratio: FractionAbove0 = 0.2
    """With lr_type wsd, the fraction of the run (or of lr_period) that the decay takes. Less leaves fewer steps to
    repeat when you extend the run, but under 0.1 the model has little time to settle."""
    lr_gamma: FractionAbove0 = 0.85
    """With lr_type exponential, the factor for each epoch. Lower it for few epochs. A positive lr_final is a floor."""
    warmup_steps: int = -1
    """Learning rate warm-up: rise from a fifth to the full value over the first N steps; -1 is off. Start with 10, and
    raise it if the loss jumps early on."""
    warmup_ratio: Fraction = 0.0
    """The warm-up as a fraction of the run, instead of warmup_steps. Try 0.03."""
    layerwise_lr: bool = True
    """Train the state's decay at twice the learning rate, and RWKV-4's time_first at three times, as RWKV-LM does. Turn
    it off only to match a trainer that has one learning rate for all."""


@dataclass(frozen=True, kw_only=True)
class OptimizerOptions:
    """The optimizer"""

    optimizer: dict[str, Any] | None = None
    """adamw (the default), muon, or a class, as in {class_path: torch.optim.SGD, init_args: {momentum: 0.9}}. muon uses
    Muon for the blocks' large matrices and AdamW for the rest. Try it for pre-training, with AdamW's learning rate, but
    not with DeepSpeed. A class gets the learning rate, which it usually needs changed, and weight_decay from these
    keys; also beta1, beta2 and adam_eps, unless its init_args have them."""
    beta1: FractionBelow1 = 0.9
    """The decay of Adam's running average of the gradient. Higher is smoother, and reacts later. Rarely changed."""
    beta2: FractionBelow1 = 0.99
    """The same for the squared gradient. Try 0.95 against spikes in the loss, at the price of noisier updates."""
    adam_eps: PositiveFloat | None = None
    """Adam's epsilon: gradients below it get smaller updates. null is 1e-18 for RWKV-7 with adamw or muon, as in
    RWKV-LM, and otherwise 1e-8. Rarely changed."""
    weight_decay: NonNegativeFloat = 0.01
    """Weight decay on the large matrices, against overfitting. Try 0.1 for long pre-training; too much forgets."""


@dataclass(frozen=True, kw_only=True)
class ShortcutOptions:
    """Shortcuts on long samples (these change what is learned)"""

    bptt_learning_range: int = -1
    """Learn only from each sample's last N x ctx_len predictions, or with -1 from all. Earlier tokens only build up the
    state. It saves time but no memory, and suits samples of which only the end matters."""
    bptt_truncated_learning: bool = False
    """Truncated BPTT: stop the gradient at every segment boundary. It saves one forward pass, but the model no longer
    learns what to remember for later segments. Use it only to repeat a run that was trained that way."""
    seq_len_warmup_ratio: Fraction = 0.0
    """Sequence length warm-up: for this first fraction of the run, truncate samples to a rising length. That steadies
    and speeds up a new model's start, but what is cut off is not learned. Try 0.1; 0 is off."""
    seq_len_warmup_min: Annotated[int, Range("at least 2", lambda value: value >= 2)] = 64
    """The length in tokens at which that warm-up starts. Keep it above your prompts', or early steps have no answer."""
    seq_len_warmup_max: int | None = None
    """The length at which it ends. null is the longest sample's; set it if a few samples are far longer than most."""
    ctx_len_cutoffs: list[int] = field(default_factory=list)
    """Truncate each training sample that is longer than ctx_len to the largest of these lengths that it reaches, as in
    [8192, 32768]. That bounds the time for very long samples; what is cut off is not learned."""
    ctx_len_warmup_steps: list[int] = field(default_factory=list)
    """For each of ctx_len_cutoffs, the number of burn-in tokens at a sample's start, as in [0, 8192]. They only build
    up the state, for the cost of a forward pass, and are not learned. Empty means none."""


@dataclass(frozen=True, kw_only=True)
class LossOptions:
    """Dropout and token weights"""

    dropout: FractionBelow1 = 0.0
    """Dropout on the activations. It slows learning, but 0.01 to 0.05 can help with many epochs on little data."""
    token_loss_threshold: NonNegativeFloat = 0.0
    """Do not learn from tokens whose loss is at or below this; 0 learns from all, and 0.1 skips those that the model
    gives 90% or more. Try it on data full of boilerplate. It saves no time."""
    token_dropout_rate: FractionBelow1 = 0.0
    """The fraction of tokens left out of the loss, at random in each step. Try 0.1 if many epochs make the model recite
    its rows; each epoch then teaches less."""
    position_loss_bias: Annotated[float, Range("between 0 and 2", lambda value: 0 <= value <= 2)] = 1.0
    """The loss weight of a sample's first trained token. It changes linearly to 2 minus this at the last token, so 1
    weights all equally. Try 0.5 to emphasize the end of long samples, which needs the longest memory."""
    position_loss_bias_in_validation: bool = False
    """Weight validation/loss in the same way. It then compares with train/loss, but no longer with other runs."""


@dataclass(frozen=True, kw_only=True)
class LogOptions:
    """Logging"""

    consolidated_logging: bool = True
    """Log the training loss of all devices. With false it is the first device's, which is noisier and no faster."""
    substep_logging: bool = False
    """Print a line for each backward pass within a step, to watch very long steps advance."""


@dataclass(frozen=True, kw_only=True)
class SampleOptions:
    """Sample generations at each validation (training stays the same)"""

    sample_prompts: list[str] = field(default_factory=list)
    """Texts that the model answers or continues after each validation, as in ["Who are you?"]. The results are printed,
    and kept in samples.txt beside the logs. Training waits meanwhile."""
    sample_tokens: PositiveInt = 100
    """The most tokens for each prompt. Keep it low if you validate often, above all with deepspeed_stage_3 or fsdp."""
    sample_chat: bool | None = None
    """true puts each prompt in the training data's template as a user's message, as generate --chat does. false
    continues it as it is. null is true if the data has prompts and answers."""
    sample_temperature: NonNegativeFloat = 1.0
    """The sampling temperature: 0 is greedy, and higher is more varied. Every validation uses the run's seed, so the
    output changes only because the model has."""
    sample_top_p: Fraction = 0.7
    """Nucleus sampling: sample from the likeliest tokens that add up to this probability. Lower is safer and duller."""


@dataclass(frozen=True, kw_only=True)
class ModelOptions(
    WeightOptions,
    TuningOptions,
    PreferenceOptions,
    MemoryOptions,
    LearningRateOptions,
    OptimizerOptions,
    ShortcutOptions,
    LossOptions,
    LogOptions,
    SampleOptions,
):
    """Every key under `model:`."""

    @property
    def segment_length(self) -> int:
        """`ctx_len` as a number. Until training has resolved `auto`, that counts as the default."""
        return DEFAULT_CTX_LEN if self.ctx_len == "auto" else self.ctx_len

    def boundary_bytes(self, on_cpu: bool) -> float:
        # A GPU would have to wait for the disk. On a CPU, a segment takes far longer than writing its state.
        default = 0.05 if on_cpu else 2
        return 1e9 * (default if self.boundary_memory_gb is None else self.boundary_memory_gb)

    def __post_init__(self) -> None:
        self._check_values()
        self._check_keys_apply()
        if self.preference_rows:
            self._check_whole_answers()

    def _check_values(self) -> None:
        for key, value in vars(self).items():
            if isinstance(value, float) and not math.isfinite(value):
                self._refuse(key, "a finite number")
        check_groups("model.", ModelOptions, self)
        if self.lr_period_type == "run" and self.lr_period > 1:
            self._refuse("lr_period", "at most 1 with lr_period_type run")
        if self.warmup_ratio and self.warmup_steps > 0:
            self._refuse("warmup_ratio", f"0 while model.warmup_steps is {self.warmup_steps}. Set one of them")
        if any("\ud800" <= character <= "\udfff" for character in "".join(self.sample_prompts)):
            self._refuse("sample_prompts", "text in UTF-8, without halves of characters")
        cutoffs, burn_ins = self.ctx_len_cutoffs, self.ctx_len_warmup_steps
        if any(cutoff < 2 for cutoff in cutoffs) or len(set(cutoffs)) < len(cutoffs):
            self._refuse("ctx_len_cutoffs", "a list of different lengths, each at least 2")
        if burn_ins and len(burn_ins) != len(cutoffs):
            self._refuse("ctx_len_warmup_steps", f"empty, or have one entry for each of ctx_len_cutoffs {cutoffs}")
        if not all(0 <= burn_in < cutoff - 1 for cutoff, burn_in in zip(cutoffs, burn_ins, strict=False)):
            self._refuse("ctx_len_warmup_steps", f"numbers of tokens that leave some of each cutoff {cutoffs} to train")

    def _check_keys_apply(self) -> None:
        """A warning would not do: without its rank, a LoRA config would train the whole model at its learning rate."""
        if self.miss_r:
            self._forbid(["lora_r"], "so is model.miss_r. For MiSS, set model.lora_r to 0")
            self._forbid(["lora_alpha"], "MiSS has no scale. Set it to null")
        if not self.tunes_state:
            self._forbid(["state_lr"], "no state is tuned. Set model.state_tuning")
        if not self.uses_lora:
            adapter_keys = ["lora_alpha", "lora_dropout", "lora_target_modules", "lora_modules_to_save"]
            self._forbid(adapter_keys, "LoRA is off. Set model.lora_r (try 16)")
        if self.state_lr and not self.uses_lora:
            raise UserError("model.state_lr is for a state beside an adapter. Without one, set model.lr_init instead.")
        if not (self.uses_lora or self.tunes_state):
            self._forbid(
                ["quantization"], "quantized weights cannot be trained. Set model.lora_r or model.state_tuning"
            )
        if not self.seq_len_warmup_ratio:
            lengths = ["seq_len_warmup_min", "seq_len_warmup_max"]
            self._forbid(lengths, "that warm-up is off. Set model.seq_len_warmup_ratio (try 0.1)")
        users = {"preference_beta": list(DEFAULT_BETAS), "simpo_margin": ["simpo"], "kto_undesirable_weight": ["kto"]}
        for key, objectives in users.items():
            if self.objective not in objectives:
                self._forbid([key], f"model.objective is {self.objective}. Set that to {' or '.join(objectives)}")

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
        if keys := [f"model.{key}" for key, is_set in changes.items() if is_set]:
            raise UserError(
                f"model.objective {self.objective} compares whole answers, with every token counted alike, so it "
                f"cannot be used with {' or '.join(keys)}. Remove that. Long rows need no shortcut to fit in memory, "
                "and data.max_token_size drops those that would take too long."
            )

    def _forbid(self, keys: list[str], problem_and_remedy: str) -> None:
        """Refuse any of these keys that differs from its default."""
        for key in keys:
            if getattr(self, key) != keys_of(ModelOptions)[key].default:
                raise UserError(f"model.{key} is set, but {problem_and_remedy}, or remove the key.")

    def _refuse(self, key: str, requirement: str) -> NoReturn:
        refuse(f"model.{key}", getattr(self, key), requirement)
