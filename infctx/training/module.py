"""The LightningModule: one `training_step` is one whole optimizer step."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from infctx.bptt.examples import Example, documents, training_example, validation_example
from infctx.bptt.objective import Objective
from infctx.bptt.plan import StepPlan, plan_step
from infctx.bptt.segment import Segment
from infctx.bptt.sweep import LossSums, Sweep
from infctx.config.model import ModelOptions
from infctx.errors import UserError
from infctx.model.building import empty_model, fill
from infctx.ops.host_memory import reuse_memory
from infctx.ops.step_weights import one_step, paused
from infctx.ops.threads import stop_spinning
from infctx.training.callbacks import metrics
from infctx.training.callbacks.averaging import raw_weights, weight_average
from infctx.training.callbacks.guards import note_rows_without_target, note_update, require_some_update
from infctx.training.callbacks.samples import make_samples
from infctx.training.checkpoint import resume
from infctx.training.compiling import compile_blocks, wants_compiling
from infctx.training.datamodule import StepBatch
from infctx.training.distributed.agreement import common_backend, require_same_run
from infctx.training.distributed.cpu_adam import cpu_adam
from infctx.training.distributed.lockstep import Abandoned, Lockstep, pace
from infctx.training.distributed.sharded import ShardedStrategy
from infctx.training.distributed.signals import RunStopped
from infctx.training.distributed.step import OptimizerState, Update
from infctx.training.finetune import Tuning
from infctx.training.flops import TokenFlops
from infctx.training.memory import estimate_memory
from infctx.training.optimizer import (
    Defaults,
    configure_step,
    make_optimizer,
    optimizer_class,
    parameter_groups,
    restore_group_state,
    saved_rate,
)
from infctx.training.schedule_resume import Schedules
from infctx.training.summary import describe_run
from infctx.weights.fingerprint import fingerprint
from infctx.weights.lazy import LazyTensor, Weights
from infctx.weights.load import interpret_file
from infctx.weights.read import CHECKPOINT_KEY, find_file, fingerprint_of, weights_in

log = logging.getLogger(__name__)


class RWKVModule(LightningModule):
    """The model and how it is trained."""

    trainer: Any

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self.options = ModelOptions(**options)
        self.automatic_optimization = self.strict_loading = False
        self.resumed_step: int | None = None
        self.keeps_weight_copies = False
        if not self.options.load_model:
            raise UserError("model.load_model is not set. Name a .pth file; `infctx init` makes an untrained one.")
        self._optimizer_state: OptimizerState = {}
        self._optimizer_groups: list[dict[str, Any]] = []

    def open_model(self) -> None:
        """Check the model's file. The model stays empty until it is known which part of it this rank holds."""
        if hasattr(self, "model"):
            return
        path = str(self.options.load_model)
        settings = {key: getattr(self.options, key) for key in ("wkv_backend", "fused_kernels", "grad_cp", "dropout")}
        self.model, self._weights = interpret_file(path, lambda weights: (empty_model(weights, **settings), weights))
        self._base_path, self.base = str(find_file(path).resolve()), fingerprint_of(path)
        self.stored_bytes = sum(piece.nbytes for stored in self._weights.stored.values() for piece in stored.pieces)
        for key in ("n_layer", "n_embd", "vocab_size", "dim_att", "dim_ffn"):
            configured, actual = getattr(self.options, key), getattr(self.model.spec, key)
            if configured not in (None, -1, actual):
                raise UserError(
                    f"model.{key} is {configured}, but {self.options.load_model!r} has {actual}. "
                    "Remove the key, or load the model that you meant."
                )
        self._optimizer_name = optimizer_class(self.options).__name__
        self.tuning = Tuning(self.model, self.options, self.base)
        self._token_flops = TokenFlops.of(self.model)

    def setup(self, stage: str) -> None:
        trainer, options, data = self.trainer, self.options, self.trainer.datamodule.data
        device = trainer.strategy.root_device
        self.open_model()
        optimizer_class(options, self.is_sharded)
        self.backend = common_backend(self.model, device, trainer.compute_dtype)
        if device.type == "cuda" and options.torch_set_float32_matmul_precision:
            torch.set_float32_matmul_precision(options.torch_set_float32_matmul_precision)
        if device.type == "cpu":
            reuse_memory()
            stop_spinning()
        if device.type != "cuda" and options.substep_cuda_cache_clear:
            log.warning("model.substep_cuda_cache_clear has no effect without a GPU.")
        if not options.bptt_learning and (options.bptt_learning_range > 0 or options.bptt_truncated_learning):
            log.warning(
                "With model.bptt_learning false, bptt_learning_range and bptt_truncated_learning have no effect."
            )
        if stage == "validate" and len(data.test) == 0:
            raise UserError("The data set has no test rows to validate on. Give it a test split.")
        if stage == "validate" and not trainer.limit_val_batches:
            raise UserError("trainer.limit_val_batches is 0, so there is nothing to validate on. Remove it.")
        rows, streams = trainer.datamodule.rows_per_epoch, trainer.datamodule.options.streaming
        seed = trainer.strategy.broadcast(torch.initial_seed())
        self.record = resume.RunRecord(
            seed,
            trainer.samples_per_step,
            None if streams else rows,
            data.fingerprint,
            self._base_path,
            self.base.full,
        )
        self.record.tuning, self.record.optimizer = self.tuning.record(), self._optimizer_name
        starts = filter(None, (options.load_adapter, options.load_state))
        self.record.other_inputs = [str(Path(start).expanduser().resolve()) for start in starts]
        self.record.start_fingerprint, self.record.shuffles = self.start_fingerprint(), trainer.datamodule.shuffles
        self._weights |= self.tuning.starting_weights(seed)
        if stage == "fit":
            trainer.check_run_length(rows)
            self.total_steps: int | None = trainer.total_steps(rows)
            longest = trainer.datamodule.longest_row
            self._follow(
                Schedules.of(options, trainer.steps_per_epoch(rows), self.total_steps, longest),
                Defaults.of(self.model.spec.arch, optimizer_class(options)),
            )
            self.record.usage = trainer.datamodule.usage.to_json()
        self._samples = make_samples(self, stage != "fit" or trainer.validates())
        if trainer.compute_dtype.itemsize == 2 and not self.is_sharded:
            self.keeps_weight_copies = estimate_memory(self, trainer, trainer.datamodule).keeps_weight_copies

    def _follow(self, schedules: Schedules, defaults: Defaults) -> None:
        self.schedules, self.adam_eps = schedules, self.options.adam_eps or defaults.adam_eps
        self.record.schedules, self.record.defaults = schedules.saved(), defaults._asdict()
        if not self.trainer.sets_clip_value and self.trainer.clip_algorithm == "norm":
            self.trainer.clip_value = defaults.gradient_clip_val

    def resume_schedules(self, checkpoint: dict[str, Any]) -> None:
        """Go on from the checkpoint's learning rate, with the defaults that its run began with."""
        saved, step, schedules = checkpoint[CHECKPOINT_KEY], checkpoint["global_step"], self.schedules
        if saved.get("schedules"):
            schedules = schedules.resumed(saved["schedules"], step)
        elif (rate := saved_rate(checkpoint.get("optimizer_states", []))) is not None:
            schedules = schedules.resumed_at_rate(rate, step)
        self._follow(schedules, Defaults(**saved.get("defaults") or {}))

    @property
    def is_sharded(self) -> bool:
        return isinstance(self.trainer.strategy, ShardedStrategy)

    def configure_model(self) -> None:
        if self.is_sharded or not self._weights or (self.trainer.resumes and self.resumed_step is None):
            return
        self.trainer.precision_plugin.convert_module(self.model)
        fill(self.model, self.take_weights(), device=self.trainer.strategy.root_device)
        # ddp would send them to every rank again at each step.
        self._ddp_params_and_buffers_to_ignore = [name for name, _ in self.named_buffers()]

    def cpu(self) -> "RWKVModule":
        """Stay on the device. Lightning calls this at the end and after any error, and the host may have no room."""
        return self

    def frozen_dtypes(self, compute_dtype: torch.dtype) -> dict[str, torch.dtype]:
        """Return the frozen parameters that are held in 16 bits. Call it before the model is filled."""
        return self.tuning.frozen_dtypes(self._weights, compute_dtype)

    def take_weights(self) -> Weights:
        """Return the weights and drop our reference, so the mmap can close."""
        for name, dtype in self.frozen_dtypes(self.trainer.compute_dtype).items():
            parameter = self.model.get_parameter(name)
            parameter.data = parameter.data.to(dtype)
        weights, self._weights = self._weights, Weights({})
        return weights

    def configure_optimizers(self) -> torch.optim.Optimizer:
        wants_cpu_adam = getattr(self.trainer.strategy, "wants_cpu_adam", False) and not self.options.optimizer
        if wants_cpu_adam and (adam := cpu_adam(parameter_groups(self.model))):
            return adam
        optimizer = make_optimizer(self.model, True, self.options)
        # Under loss scaling a fused optimizer would unscale the gradient within its step, which is too late for
        # clipping. Without this flag, Lightning unscales first, as for any other optimizer.
        optimizer._step_supports_amp_scaling = False  # type: ignore[attr-defined]
        return optimizer

    @property
    def update(self) -> Update:
        if not hasattr(self, "_update"):
            self._update = self.trainer.strategy.update if self.is_sharded else Update(self)
        return self._update

    def on_fit_start(self) -> None:
        require_same_run(self)
        if self._optimizer_state:
            self.update.restore(self._optimizer_state)
            restore_group_state(self.update.optimizer, self._optimizer_groups)
            self._optimizer_state = {}
        self.is_compiled = wants_compiling(self.options.torch_compile)
        if self.is_compiled and getattr(self.trainer.strategy, "stage", None) == 3:
            log.warning("torch.compile is left off: it cannot follow how DeepSpeed's stage 3 gathers weights.")
            self.is_compiled = False
        if self.is_compiled:
            compile_blocks(self.model)

    def on_train_start(self) -> None:
        self.record.validation_loss = None  # A checkpoint's holds only while its weights stay as they are.
        self.print(describe_run(self))
        peak = metrics.cluster_peak(self.trainer.strategy, self.trainer.compute_dtype)
        self.meter = metrics.SpeedMeter(self._token_flops, peak)
        self._configure_next_step()

    def training_step(self, batch: StepBatch, batch_idx: int) -> None:
        step, options, update = self.global_step, self.options, self.update
        self.meter.start_step()
        samples, length_warmup = documents(batch.samples), self.schedules.length
        limit = length_warmup.limit(step) if length_warmup else None
        examples = [training_example(sample, options, self.record.seed, step, limit) for sample in samples]
        plan = self._plan([example for example in examples if example], options, self.trainer.microbatch_size)
        self._passes = 0
        sweep = Sweep(
            self.model,
            Objective(options.token_loss_threshold),
            self._backward,
            update.loss_scale,
            self._dropout_seed(step),
            update.network,
        )
        sums, total_sums = self._sweep(sweep, partial(sweep.train, plan.segments, plan.loss_factor), update.lockstep)

        loss_scale = update.loss_scale if update.can_lower_loss_scale else None
        gradient_norm = update.apply()
        if average := weight_average(self.trainer):
            is_epoch_end = batch_idx + 1 == self.trainer.num_training_batches
            average.update(step, self.current_epoch if is_epoch_end else None)
        self.record.samples += len(batch.samples)
        self.record.tokens += plan.total.tokens
        self.record.cut_tokens += sum(len(sample.tokens[limit:]) for sample in samples) if limit else 0
        note_rows_without_target(self.record, step, examples.count(None))
        self.trainer.way_out.end_change()
        self._configure_next_step()
        note_update(self.record, step, batch, total_sums.data.item(), gradient_norm, loss_scale, self.trainer)

        self.meter.end_step(plan)
        logged = (total_sums, plan.total) if options.consolidated_logging else (sums, plan.own)
        self.log_dict(
            metrics.loss_metrics(*logged)
            | metrics.position_metrics(self.record, step, batch_idx, self.global_rank)
            | self.meter.metrics(self.global_rank, self.trainer.strategy.root_device)
            | metrics.optimizer_metrics(self.schedules.followed.rate(step), gradient_norm),
            batch_size=1,
        )
        # Lightning's own count, which numbers the log's rows, slips by one when a run resumes at a validation.
        self.trainer.fit_loop.epoch_loop._batches_that_stepped = step

    def backward(self, loss: Tensor, *args: object, **kwargs: object) -> None:
        with paused(False):
            super().backward(loss, *args, **kwargs)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        self.update.before_step()
        self.trainer.way_out.begin_change()  # The callbacks have had their turn, and the optimizer is next.

    def on_train_end(self) -> None:
        require_some_update(self.record, self.global_step)

    def on_validation_start(self) -> None:
        if self.trainer.state.fn == "validate":
            require_same_run(self)
            if self.trainer.validate_loop.verbose:
                self.print(describe_run(self))
        self._validation = metrics.ValidationTotals()

    def validation_step(self, batch: StepBatch, batch_idx: int) -> None:
        examples = [validation_example(sample, self.options) for sample in documents(batch.samples)]
        # Without gradients there is never a reason to hold more than one segment.
        options = ModelOptions(ctx_len=self.options.ctx_len)
        plan = self._plan([example for example in examples if example], options, self.trainer.val_microbatch_size)
        sweep = Sweep(self.model, network=self.update.network)
        lockstep = Lockstep.EVERY_PASS if self.update.lockstep is Lockstep.EVERY_PASS else Lockstep.NONE
        self._validation.add(self._sweep(sweep, partial(sweep.evaluate, plan.segments), lockstep)[1], plan.total)

    def on_validation_epoch_end(self) -> None:
        if not self.trainer.sanity_checking:
            self.record.validation_loss = self._validation.metrics()["validation/loss"]
        # The totals are the same on all ranks already; `sync_dist` only keeps Lightning from advising it.
        self.log_dict(self._validation.metrics(), sync_dist=True)

    def on_validation_end(self) -> None:
        if self._samples:
            self._samples.write()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.record.save_into(checkpoint, self.model)
        weights = checkpoint["state_dict"]
        checkpoint["state_dict"] = {
            key: weights[key] for key in weights if self.tuning.saves(key.removeprefix("model."))
        }
        if average := weight_average(self.trainer):
            average.save_into(checkpoint)

    def start_fingerprint(self) -> str:
        """Of the adapter and the state that the config starts from. Empty if it has neither."""
        given = Weights({name: LazyTensor.of(tensor) for name, tensor in self.tuning.given.items()})
        return fingerprint(given).full if given else ""

    def check_checkpoint(self, checkpoint: dict[str, Any], path: object) -> None:
        resume.check_same_tuning(checkpoint[CHECKPOINT_KEY], self.tuning.record(), path)
        resume.check_same_model(weights_in(checkpoint, path), self.tuning.shapes, path)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """The tensors are taken out here, by name, since Lightning could only load those of its own strategy."""
        path = self.trainer.ckpt_path
        self.check_checkpoint(checkpoint, path)
        self._weights |= weights_in(checkpoint, path)
        if self.trainer.state.fn == "fit":
            self._weights |= weights_in(raw_weights(checkpoint), path)
            if average := weight_average(self.trainer):
                average.resume_from(checkpoint)
        self.resumed_step = checkpoint["global_step"]
        self.configure_model()
        if self.trainer.state.fn == "fit":
            resume.require_optimizer_state(checkpoint, path)
            steps_per_epoch = self.trainer.steps_per_epoch(self.trainer.datamodule.rows_per_epoch)
            resume.align_loops(checkpoint, steps_per_epoch)
            self.record.resume_from(checkpoint)
            self.resume_schedules(checkpoint)
            resume.restore_random_state(checkpoint)
            names = [name for group in parameter_groups(self.model) for name, _ in group["params"]]
            self._optimizer_state = resume.optimizer_state(checkpoint, names, self.record.optimizer)
            self._optimizer_groups = checkpoint["optimizer_states"][0].get("param_groups", [])
        checkpoint.update(state_dict={}, optimizer_states=[])

    def _sweep(self, sweep: Sweep, work: Callable[[], LossSums], lockstep: Lockstep) -> tuple[LossSums, LossSums]:
        """This rank's sums and those of all ranks. If any has been told to stop, all of them do so here."""
        team, device, stop = self.trainer.team, self.trainer.strategy.root_device, 0
        sweep.pin_memory = self.trainer.datamodule.options.dataloader_pin_memory
        sweep.boundary_bytes = self.options.boundary_bytes(self.device.type == "cpu")
        sweep.agree = pace(lockstep, device, lambda: bool(team.stop_signal))
        try:
            with nullcontext() if self.is_sharded else one_step(self.model.parameters(), self.keeps_weight_copies):
                sums = work()
        except Abandoned:
            stop, sweep.agree = 1, lambda turn: turn
            if lockstep is Lockstep.LAST_PASS and self.trainer.world_size > 1:
                sweep.train([Segment.dummy()], 0.0)  # The others may be waiting for this rank's gradient.
            sums = LossSums(*sweep.no_loss())
        *totals, stops = self.trainer.strategy.reduce(
            torch.stack([*sums, sums.data.new_full((), stop)]), reduce_op="sum"
        ).cpu()
        if stops:
            signal = self.trainer.strategy.reduce(torch.tensor(team.stop_signal, device=device), reduce_op="max")
            raise RunStopped(int(signal))
        return sums, LossSums(*totals)

    def _configure_next_step(self) -> None:
        """Done ahead of the step, where callbacks look at the rate."""
        rate = self.schedules.followed.rate(self.global_step)
        configure_step(self.trainer.optimizers[0], self.options, rate, self.adam_eps)

    def _plan(self, examples: list[Example], options: ModelOptions, lanes: int) -> StepPlan:
        return plan_step(examples, options, lanes, self.global_rank, self.trainer.world_size)

    def _backward(self, objective: Tensor, is_last: bool) -> None:
        with paused():  # Callbacks run before and after `backward`, and may take gradients of their own.
            self.update.backward(objective, is_last)
        self._passes += 1
        if self.options.substep_logging:
            self.print(f"step {self.global_step + 1}: backward pass {self._passes} done")
        if self.options.substep_cuda_cache_clear:
            torch.cuda.empty_cache()

    def _dropout_seed(self, step: int) -> int | None:
        if self.options.dropout == self.options.lora_dropout == 0:
            return None
        return int(np.random.SeedSequence([self.record.seed, step, self.global_rank]).generate_state(1)[0])
