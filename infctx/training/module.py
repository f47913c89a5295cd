"""The LightningModule. One `training_step` is one whole optimizer step."""

import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from infctx.bptt.examples import Example, documents, training_example, validation_example
from infctx.bptt.objective import LossSums, Objective
from infctx.bptt.plan import StepPlan, plan_step
from infctx.bptt.split import choose_split
from infctx.config.model import ModelOptions
from infctx.errors import UserError
from infctx.model.building import fill
from infctx.model.sequence_parallel import SequenceGroup
from infctx.ops.host_memory import reuse_memory
from infctx.ops.step_weights import paused
from infctx.ops.threads import stop_spinning
from infctx.training.callbacks.averaging import raw_weights
from infctx.training.checkpoint import resume
from infctx.training.datamodule import StepBatch
from infctx.training.distributed.agreement import common_backend, require_same_run
from infctx.training.distributed.deepspeed import cpu_adam
from infctx.training.distributed.sharded import ShardedStrategy
from infctx.training.distributed.step import OptimizerStep, WeightsLock
from infctx.training.lightning_compat import (
    InfctxTrainer,
    align_loops,
    exclude_buffers_from_ddp,
    timeout_of,
    unscale_before_step,
)
from infctx.training.optimizer import configure_step, make_optimizer, parameter_groups, restore_group_state
from infctx.training.passes import Passes, RedoStep, StepReport, ValidationReport
from infctx.training.preference import PreferenceTuning
from infctx.training.run import Run, restore_random_state
from infctx.training.sizing import agree_on_sizes, sizing_conditions
from infctx.training.workload import Sizes, Workload
from infctx.weights.read import CHECKPOINT_KEY, weights_in

log = logging.getLogger(__name__)


