"""Lightning's built-in callbacks: which are refused or replaced, and how the others behave in a run."""

from collections import Counter
from importlib.util import find_spec

from lightning.pytorch import Callback
from lightning.pytorch import callbacks as stock

from infctx.errors import UserError
from infctx.training.callbacks.averaging import WeightAverage
from infctx.training.lightning_compat import wants_cpu_stats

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
