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
    slow run when the driver is missing. On a Mac, auto is the CPU; gpu or mps takes its GPU."""
    devices: list[int] | int | str = "auto"
    """How many GPUs of each machine to use, or which, as in [0, 2]; auto is all. More finish a step sooner and, with
    target_batch_size set, give the same result. On a CPU it is the number of processes."""
    num_nodes: int = 1
    """The number of machines, each of which runs the same command. Raise it only when one is too slow: gradients then
    cross the network in every step."""
    join_timeout: int = 300
    """Seconds that a run on several nodes waits for all of them to start, so that one which fails at once does not keep
    the others waiting. Building the data does not count. Raise it if nodes start slowly."""
    strategy: ClassEntry = "auto"
    """How devices share the work. With auto or ddp each holds the whole model, which communicates least. If that does
    not fit, try deepspeed_stage_1, deepspeed_stage_2, then deepspeed_stage_3 or fsdp: each shards more and communicates
    more. deepspeed_stage_2_offload and deepspeed_stage_3_offload also use the host's memory, and so help on one GPU
    too. See docs/scaling.md."""
    precision: int | str = "bf16"
    """The number format of matmuls. Keep bf16; a GPU without it, such as a T4, gets 16, which is fp16 with loss
    scaling. Both keep the trained weights, the state and the gradients in 32 bits. 32 is finer and needs more time and
    memory, and 64 is for checks. A CPU gets 32 in place of 16, and of bf16 if it lacks the instructions. Each such
    change gets a warning."""
    grad_accum_dtype: Literal["fp32", "16-bit"] = "fp32"
    """Under DeepSpeed, what a step's gradient is added up in. 16-bit halves its memory, but long sums lose small terms.
    Try it only if a run just fails to fit."""


@dataclass(frozen=True, kw_only=True)
class LengthOptions:
    """The length of the run"""

    max_epochs: int | None = None
    """Stop after this many epochs, which are passes over the training rows. Start with 1, or 2 to 3 on little data;
    after too many the model recites the rows and validation/loss rises. -1 sets no limit, and null is 1000 unless
    max_steps or max_time is set."""
    max_steps: int = -1
    """Stop after this many steps, which are updates of the weights; -1 sets no limit. The first limit that is met ends
    the run, and the learning rate's decay is fitted to it. Try 20 to see that a config works."""
    max_time: dict[str, int] | str | None = None
    """Save and stop after this much training, as in "00:12:00:00" (days, hours, minutes, seconds). Use it on a fixed
    budget. The learning rate's decay does not know of it, so set max_steps too."""


@dataclass(frozen=True, kw_only=True)
class BatchOptions:
    """Samples per step"""

    target_batch_size: int = -1
    """Samples per optimizer step over all devices, rounded down to a multiple of their number (at least one each). More
    gives steadier and fewer updates, and needs no more memory. Start with 32 to fine-tune, and a few hundred to
    pre-train. -1 leaves it to accumulate_grad_batches."""
    microbatch_size: int = 1
    """How many segments of ctx_len tokens a device computes side by side. More keeps a GPU busier and needs more
    memory: start with 1, and double it while that fits. With target_batch_size set, the result stays the same."""
    accumulate_grad_batches: int = 1
    """Instead of target_batch_size, for configs from other trainers: a step has this x microbatch_size x devices
    samples, so the result then changes with the hardware. Setting both is an error."""
    strict_batch_size: bool = False
    """Stop with an error, instead of rounding, if the devices do not divide target_batch_size. Turn it on when runs on
    different machines must be comparable."""
    use_distributed_sampler: bool = False
    """Has no effect: samples are always sharded over the devices exactly once."""


@dataclass(frozen=True, kw_only=True)
class GuardOptions:
    """Guarding against bad steps"""

    gradient_clip_val: float | None = None
    """Scale a step's gradient down to this size (norm) when it is larger, so that one odd batch cannot wreck the model.
    Start with 1.0, and lower it if the loss has spikes. 0 does not clip. null is 1.0 for RWKV-7, as in RWKV-LM, and 0
    for the older generations."""
    gradient_clip_algorithm: str | None = None
    """norm (the default) keeps the gradient's direction. value limits each entry on its own, and is not available under
    DeepSpeed. Rarely changed."""
    max_nonfinite_steps: int = 3
    """A step whose loss or gradient is NaN or infinite is skipped, and this many in a row end the run. Before you raise
    it, try a lower learning rate: skipped steps teach nothing."""


@dataclass(frozen=True, kw_only=True)
class ValidationOptions:
    """Validation"""

    val_check_interval: int | float | dict[str, int] | str | None = None
    """Validate, which is to measure the loss on the test rows, every N steps, or after each such fraction of an epoch,
    as in 0.25. null is at the end of each epoch. Try 500 on long epochs; training waits meanwhile. The last planned
    step is validated too."""
    check_val_every_n_epoch: int | None = 1
    """Validate only every N epochs, which saves time if epochs are very short. With null, val_check_interval counts
    steps across epochs, and may be longer than one; a run shorter than it never validates."""
    limit_val_batches: int | float | None = None
    """Validate on only this many batches of val_batch_size, or this fraction of them, as in 0.1. Try 20 if validation
    takes too long; its loss is then a rougher estimate. 0 turns it off, and null is all."""
    val_batch_size: int | None = None
    """Samples per validation batch, which is what limit_val_batches counts. null is a training step's. Set it to
    validate on the same rows whatever the training batch is; it costs no memory."""
    val_microbatch_size: int | None = None
    """microbatch_size for validation, which keeps nothing for a backward pass and so has memory to spare. null is the
    same as in training. Try twice that if validation takes long."""
    num_sanity_val_steps: int | None = None
    """Validation batches to run before training; null is none. Try 2 to learn at once whether validation fits in
    memory."""


