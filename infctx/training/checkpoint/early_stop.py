"""Keep a run that `EarlyStopping` has ended from resuming, unless its config has changed."""

from dataclasses import asdict
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks.early_stopping import EarlyStopping, EarlyStoppingReason

from infctx.training.module import RWKVModule

_CRITERIA = ("min_delta", "stopping_threshold", "divergence_threshold", "check_finite")
# Changing these model options does not affect what is learned, so it does not restart a stopped run.
_IGNORED_OPTIONS = (
    *("load_", "sample_", "substep_", "torch_"),
    *("ctx_len", "grad_cp", "wkv_backend", "fused_kernels", "boundary_memory_gb"),
)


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
