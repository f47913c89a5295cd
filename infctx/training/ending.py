"""What a run prints when it ends or is stopped."""

import shlex
import signal
from pathlib import Path
from typing import TYPE_CHECKING

from infctx.training.checkpoint.early_stop import why_stopped

if TYPE_CHECKING:
    from infctx.training.module import RWKVModule
    from infctx.training.trainer import InfctxTrainer


def describe_end(module: "RWKVModule", trainer: "InfctxTrainer") -> str:
    step, total, has_trained = trainer.global_step, module.total_steps, hasattr(module, "meter")
    reasons = list(filter(None, map(why_stopped, trainer.early_stopping_callbacks)))
    is_cut_short = trainer.should_stop and (total is None or step < total)
    place = f"at step {step:,}" + (f" of {total:,}" if is_cut_short and total else "")
    if skipped := module.record.skipped_steps:
        place += f", with {skipped:,} of the steps SKIPPED"
    if is_cut_short and reasons:
        start = "Stopped early" if has_trained else "Nothing to train: the run stopped early"
        reason, remedy = reasons[0]
        lines = [f"{start} {place}, by EarlyStopping: {reason}.", f"To train on, {remedy}, or remove the callback."]
    elif not has_trained:
        limit = "max_time" if is_cut_short else "max_steps or max_epochs"
        return f"Nothing to train: at step {step:,} the run has already reached its {limit}."
    elif is_cut_short:
        cause = "its time limit was reached" if trainer.is_out_of_time else "a callback asked for it"
        lines = [f"Finished {place}, early because {cause}."]
    else:
        lines = [f"Finished {place}."]
    return "\n".join([*lines, *_describe_export(module, trainer, prefers_best=is_cut_short and bool(reasons))])


def describe_stop(trainer: "InfctxTrainer", cause: signal.Signals) -> str:
    text = f"Stopped by {'Ctrl-C' if cause == signal.SIGINT else cause.name}"
    if trainer.state.fn != "fit":
        return f"{text}."
    if not trainer.checkpoint_keeper or trainer.global_step == 0:
        return f"{text} after step {trainer.global_step:,}. Nothing was saved."
    return f"{text}. The run is unfinished, and saved up to step {trainer.global_step:,}. {describe_resuming(trainer)}"


def describe_resuming(trainer: "InfctxTrainer") -> str:
    keeper, looked_in = trainer.checkpoint_keeper, trainer.resume_directory
    assert keeper is not None
    if trainer.ckpt_path and not keeper.directories.has_saved:
        return "To go on, run the same command again."
    if looked_in and looked_in.resolve() == keeper.main.directory:
        return "To go on, run the same command again."
    return f"To go on, run the same command with:\n  --auto-resume-ckpt-dir {shlex.quote(str(keeper.folder))}"


def _describe_export(module: "RWKVModule", trainer: "InfctxTrainer", prefers_best: bool) -> list[str]:
    if (keeper := trainer.checkpoint_keeper) is None:
        return []
    is_state = module.options.tunes_state and not module.options.uses_lora
    lines, which, path = [], "last", keeper.last_path
    if best := keeper.best:
        name = Path(best.best_model_path).name
        lines.append(f"The best checkpoint is {name}, with {best.monitor} {best.best_model_score:.5g}.")
        if prefers_best:
            which, path = "best", best.best_model_path
    kind, flag = ("state", " --format state") if is_state else ("model", "")
    return [
        *lines,
        f"To get a {kind} file from the {which} checkpoint, run:",
        f"  infctx export {shlex.quote(_shortened(path))}{flag}",
    ]


def _shortened(path: str) -> str:
    return str(Path(path).relative_to(Path.cwd())) if Path(path).is_relative_to(Path.cwd()) else path
