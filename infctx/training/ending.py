"""What a run prints when it ends or is stopped."""

import shlex
import signal
from pathlib import Path
from typing import Any


def describe_end(module: Any, has_time_limit: bool) -> str:
    trainer, keeper = module.trainer, module.trainer.checkpoint_keeper
    if not hasattr(module, "meter"):
        limits = f"{'max_time, ' * has_time_limit}max_steps or max_epochs"
        return f"Nothing to train: at step {trainer.global_step:,} the run has already reached its {limits}."
    skipped = module.record.skipped_steps
    text = f"Finished at step {trainer.global_step:,}{f', with {skipped:,} of the steps SKIPPED' if skipped else ''}."
    if keeper:
        is_state = module.options.tunes_state and not module.options.uses_lora
        text += f" To get a {'state' if is_state else 'model'} file from the last checkpoint, run:\n"
        text += f"  infctx export {shlex.quote(keeper.last_path)}{' --format state' * is_state}"
        if module.options.tunes_state and not is_state:
            text += "\nRun it again with --format state for the tuned state."
    return text


def describe_stop(module: Any, cause: signal.Signals, resume_folder: Path | None = None) -> str:
    """`resume_folder` is where the run's own command looks for a checkpoint."""
    trainer, keeper = module.trainer, module.trainer.checkpoint_keeper
    text = f"Stopped by {'Ctrl-C' if cause == signal.SIGINT else cause.name}"
    if trainer.state.fn != "fit":
        return f"{text}."
    if not keeper or trainer.global_step == 0:
        return f"{text} after step {trainer.global_step:,}. Nothing was saved."
    folder = keeper.folder if keeper.has_saved or not trainer.ckpt_path else Path(trainer.ckpt_path).parent
    text += f". The run is unfinished, and saved up to step {trainer.global_step:,}. To go on, run the same command"
    if resume_folder and resume_folder.resolve() == Path(folder).resolve():
        return f"{text} again."
    return f"{text} with:\n  --auto-resume-ckpt-dir {shlex.quote(str(folder))}"
