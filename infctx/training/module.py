"""The LightningModule. One `training_step` is one whole optimizer step."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from infctx.bptt.examples import Example, documents, training_example, validation_example
from infctx.bptt.objective import LossSums, Objective
from infctx.bptt.plan import StepPlan, plan_step
from infctx.bptt.preference import Answers
from infctx.bptt.score import example_losses, total_loss
from infctx.bptt.segment import Runner, Segment, no_lockstep
from infctx.bptt.split import choose_split
from infctx.bptt.sweep import Sweep
from infctx.config.model import ModelOptions
from infctx.errors import UserError
from infctx.model.building import fill
from infctx.ops.devices import is_out_of_memory
from infctx.ops.host_memory import reuse_memory
from infctx.ops.step_weights import one_step, paused
from infctx.ops.threads import stop_spinning
from infctx.training.callbacks.averaging import raw_weights
from infctx.training.checkpoint import resume
from infctx.training.checkpoint.weights_lock import WeightsLock
from infctx.training.datamodule import StepBatch
from infctx.training.distributed.agreement import common_backend, require_same_run
from infctx.training.distributed.coordinator import RunStopped
from infctx.training.distributed.deepspeed import cpu_adam
from infctx.training.distributed.sequence import SequenceGroups
from infctx.training.distributed.sharded import ShardedStrategy
from infctx.training.distributed.step import Lockstep, OptimizerState, OptimizerStep, StepAbandoned, lockstep_vote
from infctx.training.lightning_compat import InfctxTrainer, align_loops, exclude_buffers_from_ddp, unscale_before_step
from infctx.training.optimizer import configure_step, make_optimizer, parameter_groups, restore_group_state
from infctx.training.preference import PreferenceTuning
from infctx.training.reports import StepReport, ValidationReport
from infctx.training.run import Run
from infctx.training.sizes import Sizes, Workload
from infctx.training.sizing import agree_on_sizes, release_memory, sizing_conditions
from infctx.weights.read import weights_in

log = logging.getLogger(__name__)


class _OutOfMemory(Exception):
    """Some rank ran out of memory in this step, and all have left it in good order."""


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
        self.keeps_weight_copies = self.has_started_training = self._is_exchanging = False
        self._unsharded_stepper = OptimizerStep(self, self.model, run.clipping)
        self._saved_optimizer: tuple[OptimizerState, list[dict[str, Any]]] = {}, []
        self._backward_passes = 0
        self._sequence_groups = SequenceGroups()
        self._preference = PreferenceTuning(run, self._losses_without_dropout) if self.options.preference_rows else None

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
        (state, groups), self._saved_optimizer = self._saved_optimizer, ({}, [])
        if state:
            self.stepper.restore(state)
            restore_group_state(self.stepper.optimizer, groups)
        if self.run.compiles:
            self.run.start.compile_blocks()

    def on_train_start(self) -> None:
        self.has_started_training = True
        self.record.validation_loss = None  # A resumed value is stale once the weights change.
        self._configure_next_step()

    def training_step(self, batch: StepBatch, batch_idx: int) -> dict[str, StepReport]:
        run, options, stepper, step = self.run, self.options, self.stepper, self.global_step
        if self._preference:
            self._preference.score_reference()
        start_time, samples = time.perf_counter(), documents(batch.samples)
        limit = run.schedules.length.limit(step) if run.schedules.length else None
        examples: Sequence[Example | None]
        if preference := self._preference and self._preference.step(batch.samples):
            examples = preference.answers.examples
        else:
            examples = [training_example(sample, options, self.record.seed, step, limit) for sample in samples]
        kept = [example for example in examples if example]
        while True:
            plan = self._plan(kept, self.options, self.sizes.microbatch_size)
            try:
                own_sums, total_sums = self._accumulate_gradient(plan, preference or self.objective)
                break
            except _OutOfMemory:
                self._start_over_smaller()

        loss_scale = stepper.loss_scale if stepper.can_lower_loss_scale else None
        gradient_norm = stepper.apply()
        if run.average:
            is_epoch_end = batch_idx + 1 == self.trainer.num_training_batches
            run.average.update(step, self.current_epoch if is_epoch_end else None)
        self.record.samples += len(batch.samples)
        self.record.tokens += plan.total.tokens
        self.record.cut_tokens += sum(len(sample.tokens[limit:]) for sample in samples) if limit else 0
        skipped_rows = len(examples) - len(kept)
        report = StepReport(step, start_time, plan, own_sums, total_sums, gradient_norm, loss_scale, skipped_rows)
        report.preference = preference.scores if preference else None
        self.record.rows_without_target += skipped_rows
        self.weights_lock.end_change(run.hardware.device)
        self._configure_next_step()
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
            self._preference.score_reference()
            report = self._score((answers := Answers.of(batch.samples)).examples)
            report.preference = self._preference.validation_scores(batch.samples, answers, report.example_losses)
            return {"report": report}
        examples = (validation_example(sample, self.options) for sample in documents(batch.samples))
        return {"report": self._score([example for example in examples if example])}

    def _losses_without_dropout(self, examples: list[Example]) -> Tensor:
        was_training = self.model.training
        self.model.eval()
        losses = self._score(examples).example_losses
        self.model.train(was_training)
        return losses

    def _score(self, examples: list[Example]) -> ValidationReport:
        rows = self.run.config.trainer.val_microbatch_size or self.sizes.microbatch_size
        # Without gradients there is never a reason to hold more than one segment.
        plan = self._plan(examples, ModelOptions(ctx_len=self.options.ctx_len), rows)
        runner = self._scorer(plan, self._is_told_to_stop)
        losses = torch.zeros(len(examples), dtype=torch.float64)
        _, total_sums = self._sum_over_ranks(runner, partial(total_loss, runner, plan.segments, losses))
        if self.trainer.world_size > 1:  # Apple's GPU, which is always alone, has no float64.
            losses = self.trainer.strategy.reduce(losses.to(runner.device), reduce_op="sum").cpu()
        return ValidationReport(total_sums, plan, losses)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.record.save_into(checkpoint, self.model)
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
            resume.restore_random_state(checkpoint)
            names = [name for group in parameter_groups(self.model) for name, _ in group["params"]]
            state = resume.optimizer_state(checkpoint, names, self.record.optimizer)
            self._saved_optimizer = state, checkpoint["optimizer_states"][0].get("param_groups", [])
        checkpoint.update(state_dict={}, optimizer_states=[])

    def _use_sizes(self, sizes: Sizes, keeps_weight_copies: bool) -> None:
        self.sizes, self.keeps_weight_copies, self.model.grad_cp = sizes, keeps_weight_copies, sizes.grad_cp
        self.options = replace(self.options, ctx_len=sizes.ctx_len, grad_cp=sizes.grad_cp)
        self.record.sizes, self.record.sizing_conditions = (*sizes,), sizing_conditions(self.run)

    def _can_start_over(self, plan: StepPlan) -> bool:
        """Tell whether this rank can leave a step alone. It cannot while others wait for it within a pass."""
        is_awaited = self.run.hardware.strategy.is_sharded or plan.topology.sequence_size > 1 or self._is_exchanging
        return not is_awaited and self._workload.smaller(self.sizes) is not None

    def _start_over_smaller(self) -> None:
        smaller = self._workload.smaller(self.sizes) or self.sizes
        log.warning(f"Step {self.global_step + 1} ran out of memory at {self.sizes}. It is redone at {smaller}.")
        self.model.zero_grad()
        self._use_sizes(smaller, self.keeps_weight_copies and not smaller.grad_cp)

    def _fill_model(self) -> None:
        """Load the weights. A sharded strategy does that itself, later."""
        hardware = self.run.hardware
        if hardware.strategy.is_sharded:
            return
        self.trainer.precision_plugin.convert_module(self.model)
        fill(self.model, self.run.start.take_weights(hardware.compute_dtype), device=hardware.device)
        exclude_buffers_from_ddp(self)

    def _plan(self, examples: list[Example], options: ModelOptions, batch_rows: int) -> StepPlan:
        topology, requested = self.run.hardware.topology, self.run.config.trainer.sequence_parallel
        size = choose_split(requested, map(len, examples), options, batch_rows, topology.world_size)
        return plan_step(examples, options, batch_rows, topology.split(size))

    def _accumulate_gradient(self, plan: StepPlan, objective: Objective) -> tuple[LossSums, LossSums]:
        """Run the step's forward and backward passes. Return this rank's loss sums and those of all ranks."""
        hardware, stepper, dropout_seed = self.run.hardware, self.stepper, self._dropout_seed(self.global_step)
        # Scoring is never abandoned: the other ranks would wait for this one's sums.
        scorer = self._scorer(plan, lambda: False, dropout_seed)
        sum_over_ranks = partial(self.trainer.strategy.reduce, reduce_op="sum") if self.trainer.world_size > 1 else None
        weights = objective.example_weights(plan.examples, partial(example_losses, scorer, plan, sum_over_ranks))
        sweep = Sweep(
            self.model,
            objective,
            self._backward,
            stepper.loss_scale,
            network=stepper.network,
            agree=lockstep_vote(stepper.lockstep, hardware.device, self._is_told_to_stop, scorer.group),
            dropout_seed=dropout_seed,
            pin_memory=scorer.pin_memory,
            group=scorer.group,
            boundary_bytes=self.options.boundary_bytes(hardware.device.type == "cpu"),
        )

        def finish_abandoned() -> None:
            if stepper.lockstep is Lockstep.LAST_PASS and hardware.topology.world_size > 1:
                sweep.agree = no_lockstep
                sweep.train([Segment.dummy()], 0.0)  # The others may be waiting for this rank's gradient.

        self._backward_passes, self._is_exchanging = 0, False
        train = partial(sweep.train, plan.segments, plan.loss_factor, weights)
        return self._sum_over_ranks(sweep, train, finish_abandoned, partial(self._can_start_over, plan))

    def _scorer(self, plan: StepPlan, should_stop: Callable[[], bool], dropout_seed: int | None = None) -> Runner:
        """Return a runner for passes without gradients. Only sharded weights keep those in lockstep."""
        lockstep = Lockstep.EVERY_PASS if self.stepper.lockstep is Lockstep.EVERY_PASS else Lockstep.NONE
        group = self._sequence_groups.of(plan.topology, self.trainer.strategy)
        return Runner(
            self.model,
            network=self.stepper.network,
            agree=lockstep_vote(lockstep, self.run.hardware.device, should_stop, group),
            dropout_seed=dropout_seed,
            pin_memory=self.run.data_options.dataloader_pin_memory,
            group=group,
        )

    def _sum_over_ranks(
        self,
        runner: Runner,
        work: Callable[[], LossSums],
        finish_abandoned: Callable[[], None] = lambda: None,
        can_start_over: Callable[[], bool] = lambda: False,
    ) -> tuple[LossSums, LossSums]:
        """Return the sums of `work` on this rank and on all. If any rank must stop or start over, all do so here."""
        strategy, is_sharded, stop, failure = self.trainer.strategy, self.run.hardware.strategy.is_sharded, 0, 0
        try:
            with nullcontext() if is_sharded else one_step(self.model.parameters(), self.keeps_weight_copies):
                sums = work()
        except StepAbandoned:
            stop = 1
        except (MemoryError, RuntimeError) as error:
            if not (is_out_of_memory(error) and can_start_over()):
                raise
            failure = 1
        if failure:  # Only out here has the error let go of the pass's activations.
            release_memory(runner.device)
        if stop or failure:
            finish_abandoned()
            sums = LossSums(*torch.zeros(len(LossSums._fields), dtype=runner.sum_dtype, device=runner.device))
        flags = [sums.data.new_full((), flag) for flag in (stop, failure)]
        *totals, stops, failures = strategy.reduce(torch.stack([*sums, *flags]), reduce_op="sum").cpu()
        if stops:
            own_signal = torch.tensor(InfctxTrainer.of(self.trainer).coordinator.stop_signal, device=runner.device)
            raise RunStopped(int(strategy.reduce(own_signal, reduce_op="max")))
        if failures:
            raise _OutOfMemory
        return sums, LossSums(*totals)

    def _is_told_to_stop(self) -> bool:
        return bool(InfctxTrainer.of(self.trainer).coordinator.stop_signal)

    def _configure_next_step(self) -> None:
        """Set the learning rate ahead of the step, since that is when callbacks read it."""
        learning_rate = self.run.schedules.followed.rate(self.global_step)
        configure_step(self.trainer.optimizers[0], self.options, learning_rate, self.run.adam_eps)

    def _backward(self, loss: Tensor, is_last: bool) -> None:
        self._is_exchanging = is_last and self.run.hardware.topology.world_size > 1
        with paused():  # Callbacks run before and after `backward`, and may take gradients of their own.
            self.stepper.backward(loss, is_last)
        self._backward_passes += 1
        if self.options.substep_logging:
            self.print(f"step {self.global_step + 1}: backward pass {self._backward_passes} done")
        if self.options.substep_cuda_cache_clear:
            torch.cuda.empty_cache()

    def _dropout_seed(self, step: int) -> int | None:
        if self.options.dropout == self.options.lora_dropout == 0:
            return None
        return int(np.random.SeedSequence([self.record.seed, step, self.global_rank]).generate_state(1)[0])
