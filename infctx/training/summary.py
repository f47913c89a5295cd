"""The plan that a run prints before it starts."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from infctx.bptt.examples import training_windows
from infctx.config.data import DataOptions
from infctx.config.model import ModelOptions
from infctx.console import counted, printable
from infctx.data.store.dataset import Split

if TYPE_CHECKING:
    from infctx.training.module import RWKVModule

_PRECISION_NAMES = {"bf16-mixed": "bf16-mixed", "16-mixed": "fp16-mixed", "32-true": "fp32", "64-true": "fp64"}
_MANY_SEGMENTS = 4


def describe_run(module: Any) -> str:
    """`module` is an RWKVModule that has been set up."""
    trainer, options = module.trainer, module.options
    datamodule = trainer.datamodule
    devices = f"{trainer.world_size} x {trainer.strategy.root_device.type}"
    if trainer.world_size > 1 or module.is_sharded:
        devices += f", {getattr(trainer.strategy, 'strategy_name', 'ddp')}"
    tokenizer = f", {datamodule.data.tokenizer} tokenizer" if datamodule.data.tokenizer else ""
    is_compiled = getattr(module, "is_compiled", False)
    kernels = [f"WKV backend {module.backend.wkv.name}, compiled" if is_compiled else str(module.backend)]
    if trainer.compute_dtype.itemsize == 2 and not module.is_sharded:
        is_once = module.keeps_weight_copies and not is_compiled
        kernels.append("weights cast once a step" if is_once else "weights cast in each pass")
    lines = {
        "Model": f"{module.model.spec}",
        "Parameters": module.tuning,
        "Weights": trainer.ckpt_path or options.load_model,
        "Hardware": f"{devices}, precision {_PRECISION_NAMES[trainer.precision]}",
        "Kernels": ", ".join(kernels),
        "Data": f"{_describe_origin(datamodule.options)}{tokenizer}",
        "Test rows": _describe_split(datamodule.data.test),
    }
    if trainer.state.fn == "fit":
        train, keeper = getattr(datamodule.data, "train", None), trainer.checkpoint_keeper
        if train is None:
            rows = f"streamed, {'shuffled as they come' if datamodule.shuffles else 'in order'}"
        else:
            rows = f"{_describe_split(train)}, {'shuffled each epoch' if datamodule.shuffles else 'in saved order'}"
        length = module.schedules.length
        lines |= {
            "Train rows": rows,
            "Batch": _describe_batch(trainer),
            "Segments": f"{trainer.microbatch_size} x {options.ctx_len:,} tokens; {_describe_gradient(options)}",
            "Traffic": "" if train is None else _describe_traffic(module, train),
            "Shortcuts": "" if train is None else _describe_shortcuts(train, options),
            "Lengths": length if length and trainer.global_step < length.steps else "",
            "Steps": _describe_steps(trainer, module.total_steps, trainer.steps_per_epoch(datamodule.rows_per_epoch)),
            "Tokens": "" if train is None else _describe_tokens(train, trainer, module.total_steps),
            "Rate": module.schedules.followed.describe(trainer.global_step),
            "Optimizer": _describe_optimizer(module),
            "Seed": f"{module.record.seed}{' (from the checkpoint)' if trainer.ckpt_path else ''}",
            "Checkpoints": keeper.folder if keeper else "none will be saved",
        }
    lines["Logs"] = ", ".join(logger.log_dir or type(logger).__name__ for logger in trainer.loggers)
    return as_table(lines)


def as_table(lines: Mapping[str, object]) -> str:
    rows = (f"{label + ':':<13}{text}".replace("\n", "\n" + " " * 13) for label, text in lines.items() if text)
    return printable("\n".join(rows))


def _describe_origin(options: DataOptions) -> str:
    if options.streaming:
        return f"{options.source} {options.source_data_dir or ''}".strip()
    return str(options.datapack_config_path or options.data_path)


def _describe_split(split: Split) -> str:
    if len(split) == 0:
        return "none, so there is no validation"
    return f"{len(split):,} with {split.tokens:,} tokens ({split.targets:,} trained), longest {split.lengths.max():,}"


def _describe_batch(trainer: Any) -> str:
    samples, devices = trainer.samples_per_step, trainer.world_size
    step, each = f"{counted(samples, 'sample')} a step", counted(devices, "device")
    if trainer.target_batch_size < 1:
        return (
            f"{step} = {trainer.accumulation} accumulate_grad_batches x "
            f"{trainer.microbatch_size} microbatch_size x {each}"
        )
    rounded = f" (target_batch_size is {trainer.target_batch_size:,})" if samples != trainer.target_batch_size else ""
    return f"{step} = {samples // devices:,} per device x {each}{rounded}"


def _describe_optimizer(module: "RWKVModule") -> str:
    trainer, name = module.trainer, module.record.optimizer
    clipping = f"clipped to {trainer.clip_algorithm} {trainer.clip_value:g}" if trainer.clip_value else "not clipped"
    return f"{name if module.options.optimizer else f'{name} with adam_eps {module.adam_eps:g}'}, gradient {clipping}"


def _describe_gradient(options: ModelOptions) -> str:
    if not options.bptt_learning:
        return "longer samples whole (bptt_learning is false)"
    if options.bptt_truncated_learning:
        return "the gradient is TRUNCATED at their boundaries"
    if options.bptt_learning_range > 0:
        return f"exact gradient over each sample's last {options.bptt_learning_range * options.ctx_len:,} tokens"
    return "exact gradient over whole samples"


def _describe_traffic(module: "RWKVModule", train: Split) -> str:
    """Advise a run that exchanges the whole model, or its gradient, many times a step."""
    trainer, stage = module.trainer, getattr(module.trainer.strategy, "stage", None)
    has_small_gradient = module.tuning.leaves_out_base
    if trainer.world_size == 1 or not module.is_sharded or stage == 1 or (stage == 2 and has_small_gradient):
        return ""
    tokens = train.tokens * min(1, trainer.samples_per_step / len(train)) / trainer.world_size
    rows = min(trainer.microbatch_size, trainer.samples_per_step // trainer.world_size)
    segments = round(tokens / (rows * module.options.ctx_len))
    if segments < _MANY_SEGMENTS or not module.options.bptt_learning:
        return ""
    what = "reduces the whole gradient" if stage == 2 else "gathers all the weights"
    return (
        f"each device runs about {segments:,} segments a step, and {what} for each.\n"
        "If memory allows, raise microbatch_size or ctx_len, or use deepspeed_stage_1, which communicates once a step."
    )


def _describe_shortcuts(train: Split, options: ModelOptions) -> str:
    kept, burn_in = training_windows(train.lengths, options)
    effects = {
        "cutoffs discard {tokens:,} tokens of {rows:,} rows": train.lengths - kept,
        "{tokens:,} leading tokens of {rows:,} rows only build the state": burn_in,
    }
    return "; ".join(
        text.format(tokens=int(tokens.sum()), rows=int((tokens > 0).sum()))
        for text, tokens in effects.items()
        if tokens.any()
    )


def _describe_steps(trainer: Any, total: int | None, per_epoch: int) -> str:
    length = "until stopped" if total is None else f"{total:,} in all"
    resumed = f", resuming after step {trainer.global_step:,}" if trainer.global_step else ""
    return f"{length}, {per_epoch:,} per epoch{resumed}"


def _describe_tokens(train: Split, trainer: Any, total_steps: int | None) -> str:
    """Of the rows as they are saved, before any shortcut."""
    per_epoch = trainer.steps_per_epoch(len(train))
    per_step = train.tokens * min(1, per_epoch * trainer.samples_per_step / len(train)) / per_epoch
    in_all = "" if total_steps is None else f", {per_step * total_steps:,.0f} in all"
    return f"about {per_step:,.0f} a step{in_all}"
