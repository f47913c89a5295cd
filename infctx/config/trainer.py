"""The keys under `trainer:`: ours and those of Lightning's Trainer. One Lightning batch is one optimizer step."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from infctx.config.schema import NonNegativeFloat, PositiveInt, Range, check_groups, refuse
from infctx.errors import UserError

ClassEntry = dict[str, Any] | str
"""A class to instantiate: its name, or a mapping with its `class_path` and `init_args`."""

CLASS_KEYS = ("accelerator", "strategy", "logger", "callbacks", "plugins", "profiler")
"""The keys that take such entries."""

LIGHTNING_NAMES = {"bf16": "bf16-mixed", "16": "16-mixed", "32": "32-true", "64": "64-true"}


@dataclass(frozen=True, kw_only=True)
class HardwareOptions:
    """Hardware"""

    accelerator: ClassEntry = "auto"
    """gpu, cpu, or auto for the GPUs if there are any. With gpu, a missing driver gives an error instead of a very slow
    run. On a Mac, auto is the CPU; gpu or mps selects its GPU."""
    devices: list[int] | int | str = "auto"
    """How many GPUs of each machine to use, or which, as in [0, 2]; auto is all. With target_batch_size set, more GPUs
    give the same result sooner. On a CPU it is the number of processes."""
    num_nodes: int = 1
    """The number of machines. Each runs the same command, and gradients cross the network in every step."""
    join_timeout: PositiveInt = 300
    """How many seconds a multi-node run waits for all nodes to start. Building the dataset does not count."""
    strategy: ClassEntry = "auto"
    """The distributed strategy. With auto or ddp each device holds the whole model. If that does not fit, try
    deepspeed_stage_1, deepspeed_stage_2, then deepspeed_stage_3 or fsdp: each shards more and communicates more.
    deepspeed_stage_2_offload and deepspeed_stage_3_offload also use CPU memory, and so help on one GPU too. See
    docs/scaling.md."""
    sequence_parallel: PositiveInt | Literal["auto"] = "auto"
    """Sequence parallelism: how many devices share each sample, a segment each, with an exact gradient. It must divide
    the number of devices. auto splits samples when that is faster, as with fewer long samples than devices."""
    precision: int | str = "bf16"
    """The dtype of matmuls. Keep bf16; a GPU without it, such as a T4, falls back to 16 (fp16 with loss scaling). With
    both, trained weights, the state and gradients stay in fp32. 32 is more exact, slower and larger; 64 is for checks.
    A CPU falls back to 32 from 16, and from bf16 if it lacks those instructions. Each fallback prints a warning."""
    grad_accum_dtype: Literal["fp32", "16-bit"] = "fp32"
    """The dtype in which DeepSpeed accumulates gradients. 16-bit halves their memory, but long sums lose small terms to
    rounding. Try it only if a run almost fits."""


@dataclass(frozen=True, kw_only=True)
class LengthOptions:
    """The length of the run"""

    max_epochs: int | None = None
    """Stop after this many passes over the training rows. Start with 1, or 2 to 3 on little data; after too many,
    validation/loss rises. -1 sets no limit, and null is 1000 unless max_steps or max_time is set."""
    max_steps: int = -1
    """Stop after this many optimizer steps; -1 sets no limit. The first limit that is met ends the run, and the
    learning rate's decay with it. Try 20 to see that a config works."""
    max_time: dict[str, int] | str | None = None
    """Save and stop after this much training, as in "00:12:00:00" (days, hours, minutes, seconds). The learning rate
    schedule ignores it, so set max_steps too."""


@dataclass(frozen=True, kw_only=True)
class BatchOptions:
    """Samples per step"""

    target_batch_size: Annotated[int, Range("at least 1, or -1", lambda value: value >= 1 or value == -1)] = -1
    """The global batch size: samples per optimizer step, rounded down to a multiple of the device count unless it is
    smaller. Gradient accumulation is automatic, so a larger batch gives fewer, steadier updates in the same memory.
    Start with 32 to fine-tune, and a few hundred to pre-train. -1 leaves it to accumulate_grad_batches."""
    target_batch_tokens: PositiveInt | None = None
    """The global batch size in tokens, for very mixed lengths; target_batch_size must then be -1. Each step takes whole
    samples up to this many tokens, on any hardware, or one longer sample. Try 65536 to fine-tune."""
    microbatch_size: PositiveInt | Literal["auto"] = "auto"
    """How many segments of ctx_len tokens a device computes in one pass. More keep a GPU busier and need more memory;
    with target_batch_size set, the result is the same. auto takes the fastest number that fits, and never changes the
    batch. With dropout, whose masks depend on it, auto is 1."""
    accumulate_grad_batches: PositiveInt = 1
    """Gradient accumulation steps, instead of target_batch_size, for configs from other trainers. A step has this x
    microbatch_size (1 for auto) x devices samples, so the result changes with the hardware."""
    strict_batch_size: bool = False
    """Stop, instead of rounding, if the devices do not divide target_batch_size, so that runs stay comparable."""
    use_distributed_sampler: bool = False
    """Has no effect: samples are always sharded over the devices exactly once."""


