"""The keys under `trainer:`: ours and those of Lightning's Trainer. One Lightning batch is one optimizer step."""

from dataclasses import dataclass
from typing import Any, Literal

from infctx.errors import UserError

ClassEntry = dict[str, Any] | str
"""A class to instantiate: its name, or a mapping with its `class_path` and `init_args`."""

CLASS_KEYS = ("accelerator", "strategy", "logger", "callbacks", "plugins", "profiler")
"""The keys that take such entries."""


@dataclass(frozen=True, kw_only=True)
class HardwareOptions:
    """Hardware"""

    accelerator: ClassEntry = "auto"
    """The kind of device: gpu, cpu, or auto for the GPUs if there are any. Write gpu to get an error instead of a very
    slow run when the driver is missing. On a Mac, auto is the CPU; gpu or mps selects its GPU."""
    devices: list[int] | int | str = "auto"
    """How many GPUs of each machine to use, or which, as in [0, 2]; auto is all. With target_batch_size set, more GPUs
    give the same result sooner. On a CPU it is the number of processes."""
    num_nodes: int = 1
    """The number of machines, each of which runs the same command. Raise it only when one is too slow: gradients then
    cross the network in every step."""
    join_timeout: int = 300
    """How many seconds a multi-node run waits for all nodes to start before it fails. Building the dataset does not
    count. Raise it if nodes start slowly."""
    strategy: ClassEntry = "auto"
    """The distributed strategy. With auto or ddp each device holds the whole model, which communicates least. If that
    does not fit, try deepspeed_stage_1, deepspeed_stage_2, then deepspeed_stage_3 or fsdp: each shards more and
    communicates more. deepspeed_stage_2_offload and deepspeed_stage_3_offload also offload to CPU memory, and so help
    on one GPU too. See docs/scaling.md."""
    sequence_parallel: int | Literal["auto"] = "auto"
    """Sequence parallelism: how many devices share each sample. They each take one segment of it at a time, and the
    gradient stays exact. The number must divide the number of devices. auto splits samples when that ends a step
    sooner, as with fewer long samples than devices. 1 keeps each sample on one device."""
    precision: int | str = "bf16"
    """The dtype of matmuls. Keep bf16; a GPU without it, such as a T4, falls back to 16, which is fp16 with loss
    scaling. Both are mixed precision: trained weights, the state and gradients stay in fp32. 32 is more exact and needs
    more time and memory, and 64 is for checks. A CPU uses 32 in place of 16, and in place of bf16 if it lacks bf16
    instructions. Each fallback prints a warning."""
    grad_accum_dtype: Literal["fp32", "16-bit"] = "fp32"
    """The dtype in which DeepSpeed accumulates gradients. 16-bit halves their memory, but small terms are lost to
    rounding in long sums. Try it only if a run almost fits."""


@dataclass(frozen=True, kw_only=True)
class LengthOptions:
    """The length of the run"""

    max_epochs: int | None = None
    """Stop after this many epochs, which are passes over the training rows. Start with 1, or 2 to 3 on little data;
    after too many the model recites the rows and validation/loss rises. -1 sets no limit, and null is 1000 unless
    max_steps or max_time is set."""
    max_steps: int = -1
    """Stop after this many optimizer steps; -1 sets no limit. The first limit that is met ends the run, and the
    learning rate's decay ends with it. Try 20 to see that a config works."""
    max_time: dict[str, int] | str | None = None
    """Save and stop after this much training, as in "00:12:00:00" (days, hours, minutes, seconds). Use it on a fixed
    budget. The learning rate schedule ignores it, so set max_steps too."""


