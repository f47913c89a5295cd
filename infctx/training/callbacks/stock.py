"""Lightning's built-in callbacks: which are refused or replaced, and how the others behave in a run."""

from collections import Counter
from dataclasses import asdict
from importlib.util import find_spec
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch import callbacks as stock
from lightning.pytorch.callbacks.early_stopping import EarlyStopping, EarlyStoppingReason

from infctx.errors import UserError
from infctx.training.callbacks.averaging import WeightAverage
from infctx.training.lightning_compat import wants_cpu_stats
from infctx.training.module import RWKVModule

# These are refused with their subclasses.
_REFUSED: dict[type[Callback], str] = {
    stock.BaseFinetuning: "the trained parameters are fixed when a run starts. "
    "Remove it, and choose them with model.freeze_layers or model.freeze_patterns.",
    stock.BasePredictionWriter: "infctx has no predict stage. Remove it; model.sample_prompts writes sample text.",
    stock.BatchSizeFinder: "the batch size does not affect memory here. "
    "Remove it; trainer.microbatch_size: auto takes the fastest size that fits.",
    stock.GradientAccumulationScheduler: "every step has the same number of samples. "
    "Remove it, and set trainer.target_batch_size.",
    stock.LearningRateFinder: "infctx sets the learning rate at each step. Remove it, and set model.lr_init.",
    stock.ModelPruning: "a pruned model could not be resumed or exported. Remove it.",
    stock.OnExceptionCheckpoint: "a run that fails saves its last whole step in any case. Remove it.",
    stock.SpikeDetection: "the batches that it lists could not be left out. "
    "Remove it; trainer.gradient_clip_val limits a spike, and a step that is not finite is skipped.",
    stock.StochasticWeightAveraging: "it takes over the learning rate schedule. "
    "Replace it with WeightAveraging, without init_args, for an equal-weight average, or with EMAWeightAveraging.",
}

_CRITERIA = ("min_delta", "stopping_threshold", "divergence_threshold", "check_finite")
# Changing these model options does not affect what is learned, so it does not restart a stopped run.
_IGNORED_OPTIONS = (
    *("load_", "sample_", "substep_", "torch_"),
    *("ctx_len", "grad_cp", "wkv_backend", "fused_kernels", "boundary_memory_gb"),
)


def adapt_callbacks(callbacks: list[Callback], is_sharded: bool, has_logger: bool, on_cpu: bool) -> list[Callback]:
    """Return the callbacks to run in place of the config's."""
    for callback in callbacks:
        if reason := _reason_to_refuse(callback, is_sharded, has_logger, on_cpu):
            raise UserError(f"trainer.callbacks has {type(callback).__name__}, which cannot work: {reason}")
    for kind, count in Counter(filter(None, map(_exclusive_kind, callbacks))).items():
        if count > 1:
            raise UserError(f"trainer.callbacks has {count} callbacks of the kind {kind}. Keep one.")
    return [WeightAverage(given) if isinstance(given, stock.WeightAveraging) else given for given in callbacks]


def _reason_to_refuse(callback: Callback, is_sharded: bool, has_logger: bool, on_cpu: bool) -> str | None:
    if type(callback) in (stock.Checkpoint, stock.ProgressBar):
        return "it is only a base class. Remove it."
    if isinstance(callback, stock.DeviceStatsMonitor | stock.LearningRateMonitor) and not has_logger:
        return "trainer.logger is false. Remove one of the two."
    if isinstance(callback, stock.DeviceStatsMonitor):
        wanted = wants_cpu_stats(callback)
        reads_cpu = on_cpu if wanted is None else wanted
        if reads_cpu and find_spec("psutil") is None:
            return "it needs psutil. Run `pip install psutil`, or remove it."
    if isinstance(callback, stock.WeightAveraging):
        if is_sharded:
            return "averaging needs whole weights on each device. Set trainer.strategy to ddp, or remove it."
        for hook in vars(Callback):
            if not hook.startswith("_") and getattr(type(callback), hook) is not getattr(stock.WeightAveraging, hook):
                return f"infctx does the averaging itself, and would not call {hook}. Move that to another callback."
    return next((reason for kind, reason in _REFUSED.items() if isinstance(callback, kind)), None)


def _exclusive_kind(callback: Callback) -> str | None:
    """Return the name under which a checkpoint keeps the callback's state, if it has any."""
    if isinstance(callback, stock.WeightAveraging):
        return "WeightAveraging"
    return None if type(callback).state_dict is Callback.state_dict else callback.state_key


class StayStopped(Callback):
    """Edits the saved state of the `EarlyStopping` callbacks before Lightning hands it to them."""

    def __init__(self, stoppers: list[EarlyStopping]) -> None:
        self._stoppers = stoppers

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit":
            checkpoint["callbacks"][self.state_key] = self._settings(RWKVModule.of(pl_module))

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit":
            return
        before, now = checkpoint["callbacks"].get(self.state_key, {}), self._settings(RWKVModule.of(pl_module))
        is_changed = any(before[key] != now[key] for key in before.keys() & now.keys())
        for stopper in self._stoppers:
            if state := checkpoint["callbacks"].get(stopper.state_key):
                reason = EarlyStoppingReason(state.get("stopping_reason", 0))
                has_patience_left = stopper.patience > max(state["patience"], state["wait_count"])
                if is_changed or (reason is EarlyStoppingReason.PATIENCE_EXHAUSTED and has_patience_left):
                    reason = EarlyStoppingReason.NOT_STOPPED
                state |= {"patience": stopper.patience, "stopping_reason": reason.value}
                trainer.should_stop |= reason is not EarlyStoppingReason.NOT_STOPPED

    def _settings(self, module: RWKVModule) -> dict[str, str]:
        settings = {key: value for key, value in asdict(module.options).items() if not key.startswith(_IGNORED_OPTIONS)}
        settings |= {"steps": module.run.total_steps, "data": module.record.data_fingerprint}
        for stopper in self._stoppers:
            settings[stopper.state_key] = [getattr(stopper, name) for name in _CRITERIA]
        return {key: repr(value) for key, value in settings.items()}


def why_stopped(stopper: EarlyStopping) -> tuple[str, str] | None:
    """Return why the callback has ended the run, and the change that lets it continue, or None if it has not."""
    metric = stopper.monitor
    match stopper.stopping_reason:
        case EarlyStoppingReason.PATIENCE_EXHAUSTED:
            margin = f" by more than {abs(stopper.min_delta):g}" if stopper.min_delta else ""
            checks = "check" if stopper.wait_count == 1 else f"{stopper.wait_count} checks"
            remedy = f"raise its patience above {max(stopper.patience, stopper.wait_count)}"
            return f"{metric} did not improve{margin} in the last {checks}", remedy
        case EarlyStoppingReason.STOPPING_THRESHOLD:
            return f"{metric} reached {stopper.stopping_threshold:g}", "change its stopping_threshold"
        case EarlyStoppingReason.DIVERGENCE_THRESHOLD:
            return f"{metric} got worse than {stopper.divergence_threshold:g}", "change its divergence_threshold"
        case EarlyStoppingReason.NON_FINITE_METRIC:
            return f"{metric} is not finite", "resume from an earlier checkpoint with a lower model.lr_init"
    return None