class RWKVModule(LightningModule):
    """Trains or validates a run's model. Metrics, guards, samples and checkpoints are left to callbacks."""

    def __init__(self, run: Run, objective: Objective) -> None:
        super().__init__()
        self.automatic_optimization = self.strict_loading = False
        self.run, self.objective = run, objective
        self.model, self.options, self.record = run.start.model, run.config.model, run.new_record()
        self.backend = self.model.backend_on(run.hardware.device, run.hardware.compute_dtype)
        self.weights_lock = WeightsLock()
        self.sizes, self._workload = Sizes().within(run.config), Workload(run)
        """The sizes in use, once `setup` has chosen them. `options` has them too."""
        self.keeps_weight_copies = self.has_started_training = False
        self._unsharded_stepper = OptimizerStep(self, self.model, run.clipping)
        self._saved_optimizer: dict[str, Any] = {}
        self._sequence_groups: dict[int, SequenceGroup | None] = {1: None}
        self._preference = PreferenceTuning(run, self._score) if self.options.preference_rows else None

    @staticmethod
    def of(module: LightningModule) -> "RWKVModule":
        """Narrow the type of a hook's argument."""
        assert isinstance(module, RWKVModule)
        return module

    @property
    def stepper(self) -> OptimizerStep:
        strategy = self.trainer.strategy
        return strategy.stepper if isinstance(strategy, ShardedStrategy) else self._unsharded_stepper

    def setup(self, stage: str) -> None:
        """Choose the kernels, the seed and the sizes for all ranks, now that they are connected."""
        hardware, start, strategy = self.run.hardware, self.run.start, self.trainer.strategy
        self.backend = common_backend(self.model, hardware.device, hardware.compute_dtype)
        if hardware.device.type == "cuda" and self.options.torch_set_float32_matmul_precision:
            torch.set_float32_matmul_precision(self.options.torch_set_float32_matmul_precision)
        if hardware.device.type == "cpu":
            reuse_memory()
            stop_spinning()
        self.record.seed = strategy.broadcast(self.run.seed)
        start.weights |= start.tuning.starting_weights(self.record.seed)
        self._use_sizes(*agree_on_sizes(self._workload, strategy))
        if isinstance(strategy, ShardedStrategy):
            strategy.attach(start, self.run.clipping)

    def configure_model(self) -> None:
        if not self.run.resumed:  # Otherwise the checkpoint has the weights.
            self._fill_model()

    def cpu(self) -> Self:
        """Stay on the device. Lightning calls this at the end and after any error, and the host may have no room."""
        return self

    def configure_optimizers(self) -> torch.optim.Optimizer:
        wants_cpu_adam = self.run.hardware.strategy.wants_cpu_adam and not self.options.optimizer
        if wants_cpu_adam and (adam := cpu_adam(parameter_groups(self.model))):
            return adam
        optimizer = make_optimizer(self.model, True, self.options)
        unscale_before_step(optimizer)
        return optimizer

    def on_fit_start(self) -> None:
        require_same_run(self.run, self.record, self.trainer.strategy)
        saved, self._saved_optimizer = self._saved_optimizer, {}
        if saved.get("state"):
            self.stepper.restore(resume.optimizer_state(saved))
            restore_group_state(self.stepper.optimizer, saved.get("param_groups", []))
        if self.run.compiles:
            self.run.start.compile_blocks()

    def on_train_start(self) -> None:
        self.has_started_training = True
        self.record.validation_loss = None  # A resumed value is stale once the weights change.
        self._configure_next_step()

    def training_step(self, batch: StepBatch, batch_idx: int) -> dict[str, StepReport]:
        run, stepper, step = self.run, self.stepper, self.global_step
        if self._preference:
            self._preference.score_reference()
        start_time, samples = time.perf_counter(), documents(batch.samples)
        limit = run.schedules.length.limit(step) if run.schedules.length else None
        examples: Sequence[Example | None]
        if preference := self._preference and self._preference.step(batch.samples):
            examples = preference.answers.examples
        else:
            examples = [training_example(sample, self.options, self.record.seed, step, limit) for sample in samples]
        kept = [example for example in examples if example]
        plan, own_sums, total_sums = self._accumulate(kept, preference or self.objective)

        loss_scale = stepper.loss_scale if stepper.can_lower_loss_scale else None
        gradient_norm = stepper.apply()
        if run.average:
            is_epoch_end = batch_idx + 1 == self.trainer.num_training_batches
            run.average.update(step, self.current_epoch if is_epoch_end else None)
        skipped, scores = len(examples) - len(kept), preference.scores if preference else None
        self.record.samples += len(batch.samples)
        self.record.tokens += plan.total.tokens
        self.record.cut_tokens += sum(len(sample.tokens[limit:]) for sample in samples) if limit else 0
        self.record.rows_without_target += skipped
        self.weights_lock.end_change(run.hardware.device)
        self._configure_next_step()
        report = StepReport(step, start_time, plan, own_sums, total_sums, gradient_norm, loss_scale, skipped, scores)
        return {"report": report}

    def backward(self, loss: Tensor, *args: object, **kwargs: object) -> None:
        with paused(False):
            super().backward(loss, *args, **kwargs)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        self.stepper.before_step()
        self.weights_lock.begin_change()  # The callbacks have run, and the optimizer is next.

    def on_validation_start(self) -> None:
        if not self.run.trains:
            require_same_run(self.run, self.record, self.trainer.strategy)

    def validation_step(self, batch: StepBatch, batch_idx: int) -> dict[str, ValidationReport]:
        if self._preference:
            return {"report": self._preference.validate(batch.samples)}
        examples = (validation_example(sample, self.options) for sample in documents(batch.samples))
        return {"report": self._score([example for example in examples if example])}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.record.save_into(checkpoint, self.model)
        if "callbacks" not in checkpoint:  # With save_weights_only, the file must still name the run's best step.
            checkpoint["callbacks"] = {one.state_key: one.state_dict() for one in self.trainer.checkpoint_callbacks}
        weights, saves = checkpoint["state_dict"], self.run.start.tuning.saves
        checkpoint["state_dict"] = {key: weights[key] for key in weights if saves(key.removeprefix("model."))}
        if self.run.average:
            self.run.average.save_into(checkpoint)
        if self._preference:
            self._preference.save_into(checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Load the tensors by name, since Lightning can only load a checkpoint that the same strategy saved."""
        run, path = self.run, self.trainer.ckpt_path
        if run.trains and checkpoint["global_step"] != run.first_step:
            raise UserError(f"The checkpoint {str(path)!r} was replaced while this run started. Start it again.")
        resume.check_same_parameters(checkpoint, run.start.tuning, path)
        run.start.weights |= weights_in(checkpoint, path)
        if run.trains:
            run.start.weights |= weights_in(raw_weights(checkpoint), path)
            if run.average:
                run.average.resume_from(checkpoint)
        self._fill_model()
        if self._preference:
            self._preference.resume_from(checkpoint)
        if run.trains:
            align_loops(checkpoint, run.steps_per_epoch)
            restore_random_state(checkpoint)
            if checkpoint[CHECKPOINT_KEY]["optimizer"] == self.record.optimizer:  # `allow_mismatch` lets it differ.
                self._saved_optimizer = checkpoint["optimizer_states"][0]
        checkpoint.update(state_dict={}, optimizer_states=[])

    def _fill_model(self) -> None:
        """Load the weights. A sharded strategy does that itself, later."""
        hardware = self.run.hardware
        if not hardware.strategy.is_sharded:
            self.trainer.precision_plugin.convert_module(self.model)
            fill(self.model, self.run.start.take_weights(hardware.compute_dtype), device=hardware.device)
            exclude_buffers_from_ddp(self)

    def _use_sizes(self, sizes: Sizes, keeps_weight_copies: bool) -> None:
        self.sizes, self.keeps_weight_copies, self.model.grad_cp = sizes, keeps_weight_copies, sizes.grad_cp
        self.options = replace(self.options, ctx_len=sizes.ctx_len, grad_cp=sizes.grad_cp)
        self.record.sizes, self.record.sizing_conditions = (*sizes,), sizing_conditions(self.run)

    def _accumulate(self, examples: list[Example], objective: Objective) -> tuple[StepPlan, LossSums, LossSums]:
        """Accumulate the gradient, at smaller sizes if need be. Return the loss sums of this rank and of all."""
        seed, step = None, self.global_step
        if self.options.dropout or self.options.lora_dropout:
            seed = int(np.random.SeedSequence([self.record.seed, step, self.global_rank]).generate_state(1)[0])
        while True:
            passes = self._passes(examples, self.options, self.sizes.microbatch_size)
            try:
                return passes.plan, *passes.train(objective, seed, lambda: self._workload.smaller(self.sizes))
            except RedoStep:
                # Each rank orders the sizes by its own GPU, and sequence parallelism needs all to use the same.
                smaller = self.trainer.strategy.broadcast(self._workload.smaller(self.sizes) or self.sizes)
                log.warning(f"Step {step + 1} ran out of memory at {self.sizes}. It is redone at {smaller}.")
                self.model.zero_grad()
                self._use_sizes(smaller, self.keeps_weight_copies and not smaller.grad_cp)

    def _score(self, examples: list[Example]) -> ValidationReport:
        rows = self.run.config.trainer.val_microbatch_size or self.sizes.microbatch_size
        # Without gradients there is never a reason to hold more than one segment.
        return self._passes(examples, ModelOptions(ctx_len=self.sizes.ctx_len), rows).score()

    def _passes(self, examples: list[Example], options: ModelOptions, rows: int) -> Passes:
        run, trainer = self.run, InfctxTrainer.of(self.trainer)
        size = choose_split(run.config.trainer.sequence_parallel, map(len, examples), options, rows, trainer.world_size)
        plan = plan_step(examples, options, rows, run.hardware.topology.split(size))
        if size not in self._sequence_groups:  # Every rank first needs this size at the same step.
            own, _ = torch.distributed.new_subgroups(size, timeout=timeout_of(trainer.strategy))
            self._sequence_groups[size] = SequenceGroup(plan.topology.sequence_rank, size, own)
        return Passes(run, trainer, self.stepper, plan, self._sequence_groups[size], self.keeps_weight_copies)

    def _configure_next_step(self) -> None:
        """Set the learning rate ahead of the step, since that is when callbacks read it."""
        learning_rate = self.run.schedules.followed.lr_at(self.global_step)
        configure_step(self.trainer.optimizers[0], self.options, learning_rate, self.run.adam_eps)
