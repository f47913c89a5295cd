"""What a run prints: its plan before it starts, and how it ended or was stopped."""

import shlex
import signal
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice
from pathlib import Path

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Timer

from infctx.bptt.examples import training_windows
from infctx.bptt.split import choose_split
from infctx.config.load import Config
from infctx.config.model import ModelOptions
from infctx.console import counted, printable
from infctx.data.store.dataset import Split
from infctx.ops.backends import Backend
from infctx.training.callbacks.stock import why_stopped
from infctx.training.checkpoint.callback import CheckpointCallback
from infctx.training.lightning_compat import InfctxTrainer
from infctx.training.module import RWKVModule
from infctx.training.optimizer import optimizer_arguments
from infctx.training.run import Batch, Run
from infctx.training.workload import Sizes, configured, dependent_options, free_keys

_PRECISION_NAMES = {"bf16-mixed": "bf16-mixed", "16-mixed": "fp16-mixed", "32-true": "fp32", "64-true": "fp64"}
_MANY_SEGMENTS = 4
_STEPS_TO_PREVIEW = 100


class ShowPlan(Callback):
    """Prints the plan once the ranks have agreed on their kernels."""

    _is_shown = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._is_shown:
            self._is_shown, module, trainer = True, RWKVModule.of(pl_module), InfctxTrainer.of(trainer)
            module.print(describe_run(module.run, trainer, module.backend, module.sizes, module.keeps_weight_copies))

    on_validation_start = on_train_start


def describe_run(run: Run, trainer: InfctxTrainer, backend: Backend | None, sizes: Sizes, keeps_copies: bool) -> str:
    """Return the plan. The trainer only tells where the logs and the checkpoints go. A planned GPU has no backend."""
    hardware, options, data = run.hardware, run.config.model, run.data_options
    devices = f"{hardware.topology.world_size} x {hardware.device.type}"
    if hardware.topology.world_size > 1 or hardware.strategy.is_sharded:
        devices += f", {hardware.strategy.name}"
    origin = data.datapack_config_path or data.data_path
    if data.streaming:
        origin = f"{data.source} {data.source_data_dir or ''}".strip()
    tokenizer = f", {run.data.tokenizer} tokenizer" if run.data.tokenizer else ""
    kernels = [f"WKV backend {backend.wkv.name}, compiled" if run.compiles else str(backend)] if backend else []
    if hardware.may_keep_weight_copies:
        is_once = keeps_copies and not run.compiles
        kernels.append("weights cast once a step" if is_once else "weights cast in each pass")
    lines: dict[str, object] = {
        "Model": run.spec,
        "Parameters": run.start.tuning,
        "Weights": run.resumed.path if run.resumed else options.load_model,
        "Objective": _describe_objective(options),
        "Hardware": f"{devices}, precision {_PRECISION_NAMES[hardware.precision]}",
        "Kernels": ", ".join(kernels),
        "Data": f"{origin}{tokenizer}",
        "Validation rows": _describe_split(run.data.test),
    }
    if run.trains:
        train, length, checkpoints = run.train_split, run.schedules.length, CheckpointCallback.of(trainer)
        if train is None:
            rows = f"streamed, {'shuffled as they come' if run.shuffles else 'in order'}"
        else:
            rows = f"{_describe_split(train)}, {'shuffled each epoch' if run.shuffles else 'in saved order'}"
        lines |= {
            "Training rows": rows,
            "Batch": _describe_batch(run),
            "Segments": f"{sizes}; {_describe_gradient(options)}",
            "Auto": describe_auto(run.config, sizes),
            "Split": _describe_sequence_parallel(run, sizes),
            "Traffic": train and _describe_traffic(run, train, sizes),
            "Shortcuts": train and _describe_shortcuts(train, options),
            "Lengths": length if length and run.first_step < length.steps else "",
            "Steps": _describe_steps(run),
            "Tokens": train and _describe_tokens(run, train),
            "Learning rate": run.schedules.followed.describe(run.first_step),
            "Optimizer": _describe_optimizer(run),
            "Seed": f"{run.seed}{' (from the checkpoint)' if run.resumed else ''}",
            "Checkpoints": checkpoints.directory if checkpoints else "none will be saved",
        }
    lines["Logs"] = ", ".join(logger.log_dir or type(logger).__name__ for logger in trainer.loggers)
    return as_table(lines)


def as_table(lines: Mapping[str, object]) -> str:
    rows = (f"{label + ':':<17}{text}".replace("\n", "\n" + " " * 17) for label, text in lines.items() if text)
    return printable("\n".join(rows))