@dataclass(frozen=True, kw_only=True)
class BatchOptions:
    """Samples per step"""

    target_batch_size: int = -1
    """The global batch size: samples per optimizer step over all devices, rounded down to a multiple of the device
    count unless it is smaller than that. Gradient accumulation is automatic, so a larger batch gives steadier, fewer
    updates and needs no more memory. Start with 32 to fine-tune, and a few hundred to pre-train. -1 leaves it to
    accumulate_grad_batches."""
    target_batch_tokens: int | None = None
    """The global batch size in tokens, for data of very mixed lengths: each step takes whole samples up to this many
    tokens, on any hardware. A longer sample is a step by itself. Try 65536 to fine-tune. It replaces
    target_batch_size, which must then be -1."""
    microbatch_size: int | Literal["auto"] = "auto"
    """How many segments of ctx_len tokens a device computes in one pass. A larger value keeps a GPU busier and needs
    more memory; with target_batch_size set, the result stays the same. auto takes the fastest number that fits, and
    never changes the batch. With dropout, whose masks depend on it, auto is 1."""
    accumulate_grad_batches: int = 1
    """Gradient accumulation steps, as an alternative to target_batch_size for configs from other trainers. A step has
    this x microbatch_size (1 for auto) x devices samples, so the result changes with the hardware. Setting both is an
    error."""
    strict_batch_size: bool = False
    """Stop with an error, instead of rounding, if the devices do not divide target_batch_size. Turn it on when runs on
    different machines must be comparable."""
    use_distributed_sampler: bool = False
    """Has no effect: samples are always sharded over the devices exactly once."""


@dataclass(frozen=True, kw_only=True)
class GuardOptions:
    """Guarding against bad steps"""

    gradient_clip_val: float | None = None
    """Gradient clipping: scale a step's gradient down to this norm when it is larger, which limits the harm of one bad
    batch. Start with 1.0, and lower it if the loss has spikes. 0 turns clipping off. null is 1.0 for RWKV-7, as in
    RWKV-LM, and 0 for the older generations."""
    gradient_clip_algorithm: str | None = None
    """norm (the default) keeps the gradient's direction. value clips each element separately, and is not available
    under DeepSpeed. Rarely changed."""
    max_nonfinite_steps: int = 3
    """A step whose loss or gradient is NaN or infinite is skipped, and this many in a row end the run. Before you raise
    it, try a lower learning rate."""


@dataclass(frozen=True, kw_only=True)
class ValidationOptions:
    """Validation"""

    val_check_interval: int | float | dict[str, int] | str | None = None
    """Measure the loss on the test rows every N steps, or at a fraction of an epoch, as in 0.25 for four times per
    epoch. null validates at the end of each epoch. Try 500 on long epochs; training waits meanwhile. The last planned
    step is validated too."""
    check_val_every_n_epoch: int | None = 1
    """Validate only every N epochs, which saves time if epochs are very short. With null, val_check_interval counts
    steps across epochs, and may be longer than an epoch; a run shorter than that interval never validates."""
    limit_val_batches: int | float | None = None
    """Validate on only this many batches of val_batch_size, or this fraction of them, as in 0.1. Try 20 if validation
    takes too long; its loss is then a rougher estimate. 0 turns it off, and null is all."""
    val_batch_size: int | None = None
    """Samples per validation batch, which is what limit_val_batches counts. null is the training batch size, or 32
    with target_batch_tokens. Set it to validate on the same rows whatever the batch is; it costs no memory."""
    val_microbatch_size: int | None = None
    """microbatch_size for validation, which stores no activations and so needs less memory. null is the same as in
    training. Try twice that if validation takes long."""
    num_sanity_val_steps: int | None = None
    """Validation batches to run before the first step. null is a whole validation, which is logged as the baseline that
    later ones compare with. 0 saves that time, and another number only tests that validation works."""