@dataclass(frozen=True, kw_only=True)
class GuardOptions:
    """Guarding against bad steps"""

    gradient_clip_val: NonNegativeFloat | None = None
    """Gradient clipping: scale a larger gradient down to this norm; 0 is off. Start with 1.0, and lower it if the loss
    has spikes. null is 1.0 for RWKV-7, as in RWKV-LM, and 0 for the older generations."""
    gradient_clip_algorithm: str | None = None
    """norm (the default) keeps the gradient's direction. value clips each element, but not under DeepSpeed."""
    max_nonfinite_steps: PositiveInt = 3
    """A step whose loss or gradient is NaN or infinite is skipped, and this many in a row end the run. Before you raise
    it, try a lower learning rate."""


@dataclass(frozen=True, kw_only=True)
class ValidationOptions:
    """Validation"""

    val_check_interval: int | float | dict[str, int] | str | None = None
    """Validate every N steps, or at a fraction of an epoch, such as 0.25; null is after each epoch. Try 500 on long
    epochs; training waits meanwhile. The last planned step is validated too."""
    check_val_every_n_epoch: int | None = 1
    """Validate only every N epochs, for very short epochs. With null, val_check_interval counts steps across epochs,
    and may be longer than one; a run shorter than that interval never validates."""
    limit_val_batches: int | float | None = None
    """Validate on only this many batches of val_batch_size, or a fraction of them, such as 0.1. 0 is none, and null is
    all. Try 20 if validation takes too long; its loss is then a rougher estimate."""
    val_batch_size: PositiveInt | None = None
    """The samples in each batch that limit_val_batches counts; it costs no memory. null is the training batch size, or
    32 with target_batch_tokens. Set it to validate on the same rows whatever the batch is."""
    val_microbatch_size: PositiveInt | None = None
    """microbatch_size for validation, which needs less memory. null is the same as in training; try twice that."""
    num_sanity_val_steps: int | None = None
    """Validation batches before the first step. null is a whole validation, logged as the baseline. 0 saves that time,
    and another number only tests that validation works."""


@dataclass(frozen=True, kw_only=True)
class LoggingOptions:
    """Logs and progress"""

    logger: bool | list[ClassEntry] | ClassEntry | None = None
    """A logger, or a list of them; false turns all logging off. Otherwise every run writes metrics.csv and run-id.json
    in lightning_logs/version_N, for `infctx plot`. For live charts add TensorBoardLogger, or {class_path: WandbLogger,
    init_args: {project: rwkv}} to upload to Weights & Biases; they need the tensorboard or wandb extra."""
    log_every_n_steps: int | None = None
    """Log metrics every N steps; null is 1. Try 10 or 50 on a long run, for smaller logs that may miss a spike."""
    default_root_dir: str | None = None
    """The directory for logs and checkpoints that have no path of their own. null is the run directory, or else the
    working directory. It is simpler to set run_name."""
    enable_progress_bar: bool | None = None
    """false hides the progress bar. Set it when the output goes to a file, which the bar would fill."""
    enable_model_summary: bool | None = None
    """true prints Lightning's table of layers at the start. The plan always shows the parameter counts."""


@dataclass(frozen=True, kw_only=True)
class SavingOptions:
    """Saving"""

    checkpoint_tiers: list[tuple[int, int]] | None = None
    """Pairs of [interval, last step], to study early learning: [[2, 10], [10, 100]] saves every 2 steps until step 10,
    then every 10 to the end of the run. All are kept unless a ModelCheckpoint sets save_top_k, so watch the disk."""
    checkpoint_ratio: float | None = None
    """Save at this fraction of the run: 0.1 gives ten checkpoints. They are kept like those of checkpoint_tiers."""
    callbacks: list[ClassEntry] | ClassEntry | None = None
    """Lightning callbacks: a class_path with its init_args, or a list of them. ModelCheckpoint sets when to save;
    without one, only the latest epoch is kept. The final step is always saved, also as last.ckpt. The flag
    --trainer.callbacks.init_args.KEY applies to the ModelCheckpoint, and adds one if there is none."""