def _describe_objective(options: ModelOptions) -> str:
    if not options.preference_rows:
        return ""
    margin = f" and margin {options.simpo_margin:g}" if options.objective == "simpo" else ""
    reference = ", against the model at step 0" if options.needs_reference else ""
    sample = "a pair of answers" if options.preference_rows == "pairs" else "a labeled answer"
    return f"{options.objective} with beta {options.beta:g}{margin}{reference}; each row or sample is {sample}"


def _describe_split(split: Split) -> str:
    if len(split) == 0:
        return "none, so there is no validation"
    return f"{len(split):,} with {split.tokens:,} tokens ({split.targets:,} trained), longest {split.lengths.max():,}"


def _describe_batch(run: Run) -> str:
    options, samples, devices = run.config.trainer, run.batch.samples_per_step, run.hardware.topology.data_size
    step, each = f"{counted(samples, 'sample')} a step", counted(devices, "device")
    if tokens := run.batch.tokens_per_step:
        longer = 0 if run.train_split is None else int((run.train_split.lengths > tokens).sum())
        alone = f"; each longer row ({longer:,} of them) is a step by itself" if longer else ""
        return f"samples of up to {tokens:,} tokens in all a step, on {each}{alone}"
    if samples != Batch.of(options, run.hardware.topology).samples_per_step:
        return f"{step}, as in the checkpoint, on {each}"
    if samples < devices:
        return f"{step} on {each}"
    if options.target_batch_size < 1:
        return (
            f"{step} = {options.accumulate_grad_batches} accumulate_grad_batches x "
            f"{options.samples_per_microbatch} microbatch_size x {each}"
        )
    rounded = f" (target_batch_size is {options.target_batch_size:,})" if samples != options.target_batch_size else ""
    return f"{step} = {samples // devices:,} per device x {each}{rounded}"


def _describe_sequence_parallel(run: Run, sizes: Sizes) -> str:
    """Say over how many devices samples are split. With `auto`, try the first steps' rows as they are saved."""
    requested, ranks, train = run.config.trainer.sequence_parallel, run.hardware.topology.world_size, run.train_split
    if requested != "auto":
        return f"each sample over {requested} devices (sequence_parallel)" if requested > 1 else ""
    if ranks == 1:
        return ""
    if train is None:
        return "samples over several devices, in any step that this ends sooner (sequence_parallel is auto)"
    options = replace(run.config.model, ctx_len=sizes.ctx_len)
    steps = islice(run.epoch_steps(0, run.seed), _STEPS_TO_PREVIEW)
    lengths = (training_windows(train.lengths[rows], options)[0].tolist() for rows in steps)
    used = Counter(choose_split("auto", step, options, sizes.microbatch_size, ranks) for step in lengths)
    shares = [f"over {size} devices in {count / used.total():.0%}" for size, count in used.most_common() if size > 1]
    if not shares:
        return "not needed: each sample stays on one device (sequence_parallel is auto)"
    return f"each sample {' and '.join(shares)} of the steps, which ends them sooner (sequence_parallel is auto)"


def describe_auto(config: Config, sizes: Sizes) -> str:
    """Say what `auto` has chosen, and where it had no choice."""
    values = {key: f"{key}: {str(value).lower()}" for key, value in sizes._asdict().items()}
    lines = [", ".join(values[key] for key in free_keys(config))]
    for key, options in dependent_options(config).items():
        if options and configured(config)[key] == "auto":
            lines.append(f"{values[key]} is not tuned, since with {' and '.join(options)} the result depends on it")
    return "\n".join(filter(None, lines))


def _describe_optimizer(run: Run) -> str:
    name, (limit, algorithm) = run.start.optimizer_class.__name__, run.clipping
    clipping = f"clipped to {algorithm} {limit:g}" if limit else "not clipped"
    adam = f"AdamW with adam_eps {run.adam_eps:g}"
    described = {"AdamW": adam, "Muon": f"Muon for the blocks' large matrices, {adam} for the rest"}
    has_own_eps = "eps" in optimizer_arguments(run.config.model)
    return f"{name if has_own_eps else described.get(name, name)}, gradient {clipping}"


def _describe_gradient(options: ModelOptions) -> str:
    if not options.bptt_learning:
        return "longer samples whole (bptt_learning is false)"
    if options.bptt_truncated_learning:
        return "the gradient is TRUNCATED at their boundaries"
    if options.bptt_learning_range > 0:
        return f"exact gradient over each sample's last {options.bptt_learning_range * options.segment_length:,} tokens"
    return "exact gradient over whole samples"