@dataclass(frozen=True, kw_only=True)
class LoggingOptions:
    """Logs and progress"""

    logger: bool | list[ClassEntry] | ClassEntry | None = None
    """Where metrics go. Every run writes lightning_logs/version_N/metrics.csv. For live charts, give TensorBoardLogger,
    or {class_path: WandbLogger, init_args: {project: rwkv}}, which uploads them to Weights & Biases; they need the
    tensorboard or wandb extra. A list gives several, and false writes no logs."""
    log_every_n_steps: int | None = None
    """Log metrics every N steps; null is every step. Try 10 or 50 on a very long run, for smaller logs that may miss a
    spike."""
    default_root_dir: str | None = None
    """Where logs and checkpoints go that nothing else places. null is the run directory, or else the working directory.
    It is simpler to set run_name."""
    enable_progress_bar: bool | None = None
    """false hides the progress bar. Set it when the output goes to a file, which the bar would fill."""
    enable_model_summary: bool | None = None
    """true prints Lightning's table of layers at the start. The plan has the parameter counts in any case."""


@dataclass(frozen=True, kw_only=True)
class SavingOptions:
    """Saving"""

    checkpoint_tiers: list[tuple[int, int]] | None = None
    """Save every N steps until that step, as in [[2, 10], [10, 100], [1000, 400000]]; the last tier goes on to the end.
    Use it to study how a model learns early on. Mind the disk: unless a ModelCheckpoint states a save_top_k, all are
    kept."""
    checkpoint_ratio: float | None = None
    """Save after each such fraction of the run, so that 0.1 gives ten checkpoints however long it is. They are kept
    like those of checkpoint_tiers."""
    callbacks: list[ClassEntry] | ClassEntry | None = None
    """Lightning callbacks, as one class_path with its init_args or a list of them. ModelCheckpoint saves the run;
    without one, the latest epoch is kept. The end of the run is always saved, also as last.ckpt. The flag
    --trainer.callbacks.init_args.KEY reaches the ModelCheckpoint, and adds one if there is none."""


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
        for key in (*sizes, "max_nonfinite_steps", "join_timeout"):
            if (value := getattr(self, key)) is not None and value < 1:
                raise UserError(f"trainer.{key} is {value}; it must be at least 1.")
        if self.target_batch_size > 0 and self.accumulate_grad_batches > 1:
            raise UserError(
                f"trainer.target_batch_size ({self.target_batch_size}) and trainer.accumulate_grad_batches "
                f"({self.accumulate_grad_batches}) both set the batch size. "
                "Keep target_batch_size and remove the other."
            )
        if not (self.gradient_clip_val or 0) >= 0:
            raise UserError(f"trainer.gradient_clip_val is {self.gradient_clip_val}; it must be 0 or more, or null.")
        if self.clip_algorithm not in ("norm", "value"):
            raise UserError(f"trainer.gradient_clip_algorithm is {self.clip_algorithm!r}; it must be norm or value.")
        for key in ("val_check_interval", "check_val_every_n_epoch"):
            if getattr(self, key) == 0:
                raise UserError(f"trainer.{key} is 0. To turn validation off, set trainer.limit_val_batches to 0.")

    @property
    def clip_algorithm(self) -> str:
        return (self.gradient_clip_algorithm or "norm").lower()


CHECKPOINT_HELP = {
    "dirpath": "The directory for checkpoints. null is the run directory's checkpoints/, or else one beside the logs. "
    "Remove it if run_name is to place them.",
    "every_n_train_steps": "Save every N steps. A crash loses the steps since the last save, and each save pauses "
    "training, so aim at a few saves an hour.",
    "train_time_interval": 'Save by the clock instead, as in "0:30:00" for every half hour. Use it when you do not '
    "know how long a step takes. Only one of the three intervals may be set.",
    "every_n_epochs": "Save every N epochs instead; 1 if no interval is set. Give 0 with checkpoint_tiers or "
    "checkpoint_ratio, to save only when they say.",
    "save_top_k": "How many checkpoints to keep: the best by monitor, or without one the latest. -1 keeps all, which "
    "can fill the disk. Start with 3.",
    "monitor": "What ranks the checkpoints: step to keep the latest, or validation/loss to keep those that do best on "
    "the test rows.",
    "mode": "Whether the highest or the lowest of monitor is best: max for step, min for a loss.",
    "save_last": "Give each save the name last.ckpt too, so that export finds the latest during the run. It takes no "
    "more space while that step is also kept under its own name.",
    "save_weights_only": "Leave out the optimizer's state. A checkpoint is then a third of the size and can be "
    "exported, but not resumed.",
}
"""The main `init_args` of a ModelCheckpoint in `callbacks`."""