@dataclass(frozen=True, kw_only=True)
class LightningOptions:
    """The other arguments of Lightning's Trainer, which its documentation explains"""

    fast_dev_run: bool | int = False
    min_epochs: int | None = None
    min_steps: int | None = None
    limit_train_batches: int | float | None = None
    limit_test_batches: int | float | None = None
    limit_predict_batches: int | float | None = None
    overfit_batches: int | float = 0.0
    enable_checkpointing: bool | None = None
    deterministic: bool | Literal["warn"] | None = None
    benchmark: bool | None = None
    inference_mode: bool = True
    profiler: ClassEntry | None = None
    detect_anomaly: bool = False
    barebones: bool = False
    plugins: list[ClassEntry] | ClassEntry | None = None
    sync_batchnorm: bool = False
    reload_dataloaders_every_n_epochs: int = 0
    enable_autolog_hparams: bool = True
    model_registry: str | None = None


@dataclass(frozen=True, kw_only=True)
class TrainerOptions(
    HardwareOptions,
    LengthOptions,
    BatchOptions,
    GuardOptions,
    ValidationOptions,
    LoggingOptions,
    SavingOptions,
    LightningOptions,
):
    """Every key under `trainer:`."""

    def __post_init__(self) -> None:
        check_groups("trainer.", TrainerOptions, self)
        unset = {"target_batch_size": -1, "target_batch_tokens": None, "accumulate_grad_batches": 1}
        if len(given := [key for key in unset if getattr(self, key) != unset[key]]) > 1:
            first, second = (f"trainer.{key} ({getattr(self, key)})" for key in given[:2])
            remedy = " or ".join(f"trainer.{key} to {unset[key] or 'null'}" for key in given[:2])
            raise UserError(f"{first} and {second} both set the batch size. Set {remedy}.")
        if self.clip_algorithm not in ("norm", "value"):
            refuse("trainer.gradient_clip_algorithm", self.clip_algorithm, "norm or value")
        for key in ("val_check_interval", "check_val_every_n_epoch"):
            if getattr(self, key) == 0:
                raise UserError(f"trainer.{key} is 0. To turn validation off, set trainer.limit_val_batches to 0.")

    @property
    def samples_per_microbatch(self) -> int:
        """The factor of `accumulate_grad_batches`. The batch must not depend on the memory, so `auto` counts as 1."""
        return 1 if self.microbatch_size == "auto" else self.microbatch_size

    @property
    def clip_algorithm(self) -> str:
        return (self.gradient_clip_algorithm or "norm").lower()


CHECKPOINT_HELP = {
    "dirpath": "Where to save. null is the run directory's checkpoints/, or else one beside the logs.",
    "every_n_train_steps": "Save every N steps. A crash loses the steps since the last save, and each save pauses "
    "training, so aim at a few saves an hour.",
    "train_time_interval": 'Save at a time interval instead, such as "0:30:00". Set only one of the three intervals.',
    "every_n_epochs": "Save every N epochs instead; 1 if no interval is set. Give 0 with checkpoint_tiers or "
    "checkpoint_ratio, to save only at their steps.",
    "save_top_k": "How many to keep: the best by monitor, or else the latest. Try 3; -1 keeps all, and fills the disk.",
    "monitor": "The metric that ranks checkpoints: step keeps the latest, and validation/loss the best.",
    "mode": "Whether the highest or the lowest of monitor is best: max for step, min for a loss.",
    "save_last": "Also name the latest checkpoint last.ckpt, so that export finds it during the run. It takes no "
    "more space while that step is also kept under its own name.",
    "save_weights_only": "Leave out the optimizer's state, two thirds of the size. It then exports, but cannot resume.",
}
"""The main `init_args` of a ModelCheckpoint in `callbacks`."""


def read_precision(configured: object) -> str:
    """Return a key of LIGHTNING_NAMES, from either spelling."""
    text = "bf16" if configured is None else str(configured)
    for name, long_name in LIGHTNING_NAMES.items():
        if text in (name, long_name):
            return name
    why = " Weights of 16 bits would round small updates away." if text.endswith("16-true") else ""
    raise UserError(f"trainer.precision is {configured!r}; it must be one of {', '.join(LIGHTNING_NAMES)}.{why}")