def _describe_traffic(run: Run, train: Split, sizes: Sizes) -> str:
    """Advise a run that exchanges the whole model, or its gradient, many times a step."""
    strategy, topology, options = run.hardware.strategy, run.hardware.topology, run.config.model
    stage, has_small_gradient = strategy.zero_stage, run.start.tuning.leaves_out_base
    if topology.world_size == 1 or not strategy.is_sharded or stage == 1 or (stage == 2 and has_small_gradient):
        return ""
    tokens = train.tokens * min(1, run.typical_samples / len(train)) / topology.data_size
    rows = min(sizes.microbatch_size, -(-run.typical_samples // topology.data_size))
    segments = round(tokens / (rows * sizes.ctx_len))
    if segments < _MANY_SEGMENTS or not options.bptt_learning:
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


def _describe_steps(run: Run) -> str:
    length = "until stopped" if run.total_steps is None else f"{run.total_steps:,} in all"
    resumed = f", resuming after step {run.first_step:,}" if run.first_step else ""
    return f"{length}, {run.steps_per_epoch:,} per epoch{resumed}"


def _describe_tokens(run: Run, train: Split) -> str:
    """Count the tokens of the rows as they are saved, before any shortcut."""
    per_step = train.tokens / run.available_steps
    in_all = "" if run.total_steps is None else f", {per_step * run.total_steps:,.0f} in all"
    return f"about {per_step:,.0f} a step{in_all}"


def describe_end(module: RWKVModule, trainer: InfctxTrainer) -> str:
    step, total, has_trained = trainer.global_step, module.run.total_steps, module.has_started_training
    reasons = list(filter(None, map(why_stopped, trainer.early_stopping_callbacks)))
    is_cut_short = trainer.should_stop and (total is None or step < total)
    place = f"at step {step:,}" + (f" of {total:,}" if is_cut_short and total else "")
    if skipped := module.record.skipped_steps:
        place += f", with {skipped:,} of the steps SKIPPED"
    if is_cut_short and reasons:
        start = "Stopped early" if has_trained else "Nothing to train: the run stopped early"
        reason, remedy = reasons[0]
        lines = [f"{start} {place}, by EarlyStopping: {reason}.", f"To continue, {remedy}, or remove the callback."]
    elif not has_trained:
        limit = "max_time" if is_cut_short else "max_steps or max_epochs"
        return f"Nothing to train: at step {step:,} the run has already reached its {limit}."
    elif is_cut_short:
        times_left = [callback.time_remaining() for callback in trainer.callbacks if isinstance(callback, Timer)]
        is_out_of_time = any(left is not None and left <= 0 for left in times_left)
        cause = "its time limit was reached" if is_out_of_time else "a callback asked for it"
        lines = [f"Finished {place}, early because {cause}."]
    else:
        lines = [f"Finished {place}."]
    return "\n".join([*lines, *_describe_export(module, trainer, prefers_best=is_cut_short and bool(reasons))])


def describe_stop(trainer: InfctxTrainer, cause: signal.Signals) -> str:
    text = f"Stopped by {'Ctrl-C' if cause == signal.SIGINT else cause.name}"
    if trainer.state.fn != "fit":
        return f"{text}."
    if not (checkpoints := CheckpointCallback.of(trainer)) or trainer.global_step == 0:
        return f"{text} after step {trainer.global_step:,}. Nothing was saved."
    advice = checkpoints.how_to_resume(trainer)
    return f"{text}. The run is unfinished, and saved up to step {trainer.global_step:,}. {advice}"


def _describe_export(module: RWKVModule, trainer: InfctxTrainer, prefers_best: bool) -> Iterator[str]:
    if (checkpoints := CheckpointCallback.of(trainer)) is None:
        return
    which, path = "last", checkpoints.main.last_path
    if best := checkpoints.best:
        best_path = Path(best.best_model_path)
        yield f"The best checkpoint is {best_path.name}, with {best.monitor} {best.best_model_score:.5g}."
        if prefers_best:
            which, path = "best", best_path
    if path.is_relative_to(Path.cwd()):
        path = path.relative_to(Path.cwd())
    is_state = module.options.tunes_state and not module.options.uses_lora
    kind, flag = ("state", " --format state") if is_state else ("model", "")
    yield f"To get a {kind} file from the {which} checkpoint, run:\n  infctx export {shlex.quote(str(path))}{flag}"