@dataclass(frozen=True, kw_only=True)
class LoggingOptions:
    """Logs and progress"""

    logger: bool | list[ClassEntry] | ClassEntry | None = None
    """Where metrics are logged. Every run writes lightning_logs/version_N/metrics.csv, and beside it run-id.json, which
    `infctx plot` uses to join the logs of a resumed run. For live charts, add TensorBoardLogger, or {class_path:
    WandbLogger, init_args: {project: rwkv}} to upload to Weights & Biases; they need the tensorboard or wandb extra. A
    list gives several loggers, and false turns all logging off."""
    log_every_n_steps: int | None = None
    """Log metrics every N steps; null is every step. Try 10 or 50 on a very long run, for smaller logs that may miss a
    spike."""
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
    """Pairs of [interval, last step], as in [[2, 10], [10, 100]]: save every 2 steps until step 10, then every 10. The
    last interval continues to the end of the run. Use it to study how a model learns early on. All these checkpoints
    are kept unless a ModelCheckpoint sets save_top_k, so watch the disk."""
    checkpoint_ratio: float | None = None
    """Save at this interval, as a fraction of the run: 0.1 gives ten checkpoints. They are kept like those of
    checkpoint_tiers."""
    callbacks: list[ClassEntry] | ClassEntry | None = None
    """Lightning callbacks, as one class_path with its init_args or a list of them. ModelCheckpoint sets when
    checkpoints are saved; without one, only the latest epoch's is kept. The final step is always saved, also as
    last.ckpt. The flag --trainer.callbacks.init_args.KEY applies to the ModelCheckpoint, and adds one if there is
    none."""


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
        if self.target_batch_size < 1 and self.target_batch_size != -1:
            raise UserError(f"trainer.target_batch_size is {self.target_batch_size}; it must be at least 1, or -1.")
        sizes = ("microbatch_size", "accumulate_grad_batches", "val_batch_size", "val_microbatch_size")
        for key in (*sizes, "max_nonfinite_steps", "join_timeout", "sequence_parallel", "target_batch_tokens"):
            if isinstance(value := getattr(self, key), int) and value < 1:
                raise UserError(f"trainer.{key} is {value}; it must be at least 1.")
        if self.target_batch_size > 0 and self.accumulate_grad_batches > 1:
            raise UserError(
                f"trainer.target_batch_size ({self.target_batch_size}) and trainer.accumulate_grad_batches "
                f"({self.accumulate_grad_batches}) both set the batch size. "
                "Keep target_batch_size and remove the other."
            )
        if self.target_batch_tokens and (self.target_batch_size > 0 or self.accumulate_grad_batches > 1):
            key, unset = ("target_batch_size", -1) if self.target_batch_size > 0 else ("accumulate_grad_batches", 1)
            raise UserError(
                f"trainer.target_batch_tokens and trainer.{key} both set the batch size. "
                f"To count tokens, set trainer.{key} to {unset}."
            )
        if not (self.gradient_clip_val or 0) >= 0:
            raise UserError(f"trainer.gradient_clip_val is {self.gradient_clip_val}; it must be 0 or more, or null.")
        if self.clip_algorithm not in ("norm", "value"):
            raise UserError(f"trainer.gradient_clip_algorithm is {self.clip_algorithm!r}; it must be norm or value.")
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
    "dirpath": "The directory for checkpoints. null is the run directory's checkpoints/, or else one beside the logs. "
    "Leave it unset if you use run_name.",
    "every_n_train_steps": "Save every N steps. A crash loses the steps since the last save, and each save pauses "
    "training, so aim at a few saves an hour.",
    "train_time_interval": 'Save at a time interval instead, as in "0:30:00" for every half hour. Use it when you '
    "do not know how long a step takes. Only one of the three intervals may be set.",
    "every_n_epochs": "Save every N epochs instead; 1 if no interval is set. Give 0 with checkpoint_tiers or "
    "checkpoint_ratio, to save only at their steps.",
    "save_top_k": "How many checkpoints to keep: the best by monitor, or without one the latest. -1 keeps all, which "
    "can fill the disk. Start with 3.",
    "monitor": "The metric that ranks checkpoints: step keeps the latest, and validation/loss the best.",
    "mode": "Whether the highest or the lowest of monitor is best: max for step, min for a loss.",
    "save_last": "Also name the latest checkpoint last.ckpt, so that export finds it during the run. It takes no "
    "more space while that step is also kept under its own name.",
    "save_weights_only": "Leave out the optimizer's state. A checkpoint is then a third of the size and can be "
    "exported, but not resumed.",
}
"""The main `init_args` of a ModelCheckpoint in `callbacks`."""
